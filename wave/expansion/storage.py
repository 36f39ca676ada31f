"""Where a tile's elements are, in a tensor or in scratch, and how register tiles get there and back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..ir.builder import Builder
from ..ir.core import NO_VALUE, Buffer, Op, Type, without
from ..ir.dtypes import DType, i1, i64
from ..ir.launch import ALIGNMENT, Scratch, ceil_div, round_up, scratch_bytes, scratch_extents
from ..ir.layout import Dim, Layout
from ..ops.elementwise import Broadcast
from ..ops.integers import Int, as_int, as_op
from ..ops.leaves import WorkerId, constant, parameter, size
from ..ops.memory import Stage
from ..ops.multiples import Multiples
from ..ops.registers import Load, Relayout, Store
from ..ops.words import Word
from ..schedule.footprint import Touched
from ..schedule.plan import Plan
from .shared import SharedBudget
from .sweep import Span, Spans, Tile, View

_VECTORS_OF_PADDING = 8  # in a row whose length comes with the call: the most that a register tile has
_SMALL = 1 << 31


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
    panel_strides: Mapping[Dim, Int] = field(default_factory=dict)
    """For a dimension packed in strips: the stride by which a strip's first position counts."""
    word: Word | None = None
    """What each element stands for, if it holds `Words`."""
    zeroed: Dim | None = None
    """Along this, all the room past the tile's end holds zeros."""

    def moved(self, tiles: Mapping[Dim, Tile], sign: int = 1) -> Storage:
        """From the whole's first element to the current tile's, or back."""
        steps = (tiles[dim].origin * stride * sign for dim, stride in self.strides.items())
        return replace(self, base=sum(steps, self.base))

    def offset(self, spans: Spans) -> Int:
        strides = {**self.strides, **self.panel_strides}
        # Outer loops come first in `spans`, so their part of the sum is hoisted.
        return sum((span.offset * strides[dim] for dim, span in spans.items() if dim in strides), self.base)

    def limit(self, dim: Dim, span: Span) -> Int:
        """Where there is room for the whole register tile, its padding may come and go unmasked."""
        room = self.room.get(dim)
        fits = room and (
            room % span.size == 0 or (isinstance(span.offset, int) and span.offset + span.size <= room)
        )
        if not fits and room and self.buffer.space == "shared" and isinstance(span.offset, int):
            return room - span.offset
        return span.size if fits else span.limit


class Extras(NamedTuple):
    """Register tiles that bear on a load or store: which elements take part, and how far each is moved."""

    mask: Op | None = None
    displacement: Op | None = None


_NO_EXTRAS = Extras()


def scratch_shape(
    plan: Plan, type: Type, steps: Mapping[Dim, int], along: Dim | None, panel: int | None = None
) -> tuple[dict[Dim, int | Dim], int]:
    """The length of each dimension, outermost first, and the padding between rows."""
    capacities = {dim: plan.capacity(dim, steps) for dim in type.dims}
    outer = sorted(without(type.dims, (along or "",)), key=lambda dim: capacities[dim] or math.inf)
    lengths: dict[Dim, int | Dim] = {}
    for dim in filter(None, (*outer, along)):
        capacity = capacities[dim]
        if capacity is None:
            lengths[dim] = dim
        else:
            lengths[dim] = (
                round_up(capacity, panel)
                if panel and dim == along
                else plan.scratch_length(dim, capacity, dim == along)
            )
    row = lengths.get(along or "")
    return lengths, plan.row_padding(row, type) if isinstance(row, int) and outer and not panel else 0


def staged_bytes(plan: Plan, stage: Stage, steps: Mapping[Dim, int]) -> int | None:
    """None if it depends on the call."""
    scratch = _scratch(
        plan, stage.dtype, *scratch_shape(plan, stage.type, steps, stage.along or plan.vector_dim(stage.dims))
    )
    return scratch.fixed_bytes()


def _scratch(plan: Plan, dtype: DType, lengths: Mapping[Dim, int | Dim], padding: int) -> Scratch:
    extents = list(lengths.values())
    if padding and isinstance(extents[-1], int):
        extents[-1] += padding
    return Scratch(dtype, tuple(extents), _VECTORS_OF_PADDING * plan.width)


class Memories:
    """Makes the Storage of tensors and of scratch, and the loads and stores on them."""

    def __init__(self, builder: Builder, plan: Plan) -> None:
        self.builder, self.plan = builder, plan
        self.workspace: list[Scratch] = []
        self.shared = SharedBudget(plan)
        self.multiples = Multiples()
        self._reusable: dict[Op, Storage] = {}

    @contextmanager
    def loop_body(self) -> Iterator[None]:
        """The shared memory that is allocated inside is free again afterwards."""
        reusable = self._reusable.copy()
        with self.shared.scope():
            yield
        self._reusable = reusable

    def size(self, dim: Dim) -> Int:
        shapes = self.plan.shapes
        if (static := shapes.static_size(dim)) is not None:
            return static
        return self._known(size(dim), shapes.size_multiple(dim), shapes.largest(dim) < _SMALL)

    def tensor(self, buffer: Buffer) -> Storage:
        """The whole of it."""
        shapes = self.plan.shapes
        multiple = ALIGNMENT // buffer.dtype.itemsize if buffer in shapes.alignment.rows else 1
        is_small = buffer in shapes.alignment.small
        strides = {
            dim: self._known(parameter("stride", buffer.name, axis), multiple, is_small) if n is None else n
            for axis, (dim, n) in enumerate(zip(buffer.dims, shapes.strides[buffer]))
        }
        is_shifted = buffer in shapes.alignment.shifted
        first = self._known(parameter("offset", buffer.name), 1, True) if is_shifted else 0
        return Storage(buffer, buffer.dims, first, strides, shapes.unit_dim(buffer))

    def allocate(
        self,
        type: Type,
        steps: Mapping[Dim, int],
        along: Dim | None,
        panel: int | None = None,
        word: Word | None = None,
    ) -> Storage:
        """Scratch for a whole tile, contiguous along `along`."""
        if word is not None and (capacity := self.plan.capacity(word.dim, steps)):
            steps = {**steps, word.dim: ceil_div(capacity, word.terms)}
        lengths, padding = scratch_shape(self.plan, type, steps, along, panel)
        storage = replace(self._place(type, lengths, padding, along), word=word)
        if panel is None or along is None:
            return storage
        *rows, _ = scratch_extents(_scratch(self.plan, type.dtype, lengths, 0), self.size)
        strides = {dim: math.prod([*rows, panel][i + 1 :]) for i, dim in enumerate(lengths)}
        return replace(storage, strides=strides, panel_strides={along: math.prod(rows)})

    def allocate_exactly(
        self, sizes: Mapping[Dim, int], dtype: DType, reuse_for: Op | None = None
    ) -> Storage:
        """Scratch for one register tile."""
        if reuse_for in self._reusable:
            return self._reusable[reuse_for]
        storage = self._place(Type(tuple(sizes), dtype), sizes, 0, next(reversed(list(sizes)), None))
        if reuse_for is not None:
            self._reusable[reuse_for] = storage
        return storage

    def load(self, storage: Storage, view: View) -> Op:
        view = view.in_words(storage.word)
        source = self.view_in_memory(storage, view)
        return self.regrouped(self.load_tile(storage, source), view)

    def load_tile(self, storage: Storage, view: View, extras: Extras = _NO_EXTRAS) -> Op:
        type = view.type(storage.dims, storage.buffer.dtype)
        address = self._address(storage, view.spans, type.layout, extras)
        return self.builder.add(Load(type, address, storage.buffer))

    def store(
        self, storage: Storage, value: Op, view: View, extras: Extras = _NO_EXTRAS, atomic: str | None = None
    ) -> None:
        view, (mask, displacement) = view.in_words(storage.word), extras
        present = (*storage.dims, *value.dims, *(mask.dims if mask else ()))
        dims = [dim for dim in view.spans if dim in present]
        scattered = displacement is not None and displacement.type.layout.width > 1
        target = view if scattered else self.view_in_memory(storage, view)

        def regrouped(x: Op) -> Op:
            if target is view or not {view.unit.vector_dim, target.unit.vector_dim} & set(x.dims):
                return x
            return self.regrouped(self.builder.add(Broadcast(view.type(dims, x.dtype), (x,))), target)

        layout = target.type(dims, value.dtype).layout
        extras = Extras(mask and regrouped(mask), displacement)
        self.store_tile(storage, regrouped(value), layout, view.spans, extras, atomic)

    def store_tile(
        self,
        storage: Storage,
        value: Op,
        layout: Layout,
        spans: Spans,
        extras: Extras = _NO_EXTRAS,
        atomic: str | None = None,
    ) -> None:
        operands = value, *self._address(storage, spans, layout, extras)
        self.builder.add(Store(NO_VALUE, operands, storage.buffer, layout, atomic))

    def view_in_memory(self, storage: Storage | Touched, view: View) -> View:
        """Within one thread, whole vectors along the memory's unit stride and a transpose beat a gather."""
        unit_dim, vector_dim, width = storage.unit_dim, view.unit.vector_dim, view.unit.width
        if unit_dim is None or unit_dim == vector_dim:
            return view
        if self.plan.threads > 1:
            return view.along_own_run(unit_dim)
        if vector_dim not in storage.dims or view.spans[unit_dim].size % width:
            return view
        return view.along(unit_dim, width)

    def regrouped(self, value: Op, view: View) -> Op:
        wanted = view.type(value.dims, value.dtype)
        return value if value.type == wanted else self.builder.add(Relayout(wanted, (value,)))

    def _place(
        self, type: Type, lengths: Mapping[Dim, int | Dim], padding: int, along: Dim | None
    ) -> Storage:
        """On chip while there is room there, and otherwise in this worker's share of the workspace."""
        scratch = _scratch(self.plan, type.dtype, lengths, padding)
        name, fixed_bytes = f"scratch {len(self.workspace) + len(self.shared.sizes)}", scratch.fixed_bytes()
        base: Int = 0
        if fixed_bytes and self.shared.has_room(type.dtype, fixed_bytes, self.plan.on_chip_bytes):
            buffer = Buffer(name, type.dims, type.dtype, "shared")
            self.shared.take(buffer, type.dtype, fixed_bytes)
        else:
            buffer = Buffer(name, type.dims, type.dtype, "workspace")
            worker = self._value(WorkerId(Type((), i64), ()))
            start = self._value(parameter("scratch")) + worker * self._value(parameter("share"))
            base = (
                start + sum(scratch_bytes(earlier, self.size) for earlier in self.workspace)
            ) // type.dtype.itemsize
            self.workspace.append(scratch)
        extents = scratch_extents(scratch, self.size)
        strides = {dim: math.prod(extents[i + 1 :]) for i, dim in enumerate(lengths)}
        room = {
            dim: length if isinstance(length, int) else scratch.padding for dim, length in lengths.items()
        }
        return Storage(buffer, type.dims, base, strides, along, room)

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

    def _known(self, op: Op, multiple: int, is_small: bool) -> Int:
        """Clearing bits that are clear changes nothing, but makes that known. A GPU then computes in 32."""
        if self.plan.threads == 1 or (multiple == 1 and not is_small):
            return self._value(op)
        return self._value(op) & ((_SMALL if is_small else 1 << 62) - multiple)

    def _value(self, op: Op) -> Int:
        return as_int(self.builder, self.builder.add(op))
