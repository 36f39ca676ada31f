"""Where the elements of a gather or a scatter are: slopes and factors become strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from ..ir.builder import Builder
from ..ir.core import Op
from ..ir.layout import Dim
from ..ops.elementwise import elementwise
from ..ops.indexed import Indexed, Take
from ..ops.integers import Int, as_int, as_op
from .storage import Storage
from .wave import Wave


class Located(NamedTuple):
    storage: Storage

    positions: Sequence[Op] = ()
    """Those that vary, and not as a stride can say."""

    strides: Sequence[Int] = ()
    """What each of them counts for."""

    def displacement(self, builder: Builder, tiles: Sequence[Op]) -> Op | None:
        """From the register tiles of the positions."""
        terms = [builder.add(elementwise("mul", x, as_op(builder, n))) for x, n in zip(tiles, self.strides)]
        return reduce(lambda a, b: builder.add(elementwise("add", a, b)), terms) if terms else None


def locate(wave: Wave, op: Indexed) -> Located:
    indexing, builder = op.indexing, wave.builder
    if isinstance(op, Take):
        whole = wave.stored[op.operands[0]].moved(wave.tiles, -1)
    else:
        whole = wave.memories.tensor(op.buffer)
    of_view: dict[Dim, Int] = {}
    for dim, axis in zip(whole.dims, indexing.axes):
        stride = whole.strides[dim]
        for factor in reversed(axis):
            of_view[factor], stride = stride, stride * wave.memories.size(factor)

    dims = indexing.reach(op.operands)
    strides: dict[Dim, Int] = {dim: of_view[dim] if dim in indexing.own else 0 for dim in dims}
    for (along, dim), slope in indexing.coefficients(op.operands).items():
        strides[dim] += as_int(builder, wave.registers[slope]) * of_view[along]
    base, varying = whole.base, {}
    for along, position in indexing.positions(op.operands).items():
        if position.dims or position not in wave.registers:
            varying[along] = position
        else:
            base += as_int(builder, wave.registers[position]) * of_view[along]

    displaced = {dim for position in varying.values() for dim in position.dims}
    sizes = wave.plan.shapes.sizes
    adjacent = [dim for dim in dims if strides[dim] == 1 and sizes[dim] > 1 and dim not in displaced]
    unit_dim = max(adjacent, key=sizes.__getitem__, default=None)
    storage = replace(whole, dims=op.dims or dims, base=base, strides=strides, unit_dim=unit_dim, room={})
    return Located(storage.moved(wave.tiles), list(varying.values()), [of_view[along] for along in varying])
