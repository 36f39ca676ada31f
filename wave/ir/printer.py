"""The text that `.stages` shows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .core import NO_VALUE, Block, Op, Program, RegionOp, uses


def show(program: Program) -> str:
    """Each op is tagged with the user's line."""
    names: dict[Op, str] = {}
    used = uses(program.body)

    def define(value: Op) -> str:
        names[value] = f"%{len(names)}"
        return names[value]

    def listed(values: Iterable[Op]) -> str:
        return ", ".join(names[value] for value in values)

    def lines(block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            attributes = [
                f"{name}={_spell(value)}"
                for name, value in op.attributes().items()
                if value is not None and value is not False and value != () and not isinstance(value, Block)
            ]
            call = f"{type(op).__name__}({', '.join(filter(None, [listed(op.operands), *attributes]))})"
            tag = f"  # {op.location}" if op.location else ""
            if isinstance(op, RegionOp):
                head = f"{indent}{define(op)} = {call}" + (f" over {op.body.dim}" if op.body.dim else "")
                arguments = ", ".join(f"{define(value)}: {value.type}" for value in op.body.arguments)
                yield f"{head} ({arguments}) {{{tag}"
                yield from lines(op.body, indent + "  ")
                yield indent + "}"
            elif op.has_effect and op.type == NO_VALUE and not used[op]:
                yield indent + call + tag
            else:
                yield f"{indent}{define(op)} = {call} : {op.type}{tag}"
        if block.yields:
            yield f"{indent}yield {listed(block.yields)}"

    return "\n".join([f"kernel {program.name} {{", *lines(program.body, "  "), "}"])


def _spell(value: object) -> str:
    return f"[{', '.join(map(str, value))}]" if type(value) is tuple else str(value)
