"""A CPU's plan."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....analysis.footprint import footprint
from ....analysis.windows import Window
from ....ir.core import Buffer, Op, Type, union, without
from ....ir.launch import CACHE_LINE, ceil_div, round_up
from ....ir.layout import Digit, Dim, Layout, Owner
from ....ops.indexed import Gather
from ....ops.leaves import constant_value
from ....ops.memory import Read, Stage
from ....ops.mma import Mma, is_reproducible
from ....ops.reduce import Contraction, Reduce
from ....ops.scan import Scan
from ....schedule.plan import Plan, PointwiseNest, TileShape, TuningSpace
from ....schedule.powers import power_of_two_above
from ....targets.cpu import CpuTarget
from ....targets.dots import DotInstruction
from ..ops import Word, in_words, word_of
from .register_tiles import MOST_VECTORS, contraction_tile, pointwise_tile, resident_size, row_dims

FEW_ROWS = 16
"""A product with no more is bound by reading its other operand."""
_FEW_COLUMNS = 128  # with more, a broadcast element has work enough to hide its wait
_FULL = 0.8  # of a dot-product instruction's terms: with more padding, another dimension is preferred
_BYTES_AHEAD = 16 << 10  # enough to cover the latency of memory
_FEWEST_ROWS_AHEAD = 8  # of a segment, whose long rows are read one register tile at a time
_CROWDING_STRIDE = 8 * CACHE_LINE  # rows a multiple of this apart fall into a few cache sets
_PREFETCHED_SHARE_OF_L2 = 1 / 8  # for one tensor's rows, beside its next rows and those of the others
_ROWS_SHARE_OF_L2 = 1 / 4  # no more of a product's rows stay there while its panels stream past
_LEAST_TABLE, _MOST_TABLE_VECTORS = 16, 4  # each vector of a table takes a permutation and a choice
_STAGED_L2S = 8  # a larger value would go out to memory, where computing it again is no slower


class Stream(NamedTuple):
    """What a product reads straight from a tensor, and how many rows ahead to fetch it."""

    read: Read
    dim: Dim
    ahead: int
    into_l1: bool = False


@dataclass(frozen=True, kw_only=True)
class CpuPlan(Plan):
    target: CpuTarget
    windows: tuple[Window, ...] = ()
    streamed_along: Dim | None = None
    """The vector dimension of an elementwise kernel whose wave tile stays in registers, for one pass."""
    segmented: tuple[Dim, ...] = ()
    """Rows that are taken one at a time, since each has a range of its own in a loop."""
    loosely_stepped: tuple[Dim, ...] = ()
    """The looped dimensions whose step only the schedule chose, so that any other would do."""
    unshared: frozenset[Buffer] = frozenset()
    """Memories of which no two workgroups update the same element."""
    owned: Dim | None = None
    """The dimension that a scatter sends rows along, if each workgroup takes those within its range of it."""
    outer_products: bool = False
    """Whether each product lays a dimension of its result along the vectors, whatever it contracts."""

    def vector_dim_of(self, op: Op) -> Dim | None:
        return self.vector_dim(op.dims if self.outer_products and isinstance(op, Mma) else op.space)

    def extents(self, loops: Mapping[Dim, int]) -> dict[Dim, int]:
        extents = super().extents(loops)
        return extents | {window.name: window.span(extents.__getitem__) for window in self.windows}

    def capacity(self, dim: Dim, loops: Mapping[Dim, int]) -> int | None:
        if window := next((window for window in self.windows if window.name == dim), None):
            return int(window.span(lambda part: self.capacity(part, {})))
        return super().capacity(dim, loops)

    def occupancy(self) -> tuple[int, int]:
        workgroups = math.prod(
            ceil_div(self.shapes.sizes[s.dim], s.workgroup or s.granule) for s in self.grid
        )
        return workgroups, processors()

    def is_resident(self, op: Op) -> bool:
        return self.resident.issuperset(op.dims) and not isinstance(op, Stage | Scan)

    def gains_from_blocking(self, op: Contraction) -> bool:
        """With nothing to share between results, one sweep is already the best order."""
        along_vectors = isinstance(op, Reduce) and self.vector_dim_of(op) in op.contracted
        return not self.is_resident(op) and not along_vectors

    def dot(self, op: Mma) -> tuple[DotInstruction, Word] | None:
        """The instruction for a narrow product, and the neighbours that it takes together."""
        vector_dim, sizes = self.vector_dim_of(op), self.shapes.sizes
        if vector_dim is None or 4 * self.width != self.target.vector_bytes or not op.contracted:
            return None
        if is_reproducible(op):
            return None  # whether there are vectors at all depends on the schedule
        dtypes = {x.dtype for x in op.operands}
        adjacent = [footprint(x, self.shapes).unit_dim for x in op.operands if isinstance(x, Read)]
        for dot in self.target.dots:
            if dot.result == op.dtype and dot.takes(dtypes):
                # How many positions along each dimension one instruction would take.
                taken = {dim: dot.terms * (self.width if dim == vector_dim else 1) for dim in op.contracted}
                full = {dim: sizes[dim] >= _FULL * round_up(sizes[dim], n) for dim, n in taken.items()}
                dim = max(taken, key=lambda dim: (full[dim], dim == vector_dim, dim in adjacent, sizes[dim]))
                if sizes[dim] >= dot.terms:
                    return dot, Word(dim, dot.terms)
        return None

    def contraction_shape(self, op: Contraction, extents: Mapping[Dim, int]) -> TileShape:
        shape = self._shape(self.vector_dim_of(op), contraction_tile(self, op, extents))
        return counting_elements(shape, word_of(op))

    def pointwise_shape(
        self, nest: PointwiseNest, extents: Mapping[Dim, int], panel: int | None
    ) -> TileShape:
        vector_dim = nest.memories[0].unit_dim if nest.is_stage else self.vector_dim(nest.space)
        crossing = (memory.unit_dim for memory in nest.memories if vector_dim in memory.dims)
        transposed = next((dim for dim in crossing if dim not in (None, vector_dim)), None)
        sizes = pointwise_tile(self, nest.space, vector_dim, extents, transposed)
        if panel is not None and vector_dim is not None:
            sizes[vector_dim] = panel
        if nest.scanned is not None and nest.scanned == vector_dim:
            sizes[nest.scanned] = self.width  # each doubling of the tile is one more round for all of it
        return self._shape(vector_dim, sizes)._replace(rigid=frozenset(filter(None, [transposed])))

    def scratch_length(self, dim: Dim, capacity: int, is_row: bool) -> int:
        if dim in self.resident:
            return resident_size(self, dim)
        widest = max(self.width, min(MOST_VECTORS * self.width, power_of_two_above(capacity)))
        return int(round_up(capacity, widest)) if is_row else capacity

    def row_padding(self, length: int, type: Type) -> int:
        itemsize = type.dtype.itemsize
        return CACHE_LINE // itemsize if length * itemsize % _CROWDING_STRIDE == 0 else 0

    def prefetched(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        """The tensors that successive waves take row by row, where the next rows fit beside these in L2."""
        if not self.grid or self.grid[-1].dim not in self.resident or self.grid[-1].dim in self.vector_dims:
            return []
        extents = self.extents({})
        return [
            buffer
            for buffer in buffers
            if self.grid[-1].dim in buffer.dims
            and self.shapes.unit_dim(buffer) == self.vector_dim(buffer.dims)
            and _bytes(buffer, extents) <= self.target.l2_bytes * _PREFETCHED_SHARE_OF_L2
        ]

    def streamed(self, op: Contraction, reads: Sequence[Read], extents: Mapping[Dim, int]) -> Stream | None:
        """Finds a large operand that meets few rows. A hardware prefetcher follows its several rows badly."""
        direct = (x for x in reads if not self.table_size(x, self.vector_dim_of(op)))
        read = max(direct, key=lambda x: _bytes(x, self.shapes.sizes), default=None)
        if read is None or not isinstance(op, Mma) or _bytes(read, self.shapes.sizes) <= self.target.l2_bytes:
            return None
        vector_dim, tile = self.vector_dim_of(op), contraction_tile(self, op, extents)
        rows = [
            dim for dim in without(read.dims, (vector_dim or "", *self.resident)) if tile[dim] < extents[dim]
        ]
        uses = math.prod(extents[dim] for dim in without(op.dims, read.dims))
        if not rows or uses > FEW_ROWS or footprint(read, self.shapes).unit_dim != vector_dim:
            return None
        dim = min(rows, key=read.dims.index)
        row_bytes = _bytes(read, {**extents, dim: 1})
        return Stream(read, dim, round_up(ceil_div(_BYTES_AHEAD, row_bytes), tile[dim]))

    def streamed_segments(self, op: Contraction, reads: Sequence[Read]) -> Stream | None:
        """Finds the rows that segments reduce. The next segment most likely follows them in memory."""
        if not self.segmented or isinstance(op, Mma) or len(op.contracted) != 1:
            return None
        dim, sizes = op.contracted[0], self.shapes.sizes
        most = {**sizes, dim: self.shapes.largest(dim)}  # a typical size says little of all segments' rows
        for read in reads:
            is_large = type(read) is Read and dim in read.dims and _bytes(read, most) > self.target.l2_bytes
            if is_large and dim != footprint(read, self.shapes).unit_dim == self.vector_dim_of(op):
                ahead = ceil_div(_BYTES_AHEAD, _bytes(read, {**sizes, dim: 1}))
                return Stream(read, dim, max(ahead, _FEWEST_ROWS_AHEAD), into_l1=True)
        return None

    def streamed_rows(
        self, op: Contraction, reads: Sequence[Read], extents: Mapping[Dim, int]
    ) -> Stream | None:
        """Finds a large operand that is broadcast to so few vectors that it would be waited for."""
        vector_dim = self.vector_dim_of(op)
        if (
            not isinstance(op, Mma)
            or vector_dim not in op.dims
            or self.shapes.largest(vector_dim) > _FEW_COLUMNS
        ):
            return None
        for read in reads:
            is_large = _bytes(read, self.shapes.sizes) > self.target.l2_bytes
            if is_large and type(read) is Read and footprint(read, self.shapes).unit_dim in op.contracted:
                tile = contraction_tile(self, op, extents)
                rows = [dim for dim in read.dims if dim in op.dims and tile[dim] > 1]
                if len(rows) == 1 and vector_dim not in read.dims:
                    return Stream(read, rows[0], tile[rows[0]])
        return None

    def is_read_once(self, read: Read, space: Sequence[Dim]) -> bool:
        """Whether a nest over `space` finds each of the read's elements beyond L2, as it never comes back."""
        if type(read) is not Read or set(read.dims) != set(space):
            return False
        strides = zip(read.buffer.dims, self.shapes.strides.get(read.buffer, ()))
        is_broadcast = any(stride == 0 and self.shapes.sizes[dim] > 1 for dim, stride in strides)
        return not is_broadcast and _bytes(read, self.shapes.sizes) > self.target.l2_bytes

    def rows_inside(self, products: Sequence[Mma], extents: Mapping[Dim, int]) -> Dim | None:
        """Where the rows fit L2 and the panels do not, each panel meets all rows before the next is read."""
        if not products or (vector_dim := self.vector_dim_of(products[0])) not in products[0].dims:
            return None
        sizes = {x: _bytes(x, in_words(extents, word_of(op))) for op in products for x in op.inputs}
        panels = sum(size for x, size in sizes.items() if vector_dim in x.dims)
        if not (sum(sizes.values()) - panels) / _ROWS_SHARE_OF_L2 <= self.target.l2_bytes < panels:
            return None
        return max(row_dims(products[0], vector_dim), key=extents.__getitem__, default=None)

    def is_turned(self, op: Mma, factor: Op) -> bool:
        """Whether the product wants another of the factor's dimensions along the vectors than others do."""
        wanted = self.vector_dim_of(op)
        return wanted in factor.dims and wanted != self.vector_dim(factor.dims)

    def is_strided(self, value: Op, vector_dim: Dim | None) -> bool:
        """Whether the value is read from memory that is not contiguous along the vectors."""
        if not isinstance(value, Read) or vector_dim not in value.dims or self.table_size(value, vector_dim):
            return False
        return footprint(value, self.shapes).unit_dim != vector_dim

    def table_size(self, op: Op, vector_dim: Dim | None) -> int | None:
        """How many entries to hold in registers, if the op picks from so short a row, one for each vector."""
        if not isinstance(op, Gather) or len(op.positions) != 1 or vector_dim in op.indexing.own:
            return None
        ((axis, keys),) = op.positions.items()
        if vector_dim not in keys.dims or any(constant_value(x) != 0 for x in op.strides.values()):
            return None
        entries = max(power_of_two_above(self.shapes.largest(axis)), _LEAST_TABLE)
        fits = entries <= _MOST_TABLE_VECTORS * self.width
        return entries if fits and (op.dtype.itemsize, self.width) in self.target.lookups else None

    def fits_l2(self, value: Op, extents: Mapping[Dim, int]) -> bool:
        return _bytes(value, extents) <= self.target.l2_bytes

    def fits_cache(self, value: Op, extents: Mapping[Dim, int], slack: int = 1) -> bool:
        return _bytes(value, extents) <= slack * _STAGED_L2S * self.target.l2_bytes

    def tuning_space(self) -> TuningSpace:
        waves = {dim: tile for dim, tile in self.waves.items() if dim != self.owned}
        tables, sizes = {"waves": waves, "steps": self.steps}, self.shapes.sizes
        others = without(union(self.vector_dims, [*waves]), self.vector_dims[:1])
        return TuningSpace(
            {(table, dim): tile for table, tiles in tables.items() for dim, tile in tiles.items()},
            [{("vector_shapes", dim): self.width} for dim in others if sizes[dim] >= self.width > 1],
        )

    def describe(self) -> list[str]:
        products = ", and in a product along its result" * self.outer_products
        return [f"{self.width} elements along {' > '.join(self.vector_dims) or 'nothing'}{products}"]

    def _shape(self, vector_dim: Dim | None, sizes: dict[Dim, int]) -> TileShape:
        """The shape holds every resident dimension, as a nest may have some that its product lacks."""
        unit = Layout.of({vector_dim: [Digit(Owner.ELEMENT, self.width)]} if vector_dim else {})
        held = {dim: resident_size(self, dim) for dim in self.resident}
        return TileShape(unit, held | sizes, self.resident)


def processors() -> int:
    """The machine's cores are counted, so that results do not depend on the call's threads."""
    return max(2, os.cpu_count() or 1)


def counting_elements(shape: TileShape, word: Word | None) -> TileShape:
    """From a register tile that counts words to the one that counts their elements."""
    if word is None:
        return shape
    sizes = shape.sizes | {word.dim: shape.sizes[word.dim] * word.terms}
    return shape._replace(sizes=sizes, rigid=shape.rigid | {word.dim})


def _bytes(value: Op | Buffer, extents: Mapping[Dim, int]) -> int:
    return math.prod(extents[dim] for dim in value.dims) * value.dtype.itemsize
