"""A CPU's plan."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...ir.core import Buffer, Op, Type, without
from ...ir.launch import CACHE_LINE, ceil_div, round_up
from ...ir.layout import Digit, Dim, Layout, Owner
from ...ops.memory import Read, Stage
from ...ops.mma import Mma, is_reproducible, word_of
from ...ops.reduce import Contraction, Reduce
from ...ops.scan import Scan
from ...ops.words import Word
from ...targets.cpu import CpuTarget
from ...targets.dots import DotInstruction
from ..constraints import Choices
from ..footprint import touched
from ..plan import Plan, Pointwise, Stream, TileShape
from ..powers import power_of_two_above
from .register_tiles import MOST_VECTORS, contraction_tile, pointwise_tile, resident_size

FEW_ROWS = 16
"""A product with no more is bound by reading its other operand."""
_FULL = 0.8
_BYTES_AHEAD = 16 << 10


@dataclass(frozen=True, kw_only=True)
class CpuPlan(Plan):
    target: CpuTarget

    @property
    def processors(self) -> int:
        """The machine's, not the call's threads, so that results do not depend on those."""
        return max(2, os.cpu_count() or 1)

    def is_resident(self, op: Op) -> bool:
        return self.resident.issuperset(op.dims) and not isinstance(op, Stage | Scan)

    def blocks(self, op: Contraction) -> bool:
        """With nothing to share between results, one sweep is already the best order."""
        along_vectors = isinstance(op, Reduce) and self.vector_dim(op.space) in op.contracted
        return not self.is_resident(op) and not along_vectors

    def dot(self, op: Mma) -> tuple[DotInstruction, Word] | None:
        """The instruction for a narrow product, and the neighbours that it takes together."""
        vector_dim, sizes = self.vector_dim(op.space), self.shapes.sizes
        if vector_dim is None or 4 * self.width != self.target.vector_bytes or not op.contracted:
            return None
        if is_reproducible(op):
            return None  # whether there are vectors at all depends on the schedule
        dtypes = {x.dtype for x in op.operands}
        adjacent = [touched(x, self.shapes).unit_dim for x in op.operands if isinstance(x, Read)]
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
        shape = self._shape(self.vector_dim(op.space), contraction_tile(self, op, extents))
        return shape.of_words(word_of(op))

    def pointwise_shape(self, nest: Pointwise, extents: Mapping[Dim, int]) -> TileShape:
        vector_dim = nest.memories[0].unit_dim if nest.is_stage else self.vector_dim(nest.space)
        crossing = (memory.unit_dim for memory in nest.memories if vector_dim in memory.dims)
        transposed = next((dim for dim in crossing if dim not in (None, vector_dim)), None)
        sizes = pointwise_tile(self, nest.space, vector_dim, extents, transposed)
        if nest.panel is not None and vector_dim is not None:
            sizes[vector_dim] = nest.panel
        if nest.scanned is not None and nest.scanned == vector_dim:
            sizes[nest.scanned] = self.width  # each doubling of the tile is one more round for all of it
        return self._shape(vector_dim, sizes)._replace(rigid=frozenset(filter(None, [transposed])))

    def scratch_length(self, dim: Dim, capacity: int, is_row: bool) -> int:
        if dim in self.resident:
            return resident_size(self, dim)
        widest = max(self.width, min(MOST_VECTORS * self.width, power_of_two_above(capacity)))
        return int(round_up(capacity, widest)) if is_row else capacity

    def row_padding(self, length: int, type: Type) -> int:
        """Rows a power of two apart would all fall into a few cache sets."""
        itemsize = type.dtype.itemsize
        return CACHE_LINE // itemsize if length * itemsize % (8 * CACHE_LINE) == 0 else 0

    def prefetched(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        """Those that successive waves take row by row, where the next rows fit beside these in L2."""
        if not self.grid or self.grid[-1].dim not in self.resident or self.grid[-1].dim in self.vector_dims:
            return []
        extents = self.extents({})
        return [
            buffer
            for buffer in buffers
            if self.grid[-1].dim in buffer.dims
            and self.shapes.unit_dim(buffer) == self.vector_dim(buffer.dims)
            and _bytes(buffer, extents) <= self.target.l2_bytes // 8
        ]

    def streamed(self, op: Contraction, reads: Sequence[Read], extents: Mapping[Dim, int]) -> Stream | None:
        """A large operand that meets only a few rows is read several rows at once, which a hardware
        prefetcher follows badly."""
        read = max(reads, key=lambda x: _bytes(x, self.shapes.sizes), default=None)
        if read is None or not isinstance(op, Mma) or _bytes(read, self.shapes.sizes) <= self.target.l2_bytes:
            return None
        vector_dim, tile = self.vector_dim(op.space), contraction_tile(self, op, extents)
        rows = [
            dim for dim in without(read.dims, (vector_dim or "", *self.resident)) if tile[dim] < extents[dim]
        ]
        uses = math.prod(extents[dim] for dim in without(op.dims, read.dims))
        if not rows or uses > FEW_ROWS or touched(read, self.shapes).unit_dim != vector_dim:
            return None
        dim = min(rows, key=read.dims.index)
        row_bytes = _bytes(read, {**extents, dim: 1})
        return Stream(read, dim, round_up(ceil_div(_BYTES_AHEAD, row_bytes), tile[dim]))

    def fits_cache(self, value: Op, extents: Mapping[Dim, int], slack: int = 1) -> bool:
        return _bytes(value, extents) <= slack * 8 * self.target.l2_bytes

    def tunable(self) -> dict[tuple[str, Dim], int]:
        tables = {"waves": self.waves, "steps": self.steps}
        return {(table, dim): tile for table, tiles in tables.items() for dim, tile in tiles.items()}

    def alternatives(self) -> list[Choices]:
        dims = (
            dim for dim in (*self.vector_dims[1:], *self.waves) if self.shapes.sizes[dim] >= self.width > 1
        )
        return [
            {("vector_shapes", dim): self.width}
            for dim in dict.fromkeys(dims)
            if (dim,) != self.vector_dims[:1]
        ]

    def describe(self) -> list[str]:
        return [f"{self.width} elements along {' > '.join(self.vector_dims) or 'nothing'}"]

    def _shape(self, vector_dim: Dim | None, sizes: dict[Dim, int]) -> TileShape:
        """It holds every resident dimension, as a nest may have some that its product lacks."""
        unit = Layout.of({vector_dim: [Digit(Owner.ELEMENT, self.width)]} if vector_dim else {})
        held = {dim: resident_size(self, dim) for dim in self.resident}
        return TileShape(unit, held | sizes, self.resident)


def _bytes(value: Op | Buffer, extents: Mapping[Dim, int]) -> int:
    return math.prod(extents[dim] for dim in value.dims) * value.dtype.itemsize
