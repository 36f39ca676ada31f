"""Which values follow from which."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from ..ir.core import Block, Op, RegionOp, postorder, uses
from ..ir.layout import Dim


def inputs(op: Op) -> set[Op]:
    """The values that an op uses, its body included, and does not make itself."""
    if not isinstance(op, RegionOp):
        return set(op.operands)
    return {*op.operands, *uses(op.body)} - set(op.body.walk())


def sources(roots: Iterable[Op], given: Collection[Op] = ()) -> set[Op]:
    """The roots and what they are computed from, as far as the `given` values."""
    found, pending = set[Op](), list(roots)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += () if op in given else inputs(op)
    return found


def dependents(block: Block, origins: Iterable[Op] | Callable[[Op], bool]) -> set[Op]:
    """The origins and what follows from them. A loop follows from all that is in it."""
    found = set(filter(origins, block.walk()) if callable(origins) else origins)

    def visit(block: Block) -> None:
        for op in block.ops:
            inner: Sequence[Op] = ()
            if isinstance(op, RegionOp):
                visit(op.body)
                inner = op.body.ops + op.body.yields
            if not found.isdisjoint((*op.operands, *inner)):
                found.add(op)

    visit(block)
    return found


def varies(x: Op, dims: Collection[Dim]) -> bool:
    return any(dim in dims for dim in x.dims)


def cone(roots: Iterable[Op], dims: Collection[Dim]) -> list[Op]:
    """What a loop over `dims` must compute for each tile to have the roots. Operands come first."""
    return [x for x in postorder(roots, lambda x: not varies(x, dims)) if varies(x, dims)]
