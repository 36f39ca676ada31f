"""Where a tile's elements are, in a tensor or in scratch, and how register tiles get there and back."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ..analysis.footprint import Footprint
from ..analysis.multiples import Multiples
from ..ir.builder import Builder
from ..ir.core import NO_VALUE, Buffer, Op, Type, union, without
from ..ir.dtypes import DType, i1, i32, i64
from ..ir.launch import ALIGNMENT, Scratch, round_up, scratch_bytes, scratch_extents
from ..ir.layout import Dim, Layout
from ..ops.elementwise import Broadcast
from ..ops.integers import Int, as_int, as_op
from ..ops.leaves import WorkerId, constant, parameter, size
from ..ops.memory import Stage
from ..ops.registers import Load, Relayout, Store
from ..schedule.plan import Plan
from .sweep import Span, Spans, Tile, View

_VECTORS_OF_PADDING = 8  # in a row whose length comes with the call: the most that a register tile has


@dataclass(frozen=True)
class Storage:
    buffer: Buffer
    dims: tuple[Dim, ...]
    base: Int
    """The offset of the first element of the current tile."""
    strides: Mapping[Dim, Int]
    unit_dim: Dim | None
    room: Mapping[Dim, int] = field(default_factory=dict)
    """Along each of these, scratch has room for a multiple of this many positions."""
    zeroed: Dim | None = None
    """Along this, all the room past the tile's end holds zeros."""

    def moved(self, tiles: Mapping[Dim, Tile], sign: int = 1) -> Storage:
        """From the whole's first element to the current tile's, or back."""
        steps = (tiles[dim].origin * stride * sign for dim, stride in self.strides.items())
        return replace(self, base=sum(steps, self.base))

    def offset(self, spans: Spans) -> Int:
        strides, distance = self.strides, self.buffer.distance
        # Outer loops come first in `spans`, so their part of the sum is hoisted.
        parts = (distance(dim, span.offset, strides[dim]) for dim, span in spans.items() if dim in strides)
        return sum(parts, self.base)

    def limit(self, dim: Dim, span: Span) -> Int:
        """Where there is room for the whole register tile, its padding may come and go unmasked."""
        room = self.room.get(dim)
        fits = room and (
            room % span.size == 0 or (isinstance(span.offset, int) and span.offset + span.size <= room)
        )
        if not fits and room and self.buffer.address_space == "shared" and isinstance(span.offset, int):
            return room - span.offset
        return span.size if fits else span.limit


class Extras(NamedTuple):
    """Register tiles that bear on a load or store: which elements take part, and how far each is moved."""

    mask: Op | None = None
    displacement: Op | None = None


NO_EXTRAS = Extras()


def scratch_shape(
    plan: Plan, type: Type, steps: Mapping[Dim, int], along: Dim | None
) -> tuple[dict[Dim, int | Dim], int]:
    """The length of each dimension, outermost first, and the padding between rows."""
    capacities = {dim: plan.capacity(dim, steps) for dim in type.dims}
    outer = sorted(without(type.dims, (along or "",)), key=lambda dim: capacities[dim] or math.inf)
    lengths: dict[Dim, int | Dim] = {}
    for dim in filter(None, (*outer, along)):
        capacity = capacities[dim]
        lengths[dim] = dim if capacity is None else plan.scratch_length(dim, capacity, dim == along)
    row = lengths.get(along or "")
    return lengths, plan.row_padding(row, type) if isinstance(row, int) and outer else 0


def contiguous_dim(plan: Plan, stage: Stage) -> Dim | None:
    return stage.along or plan.vector_dim(stage.dims)


def scratch_for(plan: Plan, dtype: DType, lengths: Mapping[Dim, int | Dim], padding: int) -> Scratch:
    extents = list(lengths.values())
    if padding and isinstance(extents[-1], int):
        extents[-1] += padding
    return Scratch(dtype, tuple(extents), _VECTORS_OF_PADDING * plan.width)


def _stored_dims(storage: Storage, view: View, *tiles: Op | None) -> list[Dim]:
    present = union(storage.dims, *(tile.dims for tile in tiles if tile))
    return [dim for dim in view.spans if dim in present]


class Memories(ABC):
    """Makes the Storage of tensors and of scratch, and the loads and stores on them."""

    def __init__(self, builder: Builder, plan: Plan) -> None:
        self.builder, self.plan = builder, plan
        self.workspace: list[Scratch] = []
        self.multiples = Multiples()
        self._names = (f"scratch {number}" for number in itertools.count())
        self._exchanges: dict[Op, Storage] = {}
        """The scratch through which each register tile has changed its layout."""

    @abstractmethod
    def view_in_memory(self, storage: Storage | Footprint, view: View) -> View:
        """The register tile as it is best moved to or from this memory. `regrouped` changes it to `view`."""

    def parameter(self, op: Op, multiple: int, is_small: bool) -> Int:
        """A size or a stride that comes with the call. `is_small` says that it fits 31 bits."""
        return as_int(self.builder, self.builder.add(op))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Encloses a region's body. Afterwards a back end may reuse the scratch that was allocated inside."""
        exchanges = self._exchanges.copy()
        yield
        self._exchanges = exchanges

    def size(self, dim: Dim) -> Int:
        shapes = self.plan.shapes
        if (static := shapes.static_size(dim)) is not None:
            return static
        return self.parameter(
            size(dim), shapes.size_multiple(dim), shapes.largest(dim) <= torch.iinfo(i32).max
        )

    def tensor(self, buffer: Buffer) -> Storage:
        """The whole tensor, from its first element."""
        shapes = self.plan.shapes
        multiple = ALIGNMENT // buffer.dtype.itemsize if buffer in shapes.alignment.rows else 1
        is_small = buffer in shapes.alignment.small
        strides = {
            dim: self.parameter(parameter("stride", buffer.name, axis), multiple, is_small)
            if n is None
            else n
            for axis, (dim, n) in enumerate(zip(buffer.dims, shapes.strides[buffer]))
        }
        is_shifted = buffer in shapes.alignment.shifted
        first = self.parameter(parameter("offset", buffer.name), 1, True) if is_shifted else 0
        return Storage(buffer, buffer.dims, first, strides, shapes.unit_dim(buffer))

    def allocate(self, type: Type, steps: Mapping[Dim, int], along: Dim | None) -> Storage:
        """Scratch for a whole tile, contiguous along `along`."""
        return self.place(type, *scratch_shape(self.plan, type, steps, along), along)

    def allocate_stage(self, stage: Stage, steps: Mapping[Dim, int]) -> Storage:
        return self.allocate(stage.type, steps, contiguous_dim(self.plan, stage))

    def place(self, type: Type, lengths: Mapping[Dim, int | Dim], padding: int, along: Dim | None) -> Storage:
        scratch = scratch_for(self.plan, type.dtype, lengths, padding)
        buffer, base = self.reserve(self.new_buffer(type), scratch)
        extents = scratch_extents(scratch, self.size)
        strides = {dim: math.prod(extents[i + 1 :]) for i, dim in enumerate(lengths)}
        room = {dim: n if isinstance(n, int) else scratch.padding for dim, n in lengths.items()}
        return Storage(buffer, type.dims, base, strides, along, room)

    def new_buffer(self, type: Type) -> Buffer:
        return Buffer(next(self._names), type.dims, type.dtype, "workspace")

    def reserve(self, buffer: Buffer, scratch: Scratch) -> tuple[Buffer, Int]:
        """Finds room in this worker's share of the workspace. Gives the buffer and its first offset."""
        worker, first, share = (
            as_int(self.builder, self.builder.add(op))
            for op in (WorkerId(Type((), i64), ()), parameter("scratch"), parameter("share"))
        )
        start = first + worker * share + sum(scratch_bytes(earlier, self.size) for earlier in self.workspace)
        self.workspace.append(scratch)
        return buffer, start // buffer.dtype.itemsize

    def allocate_exactly(self, sizes: Mapping[Dim, int], dtype: DType) -> Storage:
        """Scratch for one register tile."""
        return self.place(Type(tuple(sizes), dtype), sizes, 0, next(reversed([*sizes]), None))

    def in_view(self, value: Op, view: View) -> Op:
        """A register tile in the view's layout. From any other layout, it goes through scratch."""
        if value.type == view.type(value.dims, value.dtype):
            return value
        layout = value.type.layout
        sizes = {dim: layout.extent(dim) for dim in layout.dims}
        storage = self._exchanges.get(value) or self.allocate_exactly(sizes, value.dtype)
        self._exchanges[value] = storage
        self.store_tile(storage, value, layout, {dim: Span(0, size, size) for dim, size in sizes.items()})
        return self.load(storage, view)

    def load(self, storage: Storage, view: View) -> Op:
        source = self.view_in_memory(storage, view)
        return self.regrouped(self.load_tile(storage, source), view)

    def load_tile(self, storage: Storage, view: View, extras: Extras = NO_EXTRAS) -> Op:
        type = view.type(storage.dims, storage.buffer.dtype)
        address = self._address(storage, view.spans, type.layout, extras)
        return self.builder.add(Load(type, address, storage.buffer))

    def store(self, storage: Storage, value: Op, view: View, extras: Extras = NO_EXTRAS) -> None:
        (mask, displacement), dims = extras, _stored_dims(storage, view, value, extras.mask)
        scattered = displacement is not None and displacement.type.layout.width > 1
        target = view if scattered else self.view_in_memory(storage, view)

        def regrouped(x: Op) -> Op:
            if target is view or not {view.unit.vector_dim, target.unit.vector_dim} & set(x.dims):
                return x
            return self.regrouped(self.builder.add(Broadcast(view.type(dims, x.dtype), (x,))), target)

        layout = target.type(dims, value.dtype).layout
        extras = Extras(mask and regrouped(mask), displacement)
        self.store_tile(storage, regrouped(value), layout, view.spans, extras)

    def update(
        self, storage: Storage, function: str, values: Sequence[Op], view: View, extras: Extras, returns: bool
    ) -> Op:
        """An atomic store of the first of `values`. A second is what a compare_exchange expects."""
        (value, *expected), dtype = values, storage.buffer.dtype
        type = view.type(_stored_dims(storage, view, *values, extras.mask), dtype)
        operands = value, *self._address(storage, view.spans, type.layout, extras), *expected
        return self.builder.add(
            Store(type if returns else NO_VALUE, operands, storage.buffer, type.layout, function)
        )

    def store_tile(
        self, storage: Storage, value: Op, layout: Layout, spans: Spans, extras: Extras = NO_EXTRAS
    ) -> None:
        operands = value, *self._address(storage, spans, layout, extras)
        self.builder.add(Store(NO_VALUE, operands, storage.buffer, layout))

    def regrouped(self, value: Op, view: View) -> Op:
        wanted = view.type(value.dims, value.dtype)
        return value if value.type == wanted else self.builder.add(Relayout(wanted, (value,)))

    def _address(self, storage: Storage, spans: Spans, layout: Layout, extras: Extras) -> tuple[Op, ...]:
        builder = self.builder
        strides = [storage.strides.get(dim, 0) for dim in layout.dims]
        offset, limits = storage.offset(spans), {dim: storage.limit(dim, spans[dim]) for dim in layout.dims}
        if storage.buffer.is_padded and (dim := storage.dims[-1]) == layout.vector_dim:
            is_run = layout.element_step == 1 and layout.width * storage.buffer.dtype.itemsize <= ALIGNMENT
            if is_run and self.multiples.divides(layout.width, offset):
                limits[dim] = round_up(limits[dim], layout.width)
        numbers = (as_op(builder, value) for value in (offset, *strides, *limits.values()))
        return (
            extras.mask or builder.add(constant(True, i1)),
            extras.displacement or as_op(builder, 0),
            *numbers,
        )
