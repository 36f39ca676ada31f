"""Decides whether a tile of a tensor is a box that TMA can move, and where that box begins.

It is one if each dimension of the tile runs along an axis of the tensor, one position at a time. So is
`read(keys, at={H: head // 4, N: first + index(N)})`, for which TMA's zeros past the ends are just right.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .....analysis.patterns import match_pattern
from .....ir.core import Op, Type
from .....ir.launch import MapAxis, TensorMap
from .....ir.layout import Dim
from .....ops.elementwise import uniform_value
from .....ops.indexed import Gather, Indexed, indexing_of
from .....ops.integers import Int, as_int, greatest, least
from .....ops.leaves import constant_value
from .....ops.memory import Read, Write
from .....ops.reduce import Reduce
from .....tiling.state import TilingState
from .ops import VECTOR_BYTES, PanelStage

_MOST_AXES, _LONGEST_BOX = 5, 256
_LONGEST_AXIS = 1 << 30  # so that a coordinate fits 31 bits


class Box(NamedTuple):
    tensor_map: TensorMap
    coordinates: list[Int]
    shifted: frozenset[Dim]
    """The tile's dimensions that do not end where the tensor does."""


def as_read(value: Op) -> Read | None:
    """The read that `value` is, if it has zeros for what is out of range."""
    match match_pattern(value, ("where", Op, Gather, 0)):
        case [in_range, Gather() as gather, _] if in_range is gather.mask:
            return gather
    is_whole = not isinstance(value, Gather) or uniform_value(value.mask) is True
    return value if isinstance(value, Read) and is_whole else None


def find_box(
    state: TilingState, stage: PanelStage, access: Read | Write, in_registers: Callable[[Op], Op]
) -> Box | None:
    """`in_registers` gives the register tile of a position."""
    shapes, memories, buffer, room = state.plan.shapes, state.memories, access.buffer, dict(stage.room)
    runs_along, starts = _runs_along(access, room), dict[Dim, Int]()
    if runs_along is None or buffer.contents is not None or buffer in shapes.alignment.shifted:
        return None
    for dim, position in access.positions.items() if isinstance(access, Indexed) else ():
        if any(room.get(x) != 1 for x in position.dims):
            return None
        tile = in_registers(position)
        scalar = Reduce(Type((), tile.dtype), (tile,), tile.dims, "maximum")  # of its one element
        starts[dim] = as_int(state.builder, state.builder.add(scalar) if tile.dims else tile)
    for (dim, along), step in access.strides.items() if isinstance(access, Indexed) else ():
        if room.get(along) == 1:
            starts[dim] += state.tiles[along].origin * as_int(state.builder, in_registers(step))

    box = room | {stage.along or "": stage.panel or 0}
    found: list[tuple[MapAxis, Int, Int]] = []
    for axis, factors in enumerate(indexing_of(access).axes):
        stride = memories.tensor(buffer).strides[buffer.dims[axis]]
        for place, dim in reversed([*enumerate(factors)]):
            moving = runs_along.get(dim)
            length = 1 if moving is None else box[moving]
            first = starts.get(dim, 0) + (0 if moving is None else state.tiles[moving].origin)
            if dim in starts:  # as far outside as it needs to be
                first = least(greatest(first, -max(room.values())), _LONGEST_AXIS)
            if length > 1 or dim in starts or (shapes.largest(dim) != 1 and stride != 0):
                found.append((MapAxis(dim, axis, factors[place + 1 :], length), stride, first))
            stride = stride * memories.size(dim)
    # The box lies in shared memory in the order of its axes.
    order = [*reversed(room), None]
    axes, strides, coordinates = zip(*sorted(found, key=lambda x: order.index(runs_along.get(x[0].dim))))
    suits = (
        strides[0] == 1
        and 0 not in strides
        and memories.multiples.divides(VECTOR_BYTES // buffer.dtype.itemsize, coordinates[0], *strides[1:])
        and len(axes) <= _MOST_AXES
        and all(axis.box <= _LONGEST_BOX and shapes.largest(axis.dim) for axis in axes)
        and (buffer in shapes.alignment.small or all(shapes.largest(x.dim) < _LONGEST_AXIS for x in axes))
    )
    tensor_map = TensorMap(buffer, axes, axes[0].box * buffer.dtype.itemsize)
    shifted = frozenset(runs_along[dim] for dim in starts if dim in runs_along)
    return Box(tensor_map, [*coordinates], shifted) if suits else None


def _runs_along(access: Read | Write, room: dict[Dim, int]) -> dict[Dim, Dim] | None:
    """For each dimension of the tensor's view, the tile's that runs along it. None if it is not so simple."""
    pairs = [(dim, dim) for dim in indexing_of(access).own]
    if isinstance(access, Indexed):
        # Along what has one position in the tile, only the box's start moves.
        strides = {pair: x for pair, x in access.strides.items() if room.get(pair[1]) != 1}
        if any(constant_value(stride) != 1 for stride in strides.values()):
            return None
        pairs += strides
    runs_along, moving = dict(pairs), {dim for _, dim in pairs}
    is_simple = len(runs_along) == len(moving) == len(pairs) and moving <= room.keys()
    return runs_along if is_simple and all(dim in moving or n == 1 for dim, n in room.items()) else None
