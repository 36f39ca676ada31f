"""Where the elements of a gather or a scatter are: its strides and factors become a Storage's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from ..ir.builder import Builder
from ..ir.core import Op
from ..ir.layout import Dim
from ..ops.elementwise import elementwise
from ..ops.indexed import Gather, Scatter, Take, reach
from ..ops.integers import Int, as_int, as_op
from .state import TilingState
from .storage import Storage


class Located(NamedTuple):
    storage: Storage

    positions: Sequence[Op] = ()
    """The positions that vary in a way that no stride can say."""

    strides: Sequence[Int] = ()
    """For each of the positions, its stride in memory."""

    def displacement(self, builder: Builder, tiles: Sequence[Op]) -> Op | None:
        """How far each element is from its strided place, given the register tiles of the positions."""
        terms = [builder.add(elementwise("mul", x, as_op(builder, n))) for x, n in zip(tiles, self.strides)]
        return reduce(lambda a, b: builder.add(elementwise("add", a, b)), terms) if terms else None


def locate(state: TilingState, op: Gather | Scatter | Take) -> Located:
    indexing, builder = op.indexing, state.builder
    if isinstance(op, Take):
        whole = state.stored[op.source].moved(state.tiles, -1)
    else:
        whole = state.memories.tensor(op.buffer)
    of_view: dict[Dim, Int] = {}
    for dim, axis in zip(whole.dims, indexing.axes):
        stride = whole.strides[dim]
        for factor in reversed(axis):
            of_view[factor], stride = stride, stride * state.memories.size(factor)

    dims = reach(op)
    strides: dict[Dim, Int] = {dim: of_view[dim] if dim in indexing.own else 0 for dim in dims}
    for (along, dim), step in op.strides.items():
        strides[dim] += as_int(builder, state.registers[step]) * of_view[along]
    base, varying = whole.base, {}
    for along, position in op.positions.items():
        if position.dims or position not in state.registers:
            varying[along] = position
        else:
            base += as_int(builder, state.registers[position]) * of_view[along]

    displaced = {dim for position in varying.values() for dim in position.dims}
    sizes = state.plan.shapes.sizes
    adjacent = [dim for dim in dims if strides[dim] == 1 and sizes[dim] > 1 and dim not in displaced]
    unit_dim = max(adjacent, key=sizes.__getitem__, default=None)
    storage = replace(whole, dims=op.dims or dims, base=base, strides=strides, unit_dim=unit_dim, room={})
    return Located(storage.moved(state.tiles), list(varying.values()), [of_view[along] for along in varying])
