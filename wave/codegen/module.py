"""What surrounds a kernel's functions in every module: IREE's executable, and `@main`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..ir.core import Buffer
from ..ir.launch import ALIGNMENT, constant_bytes
from .mlir import Writer, quoted

_BYTES = "tensor<?xi8>"


def module_text(
    name: str,
    contents: Mapping[str, str],
    out: Writer,
    functions: Sequence[str],
    bindings: Sequence[str],
    written: Sequence[str],
    words: Sequence[str] = (),
    has_grid: bool = False,
    attributes: str = "",
    constants: Sequence[tuple[str, Buffer]] = (),
) -> str:
    """A whole module around `functions`, of which one is `@kernel`. `contents` has the bindings' names.

    The kernel takes the `bindings` that `@main` is given, then the `constants`, then the `words`.
    """
    grid = ["%workgroups"] if has_grid else []
    tables = {binding: constant_bytes(buffer) for binding, buffer in constants}
    types = {binding: f"tensor<{len(data)}xi8>" for binding, data in tables.items()}
    lines = [
        "stream.executable private @wave {",
        f"  stream.executable.export public @kernel workgroups({''.join(f'{x}: index' for x in grid)})",
        "      -> (index, index, index) {",
        "    %one = arith.constant 1 : index",
        f"    stream.return {(grid or ['%one'])[0]}, %one, %one : index, index, index",
        "  }",
        "  builtin.module {",
        *(f"    {line}" for line in functions),
        "  }",
        "}",
        *(f"util.global private @{x[1:]} = dense_resource<{x[1:]}> : {type}" for x, type in types.items()),
        *_main(bindings, types, written, grid, words),
    ]
    if attributes:
        lines = [f"module attributes {{{attributes}}} {{", *lines, "}"]
    legend = ", ".join(f"{binding} is {quoted(content)}" for binding, content in contents.items())
    return "\n".join(
        [*out.location_aliases(), f"// {quoted(name)}: {legend}", *lines, *_resources(tables), ""]
    )


def _resources(tables: Mapping[str, bytes]) -> list[str]:
    """Written as `dense<...>`, a table of one repeated byte would become an allocation and a fill."""
    if not tables:
        return []
    alignment = ALIGNMENT.to_bytes(4, "little").hex()
    blobs = ",\n".join(f'  {x[1:]}: "0x{alignment}{data.hex()}"' for x, data in tables.items())
    return ["{-# dialect_resources: {builtin: {", blobs, "}} #-}"]


def _main(
    bindings: Sequence[str],
    constants: Mapping[str, str],
    written: Sequence[str],
    grid: Sequence[str],
    words: Sequence[str],
) -> list[str]:
    """IREE writes in place only to a result that is tied to its operand and then returned."""
    arguments = [
        *(f"{x}: {_BYTES}" for x in bindings),
        *(f"{x}: index" for x in grid),
        *(f"{x}: i32" for x in words),
    ]
    types = [*(f"{_BYTES}{{{x}_size}}" for x in bindings), *constants.values(), *["i32"] * len(words)]
    results, workload = ", ".join([_BYTES] * len(written)), "".join(f"[{x}]" for x in grid)
    operands = ", ".join([*bindings, *constants, *words])
    head = f"func.func @main({', '.join(arguments)}) -> ({results}) {{"
    if not written:
        return [head, "  return", "}"]
    return [
        head,
        "  %zero = arith.constant 0 : index",
        *(f"  {x}_size = tensor.dim {x}, %zero : {_BYTES}" for x in bindings),
        *(f"  {x} = util.global.load immutable @{x[1:]} : {type}" for x, type in constants.items()),
        f"  %done:{len(written)} = flow.dispatch @wave::@kernel{workload}({operands})",
        f"      : ({', '.join(types)}) -> ({', '.join(f'{x}{{{x}_size}}' for x in written)})",
        f"  return {', '.join(f'%done#{i}' for i in range(len(written)))} : {results}",
        "}",
    ]
