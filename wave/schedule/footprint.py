"""How a read or a write meets memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..ir.core import Buffer
from ..ir.layout import Dim
from ..ir.shapes import Shapes
from ..ops.indexed import indexing_of
from ..ops.leaves import constant_value
from ..ops.memory import Read, Write


class Touched(NamedTuple):
    buffer: Buffer

    dims: tuple[Dim, ...]
    """Those along which the address changes."""

    unit_dim: Dim | None
    """The one along which neighbours are adjacent in memory, if there is one."""


def touched(op: Read | Write, shapes: Shapes) -> Touched:
    indexing, sizes = indexing_of(op), shapes.sizes
    axis = dict(zip(op.buffer.dims, indexing.axes)).get(shapes.unit_dim(op.buffer) or "", ())
    fastest = next((dim for dim in reversed(axis) if sizes[dim] > 1), None)
    # Each way in which a dimension moves the address: along what, and by how much if that is known.
    moves = [
        *((dim, dim, 1) for dim in indexing.own),
        *((dim, along, constant_value(x)) for (along, dim), x in indexing.coefficients(op.operands).items()),
        *((dim, along, None) for along, x in indexing.positions(op.operands).items() for dim in x.dims),
    ]
    movers = [dim for dim, _, _ in moves]
    adjacent = [
        dim
        for dim, along, step in moves
        if along == fastest and step in (1, -1) and sizes[dim] > 1 and movers.count(dim) == 1
    ]
    return Touched(op.buffer, indexing.reach(op.operands), max(adjacent, key=sizes.__getitem__, default=None))


def main_unit_dim(reads: Iterable[Read], shapes: Shapes) -> Dim | None:
    """That of the read with the most dimensions."""
    largest = max(reads, key=lambda x: len(x.dims), default=None)
    return None if largest is None else touched(largest, shapes).unit_dim
