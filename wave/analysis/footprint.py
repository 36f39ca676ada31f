"""How a read or a write meets memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..ir.core import Buffer
from ..ir.dtypes import Number
from ..ir.layout import Dim
from ..ir.shapes import Shapes
from ..ops.indexed import Indexed, indexing_of, reach
from ..ops.leaves import constant_value
from ..ops.memory import Read, Write


class Footprint(NamedTuple):
    buffer: Buffer

    dims: tuple[Dim, ...]
    """The dimensions along which the address changes."""

    unit_dim: Dim | None
    """The dimension along which neighbours are adjacent in memory, if there is one."""


def footprint(op: Read | Write, shapes: Shapes) -> Footprint:
    indexing, sizes = indexing_of(op), shapes.sizes
    axis = dict(zip(op.buffer.dims, indexing.axes)).get(shapes.unit_dim(op.buffer) or "", ())
    fastest = next((dim for dim in reversed(axis) if sizes[dim] > 1), None)
    # Each way in which a dimension moves the address: along what, and by how much if that is known.
    moves: list[tuple[Dim, Dim, Number | None]] = [(dim, dim, 1) for dim in indexing.own]
    if isinstance(op, Indexed):
        moves += ((dim, along, constant_value(x)) for (along, dim), x in op.strides.items())
        moves += ((dim, along, None) for along, x in op.positions.items() for dim in x.dims)
    movers = [dim for dim, _, _ in moves]
    adjacent = [
        dim
        for dim, along, step in moves
        if along == fastest and step in (1, -1) and sizes[dim] > 1 and movers.count(dim) == 1
    ]
    return Footprint(op.buffer, reach(op), max(adjacent, key=sizes.__getitem__, default=None))


def main_unit_dim(reads: Iterable[Read], shapes: Shapes) -> Dim | None:
    """The unit-stride dimension of the read that has the most dimensions."""
    largest = max(reads, key=lambda x: len(x.dims), default=None)
    return None if largest is None else footprint(largest, shapes).unit_dim
