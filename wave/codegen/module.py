"""What surrounds a kernel's functions in every module: IREE's executable, and `@main`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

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
) -> str:
    """`functions` include `@kernel`. `contents` gives the user's name for each binding that has one."""
    grid = ["%workgroups"] if has_grid else []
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
        *_main(bindings, written, grid, words),
    ]
    if attributes:
        lines = [f"module attributes {{{attributes}}} {{", *lines, "}"]
    legend = ", ".join(f"{binding} is {quoted(content)}" for binding, content in contents.items())
    return "\n".join([*out.location_aliases(), f"// {quoted(name)}: {legend}", *lines, ""])


def _main(
    bindings: Sequence[str], written: Sequence[str], grid: Sequence[str], words: Sequence[str]
) -> list[str]:
    """IREE writes in place only to a result that is tied to its operand and then returned."""
    arguments = [
        *(f"{x}: {_BYTES}" for x in bindings),
        *(f"{x}: index" for x in grid),
        *(f"{x}: i32" for x in words),
    ]
    types = [*(f"{_BYTES}{{{x}_size}}" for x in bindings), *["i32"] * len(words)]
    results, workload = ", ".join([_BYTES] * len(written)), "".join(f"[{x}]" for x in grid)
    head = f"func.func @main({', '.join(arguments)}) -> ({results}) {{"
    if not written:
        return [head, "  return", "}"]
    return [
        head,
        "  %zero = arith.constant 0 : index",
        *(f"  {x}_size = tensor.dim {x}, %zero : {_BYTES}" for x in bindings),
        f"  %done:{len(written)} = flow.dispatch @wave::@kernel{workload}({', '.join([*bindings, *words])})",
        f"      : ({', '.join(types)}) -> ({', '.join(f'{x}{{{x}_size}}' for x in written)})",
        f"  return {', '.join(f'%done#{i}' for i in range(len(written)))} : {results}",
        "}",
    ]
