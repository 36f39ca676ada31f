"""Where a tile's elements are, in a tensor or in scratch, and how register tiles get there and back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..ir.builder import Builder
from ..ir.core import NO_VALUE, Buffer, Op, Type, without
from ..ir.dtypes import i64
from ..ir.launch import CACHE_LINE, Scratch, round_up, scratch_bytes, scratch_extents
from ..ir.layout import Dim, Layout
from ..ops.elementwise import Broadcast
from ..ops.integers import Int, as_int, as_op
from ..ops.leaves import WorkerId, parameter, size
from ..ops.registers import Load, Prefetch, Relayout, Store
from ..schedule.plan import Plan
from ..schedule.register_tiles import MOST_VECTORS, power_of_two_above, resident_size
from .sweep import Spans, Tile


@dataclass(frozen=True)
class Storage:
    buffer: Buffer
    base: Int
    """The offset of the first element of the wave's tile."""
    strides: Mapping[Dim, Int]
    unit_dim: Dim | None
    panel_strides: Mapping[Dim, Int] = field(default_factory=dict)
    """For a dimension packed in strips: the stride by which a strip's first position counts."""

    def offset(self, spans: Spans) -> Int:
        strides = {**self.strides, **self.panel_strides}
        # Outer loops come first in `spans`, so their part of the sum is hoisted.
        return sum((span.offset * strides[dim] for dim, span in spans.items() if dim in strides), self.base)


class Memories:
    """Makes the Storage of tensors and of scratch, and the loads and stores on them."""

    def __init__(self, builder: Builder, plan: Plan) -> None:
        self.builder, self.plan = builder, plan
        self.scratch: list[Scratch] = []

    def size(self, dim: Dim) -> Int:
        static = self.plan.shapes.static_size(dim)
        return self._value(size(dim)) if static is None else static

    def tensor(self, buffer: Buffer, tiles: Mapping[Dim, Tile]) -> Storage:
        strides = {
            dim: self._value(parameter("stride", buffer.name, axis)) if stride is None else stride
            for axis, (dim, stride) in enumerate(zip(buffer.dims, self.plan.shapes.strides[buffer]))
        }
        base = sum((tiles[dim].origin * stride for dim, stride in strides.items()), 0)
        return Storage(buffer, base, strides, self.plan.shapes.unit_dim(buffer))

    def allocate(
        self, type: Type, tiles: Mapping[Dim, Tile], along: Dim | None, panel: int | None = None
    ) -> Storage:
        """Rows along the vectors are padded to whole register tiles, so they need no masks."""
        capacities = {dim: self._capacity(dim, tiles[dim]) for dim in type.dims}
        outer = sorted(without(type.dims, (along or "",)), key=lambda dim: tiles[dim].capacity or math.inf)
        extents = [capacities[dim] for dim in outer]
        if along is not None:
            row = capacities[along]
            extents.append(self._padded_row(row, type, panel) if isinstance(row, int) else row)
        scratch = Scratch(type.dtype, tuple(extents), MOST_VECTORS * self.plan.width)
        start = self._value(parameter("scratch")) + self._value(WorkerId(Type((), i64), ())) * self._value(
            parameter("share")
        )
        start = start + sum(scratch_bytes(earlier, self.size) for earlier in self.scratch)
        buffer = Buffer(f"scratch {len(self.scratch)}", type.dims, type.dtype, is_scratch=True)
        self.scratch.append(scratch)

        lengths = scratch_extents(scratch, self.size)
        if panel is not None:
            lengths[-1] = panel
        dims = outer if along is None else [*outer, along]
        strides = {dim: math.prod(lengths[i + 1 :]) for i, dim in enumerate(dims)}
        panel_strides = {along: math.prod(lengths[:-1])} if along and panel else {}
        return Storage(buffer, start // type.dtype.itemsize, strides, along, panel_strides)

    def load(self, storage: Storage, spans: Spans, vector_dim: Dim | None) -> Op:
        dtype, dims = storage.buffer.dtype, storage.buffer.dims
        wanted = self.plan.layout({dim: spans[dim].size for dim in dims}, vector_dim)
        layout = self._memory_layout(storage, wanted)
        address = self._address(storage, spans, layout, vector_dim)
        value = self.builder.add(Load(Type.laid_out(layout, dtype), address, storage.buffer))
        return (
            value if layout == wanted else self.builder.add(Relayout(Type.laid_out(wanted, dtype), (value,)))
        )

    def store(self, storage: Storage, value: Op, mask: Op, spans: Spans, vector_dim: Dim | None) -> None:
        dims = [dim for dim in spans if dim in (*storage.buffer.dims, *value.dims, *mask.dims)]
        given = self.plan.layout({dim: spans[dim].size for dim in dims}, vector_dim)
        layout = self._memory_layout(storage, given)

        def regrouped(x: Op) -> Op:
            if layout == given or not {given.vector_dim, layout.vector_dim} & set(x.dims):
                return x
            whole = self.builder.add(Broadcast(Type.laid_out(given, x.dtype), (x,)))
            return self.builder.add(Relayout(Type.laid_out(layout, x.dtype), (whole,)))

        operands = (regrouped(value), regrouped(mask), *self._address(storage, spans, layout, vector_dim))
        self.builder.add(Store(NO_VALUE, operands, storage.buffer, layout))

    def prefetch(self, storage: Storage, offset: Int, elements: int) -> None:
        for first in range(0, elements, CACHE_LINE // storage.buffer.dtype.itemsize):
            self.builder.add(Prefetch(NO_VALUE, (as_op(self.builder, offset + first),), storage.buffer))

    def _memory_layout(self, storage: Storage, wanted: Layout) -> Layout:
        """Whole vectors along the memory's own unit stride and a transpose beat a gather."""
        unit_dim, width = storage.unit_dim, wanted.width
        if unit_dim is None or width == 1 or wanted.extent(unit_dim) % width:
            return wanted
        return self.plan.layout({dim: wanted.extent(dim) for dim in wanted.dims}, unit_dim)

    def _address(
        self, storage: Storage, spans: Spans, layout: Layout, vector_dim: Dim | None
    ) -> tuple[Op, ...]:
        padded = vector_dim if storage.buffer.is_scratch and storage.unit_dim == vector_dim else None
        strides = [storage.strides.get(dim, 0) for dim in layout.dims]
        limits = [spans[dim].size if dim == padded else spans[dim].limit for dim in layout.dims]
        return tuple(as_op(self.builder, value) for value in (storage.offset(spans), *strides, *limits))

    def _capacity(self, dim: Dim, tile: Tile) -> int | Dim:
        if dim in self.plan.resident:
            return resident_size(self.plan, dim)
        return dim if tile.capacity is None else tile.capacity

    def _padded_row(self, capacity: int, type: Type, panel: int | None) -> int:
        width = self.plan.width
        row: int = round_up(
            capacity, panel or max(width, min(MOST_VECTORS * width, power_of_two_above(capacity)))
        )
        # Rows a power of two apart would all fall into a few cache sets.
        conflicts = panel is None and len(type.dims) > 1 and row * type.dtype.itemsize % (8 * CACHE_LINE) == 0
        return row + conflicts * CACHE_LINE // type.dtype.itemsize

    def _value(self, op: Op) -> Int:
        return as_int(self.builder, self.builder.add(op))
