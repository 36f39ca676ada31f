"""How much of each dimension the innermost body of a loop nest handles at once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ....analysis.windows import Window, folded_windows, sliding_windows
from ....ir.core import postorder, union, without
from ....ir.launch import ceil_div, round_up
from ....ir.layout import Dim
from ....ops.elementwise import POINTWISE, pointwise_cost
from ....ops.memory import Stage
from ....ops.mma import Mma, own_dims
from ....ops.reduce import Contraction
from ....ops.summation import LONGEST_SUM_CHAIN
from ....schedule.powers import power_of_two_above, power_of_two_below
from ....targets.cpu import CpuTarget
from ..ops import in_words, word_of

if TYPE_CHECKING:
    from .plan import CpuPlan

MOST_VECTORS = 8
"""The most vectors along one dimension of a register tile. Most counts are powers of two, which divide it."""

SHORT_SEGMENT = LONGEST_SUM_CHAIN * 3 // 2
"""The most rows that one chain of additions takes."""

_INDEPENDENT_CHAINS = 4  # enough to cover the latency of an add
_DOT_ROWS = 4  # of the longer side: so many hide the loads of the shorter one
_LEAST_DOT_ROWS = 3  # the same, where that leaves room for all of the shorter side
_MOST_ROWS = 8  # each needs an address register
_MOST_SLIDING_ROWS = 14  # more would save few loads, and idle at a small image's edge
_LEAST_ROWS = 4  # with fewer, each multiply-add would wait for the last
_CHEAP_TERM = 8  # instructions: a costlier one hides its loads
_FULL_ENOUGH = 0.9  # the share of the computed rows that are no padding


def panel_vectors(target: CpuTarget) -> int:
    """How many vectors wide a matrix product's register tile is."""
    return target.vector_registers // 8


def panel_rows(target: CpuTarget, vectors: int) -> int:
    """The rows that fit beside one row of the vector operand and two broadcast values."""
    return min(_MOST_ROWS, (target.vector_registers - vectors - 2) // vectors)


class _Tile:
    """A register tile in the making: it starts as small as it can be."""

    def __init__(
        self, plan: CpuPlan, space: Sequence[Dim], vector_dim: Dim | None, extents: Mapping[Dim, int]
    ) -> None:
        self.plan, self.vector_dim, self.extents = plan, vector_dim, extents
        self.sizes = {dim: resident_size(plan, dim) if dim in plan.resident else 1 for dim in space}
        self.set_vectors(1)

    @property
    def rows(self) -> int:
        return math.prod(size for dim, size in self.sizes.items() if dim != self.vector_dim)

    @property
    def vectors(self) -> int:
        return self.sizes[self.vector_dim] // self.plan.width if self.vector_dim else 1

    def set_vectors(self, wanted: int) -> None:
        dim, width = self.vector_dim, self.plan.width
        if dim is not None and dim not in self.plan.resident:
            needed = power_of_two_above(ceil_div(self.extents[dim], width))
            self.sizes[dim] = width * min(needed, power_of_two_below(wanted))

    def set_rows(self, dim: Dim | None, most: int) -> None:
        """Evens the rows out, so that 8 of them go as 4 + 4 and not as 6 + 2."""
        if dim is not None:
            extent = max(self.extents[dim], 1)
            self.sizes[dim] = ceil_div(extent, ceil_div(extent, max(most, 1)))

    def longest(self, dims: Iterable[Dim]) -> Dim | None:
        free = [dim for dim in dims if dim != self.vector_dim and dim not in self.plan.resident]
        return max(free, key=self.extents.__getitem__, default=None)


def resident_size(plan: CpuPlan, dim: Dim) -> int:
    extent = plan.waves.get(dim, 1)
    return int(round_up(extent, plan.width)) if dim in plan.vector_dims else extent


def contraction_tile(plan: CpuPlan, op: Contraction, extents: Mapping[Dim, int]) -> dict[Dim, int]:
    """The size of the register tile along each dimension: in words, where the factors are words."""
    tile = _Tile(plan, op.space, plan.vector_dim_of(op), in_words(extents, word_of(op)))
    across = tile.vector_dim in op.contracted
    if window := sliding_window(plan, op):
        _sliding(tile, window)
    elif isinstance(op, Mma):
        (_dot_products if across else _outer_product)(tile, op)
    elif shared := sharing_dims(plan, op):
        _pairs(tile, shared)
    else:
        tile.set_vectors((_INDEPENDENT_CHAINS if across else MOST_VECTORS) // tile.rows)
        unrolled = tile.longest(op.contracted)
        # Where lengths vary, a second loop for the last rows is one more branch to guess wrong.
        if (
            unrolled is not None
            and not across
            and not (plan.segmented and extents[unrolled] <= SHORT_SEGMENT)
        ):
            tile.sizes[unrolled] = max(1, _INDEPENDENT_CHAINS // (tile.rows * tile.vectors))
    return tile.sizes


def sliding_window(plan: CpuPlan, op: Contraction) -> Window | None:
    """A window that a register tile takes whole, for several rows that share most of its elements."""
    vector_dim, most = plan.vector_dim_of(op), plan.target.vector_registers // 2
    if vector_dim not in op.dims or word_of(op):
        return None
    found = (
        x
        for x in reversed(sliding_windows(op, plan.shapes))
        if x.coarse != vector_dim and x.fine not in plan.shapes.dynamic and plan.shapes.sizes[x.fine] < most
    )
    return next(found, None)


def sharing_dims(plan: CpuPlan, op: Contraction) -> list[Dim]:
    """Where a cheap term pairs each row of one value with each of another, the rows that share vectors."""
    vector_dim, space = plan.vector_dim_of(op), {dim for dim in op.space if plan.shapes.largest(dim) > 1}
    term = postorder(op.inputs, lambda x: type(x) is not Stage and not isinstance(x, POINTWISE))
    leaves = [x for x in term if type(x) is not Stage and not isinstance(x, POINTWISE)]
    if sum(map(pointwise_cost, term)) > _CHEAP_TERM or any(space <= set(x.dims) for x in leaves):
        return []
    folded = [x.dims for x in leaves if not set(op.contracted).isdisjoint(x.dims)]
    rows = (dim for dim in op.dims if dim in space and dim in union(*folded))
    return [dim for dim in rows if any(vector_dim in dims and dim not in dims for dims in folded)]


def pointwise_tile(
    plan: CpuPlan,
    space: Sequence[Dim],
    vector_dim: Dim | None,
    extents: Mapping[Dim, int],
    transposed: Dim | None,
) -> dict[Dim, int]:
    """`transposed` is the unit-stride dimension of some memory, where it is not the vector dimension."""
    tile = _Tile(plan, space, vector_dim, extents)
    if transposed is None or transposed in plan.resident:
        tile.set_vectors(_INDEPENDENT_CHAINS // tile.rows)
    else:
        tile.sizes[transposed] = plan.width
    return tile.sizes


def row_dims(op: Mma, vector_dim: Dim | None) -> list[Dim]:
    """The result's dimensions along which an operand's vectors can be used again."""
    vectors = [operand for operand in op.operands if vector_dim in operand.dims] or op.operands
    return [dim for dim in op.dims if any(dim not in operand.dims for operand in vectors)]


def _sliding(tile: _Tile, window: Window) -> None:
    """The registers hold the sums, a weight for each of the window's positions, and one loaded vector."""
    taps = tile.sizes[window.fine] = max(tile.extents[window.fine], 1)
    if window.coarse not in tile.plan.resident:
        room = tile.plan.target.vector_registers - taps - 1
        tile.set_rows(window.coarse, min(room // (tile.vectors * tile.rows // taps), _MOST_SLIDING_ROWS))


def _pairs(tile: _Tile, shared: Sequence[Dim]) -> None:
    """As in a product, but half of the registers are left for the terms."""
    accumulators = tile.plan.target.vector_registers // 2
    tile.set_rows(first := tile.longest(shared), min(_DOT_ROWS, accumulators // tile.rows // tile.vectors))
    room = accumulators // tile.rows // tile.vectors
    tile.set_rows(tile.longest(without(shared, [first or ""])), min(_DOT_ROWS, room))
    tile.set_vectors(min(accumulators // tile.rows, _INDEPENDENT_CHAINS))


def _outer_product(tile: _Tile, op: Mma) -> None:
    """Each step broadcasts one operand's rows against the other's vectors."""
    # Among equals, the last window's positions are the nearest to each other in memory.
    near = [x.coarse for x in folded_windows(op, tile.plan.shapes)][-1:]
    candidates = sorted(row_dims(op, tile.vector_dim), key=lambda dim: dim not in near)
    target, row_dim = tile.plan.target, tile.longest(candidates)
    rows = tile.rows * (tile.extents[row_dim] if row_dim else 1)
    tile.set_vectors(max(panel_vectors(target), MOST_VECTORS // max(rows, 1)))
    if tile.vector_dim and tile.vector_dim not in tile.plan.resident and rows >= _LEAST_ROWS:
        # Three vectors take 48 or 96 columns with no narrow edge.
        needed = ceil_div(tile.extents[tile.vector_dim], tile.plan.width)
        if needed == 3 or (needed == 6 and tile.vectors == 4):
            tile.sizes[tile.vector_dim] = 3 * tile.plan.width
    most = panel_rows(target, tile.vectors) // tile.rows
    if row_dim is None or row_dim in tile.plan.shapes.dynamic:
        tile.set_rows(row_dim, most)  # an edge of unknown length takes shorter tiles
    else:
        other = tile.longest(without(row_dims(op, tile.vector_dim), [row_dim]))
        _rows_without_a_sliver(tile, row_dim, other, most)


def _rows_without_a_sliver(tile: _Tile, row_dim: Dim, other: Dim | None, most: int) -> None:
    """An edge costs a whole register tile, which among few is more than smaller ones lose by loads."""
    extent = tile.extents[row_dim]
    if other and most and extent % most:
        # Two dimensions may share the rows out evenly, where one cannot.
        share = math.gcd(most, extent)
        if tile.extents[other] % (most // share) == 0:
            tile.sizes |= {row_dim: share, other: most // share}
            return
    tile.set_rows(row_dim, most)
    rows = tile.sizes[row_dim]
    fewer = [n for n in range(_LEAST_ROWS, rows) if extent % n == 0]
    if fewer and extent < _FULL_ENOUGH * round_up(extent, rows):
        tile.sizes[row_dim] = fewer[-1]


def _dot_products(tile: _Tile, op: Mma) -> None:
    """The contracted dimension lies along the vectors, and each result ends in a horizontal sum."""
    accumulators = tile.plan.target.vector_registers * 3 // 4
    dims = [dim for operand in op.operands if (dim := tile.longest(own_dims(op, operand)))]
    dims.sort(key=tile.extents.__getitem__)
    # The more of the shorter side a tile has, the fewer times it reads the longer one.
    most = accumulators // _LEAST_DOT_ROWS if len(dims) > 1 else _DOT_ROWS
    for dim in dims:
        tile.set_rows(dim, min(most, accumulators // tile.rows))
        most = _DOT_ROWS
    # The halves of a byte, say: side by side they share a load, and their shifts are constants.
    pair = next((dim for dim in op.contracted if tile.plan.shapes.static_size(dim) == 2), None)
    tile.set_vectors(MOST_VECTORS // tile.rows)
    if pair is not None and pair != tile.vector_dim:
        tile.sizes[pair] = tile.extents[pair]
