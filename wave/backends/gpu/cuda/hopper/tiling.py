"""What Hopper adds to tiling: buffers of panels, and boxes that TMA moves between those and tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from .....ir.builder import Builder
from .....ir.core import NO_VALUE, Argument, Buffer, Op, Program, RegionOp, postorder, without
from .....ir.dtypes import i1
from .....ir.launch import TensorMap, round_up
from .....ir.layout import Dim, Layout, Owner
from .....ir.shared_layout import Panels, SharedLayout
from .....ops.elementwise import elementwise, uniform_value
from .....ops.integers import Int, as_op
from .....ops.leaves import constant
from .....ops.loop import Reduction
from .....ops.memory import Stage, Write
from .....ops.mma import Mma
from .....ops.registers import Below
from .....schedule.plan import TileShape
from .....tiling.storage import Extras, Storage
from .....tiling.sweep import Span, View
from ...ops import Barrier
from ...schedule.threads import ThreadAllocation
from ...tiling.nest import GpuNest, GpuTiler
from ...tiling.storage import GpuMemories, SharedBudget
from .boxes import Box, as_read, find_box
from .ops import VECTOR_BYTES, AwaitStores, OnlyIf, PanelStage, TensorLoad, TensorStore, panel_swizzle
from .plan import SWIZZLE_PERIOD, WARPGROUP, WarpgroupPlan
from .products import multiply_in_warpgroups
from .staging import in_panels

_MOST_BUFFERS = 12  # their maps take 128 bytes each of a launch's 4 KiB of parameters


def tile_for_warpgroups(program: Program, plan: WarpgroupPlan) -> tuple[Program, PanelMemories]:
    memories = PanelMemories(Builder(program.written(), program.location), plan)
    return multiply_in_warpgroups(_Tiler(program, memories, GpuNest).run()), memories


class PanelMemories(GpuMemories):
    """TMA runs ahead of the threads or behind them, so its buffers never take turns with others."""

    def __init__(self, builder: Builder, plan: WarpgroupPlan) -> None:
        super().__init__(builder, plan)
        self.shared = SharedBudget(plan, SWIZZLE_PERIOD, shares_processor=plan.threads == WARPGROUP)
        self.dedicated: dict[Buffer, int] = {}
        """The bytes in one slot of each of TMA's buffers."""
        self.looped: set[Buffer] = set()
        """Those that a loop fills, and for which two slots are set aside."""
        self._boxes: dict[tuple[TensorMap, object, bool], list[Storage]] = {}
        self._busy: set[Buffer] = set()

    @contextmanager
    def scope(self) -> Iterator[None]:
        busy = self._busy.copy()
        with super().scope():
            yield
        self._busy = busy

    def allocate_stage(self, stage: Stage, steps: Mapping[Dim, int]) -> Storage:
        if isinstance(stage, PanelStage) and self.shared.has_room(stage.dtype, stage.size, self.shared.limit):
            storage = self._in_panels(stage)
            self.shared.take(storage.buffer.name, stage.dtype, stage.size)
            return storage
        return super().allocate_stage(stage, steps)

    def dedicate(self, stage: PanelStage, box: TensorMap, is_looped: bool, spare: int = 0) -> Storage | None:
        """A buffer for TMA, if it leaves `spare` bytes. Loops that follow one another share theirs."""
        known = self._boxes.setdefault((box, stage.room, is_looped), [])
        storage = next((x for x in known if x.buffer not in self._busy), None)
        if storage is None:
            size = round_up(stage.size, SWIZZLE_PERIOD)
            left = self.shared.limit - size * (1 + is_looped)
            if len(self.dedicated) == _MOST_BUFFERS or not self.shared.has_room(stage.dtype, spare, left):
                return None
            known.append(storage := self._in_panels(stage))
            self.shared.limit, self.dedicated[storage.buffer] = left, size
            self.looped |= {storage.buffer} if is_looped else set()
        self._busy.add(storage.buffer)
        return storage

    def _in_panels(self, stage: PanelStage) -> Storage:
        (*outer, along), (*lengths, _), width = *zip(*stage.room), stage.panel or 0
        strides = {dim: math.prod(lengths[i + 1 :]) * width for i, dim in enumerate(outer)}
        panels = Panels(along, width, math.prod(lengths) * width)
        layout = SharedLayout(panel_swizzle(width, stage.dtype), panels)
        buffer = Buffer(next(self._names), stage.dims, stage.dtype, "shared", layout=layout)
        return Storage(buffer, stage.dims, 0, strides | {along: 1}, along, dict(stage.room))


class _Tiler(GpuTiler):
    plan: WarpgroupPlan

    def __init__(self, program: Program, memories: PanelMemories, nest: type[GpuNest]) -> None:
        super().__init__(program, memories, nest)
        self.memories = memories
        self._controls: list[Op] = []
        """The bounds of the open loops."""
        self._fetched: dict[object, Storage] = {}
        self._positions: set[Op] = set()
        self._cut_short: set[Dim] = set()
        """The dimensions whose open loop may stop before their end."""

    def region(self, op: RegionOp) -> None:
        outer = self._controls.copy(), self._cut_short.copy(), self._fetched
        assert isinstance(op, Reduction), "the producer follows no other kind of region"
        self._fetched = {}
        super().region(op)
        self._controls, self._cut_short, self._fetched = outer

    def loop_over_tiles(self, loop: Reduction, *bounds: Op) -> tuple[list[Op], Callable[..., None]]:
        (controls, enter), dim = super().loop_over_tiles(loop, *bounds), loop.body.dim or ""
        self._controls += bounds
        if controls != [bounds[0], as_op(self.builder, self.memories.size(dim))]:
            self._cut_short.add(dim)

        def noting(position: Op) -> None:
            self._positions.add(position)
            enter(position)

        return controls, noting

    def stage(self, op: Stage) -> None:
        storage = self._fetch(op) if isinstance(op, PanelStage) and self.plan.target.has_tensor_maps else None
        if storage is None:
            super().stage(op)
        else:
            self.state.stored[op] = replace(storage, zeroed=op.zeroed)

    def write(self, op: Write, scan: Stage | None = None) -> None:
        stage = self._staged_result(op) if self.plan.target.has_tensor_maps and not scan else None
        box = stage and find_box(self.state, stage, op, self.in_registers)
        # A loop with a single product needs a third slot more than its result needs TMA.
        memories, loops = self.memories, (x for x in self.program.body.walk() if isinstance(x, RegionOp))
        has_several = any(sum(isinstance(x, Mma) for x in loop.body.ops) > 1 for loop in loops)
        spare = 0 if has_several else sum(memories.dedicated[x] for x in memories.looped)
        storage = stage and box and memories.dedicate(stage, box.tensor_map, False, spare)
        if not box or not storage:
            return super().write(op, scan)
        self.builder.add(AwaitStores(NO_VALUE, (), storage.buffer))
        self.store(op.value, storage)
        return self._copy(TensorStore, storage, box)

    def _fetch(self, stage: PanelStage) -> Storage | None:
        """Has TMA load the tile, if it can. Two products that take the same tile alike share one load."""
        read, key = as_read(stage.source), (stage.source, stage.room, stage.panel)
        if read is None or read.buffer in self.plan.written:
            return None
        box = find_box(self.state, stage, read, self.in_registers)
        if box is None or not self._suits_producer(
            [*self._controls, *(as_op(self.builder, x) for x in box.coordinates)]
        ):
            return None
        if (storage := self._fetched.get(key)) is None:
            if (storage := self.memories.dedicate(stage, box.tensor_map, bool(self._controls))) is None:
                return None
            self._copy(TensorLoad, storage, box)
        self._zero_past_end(storage, stage.zeroed or "", box, is_in_use=key in self._fetched)
        self._fetched[key] = storage
        return storage

    def _suits_producer(self, values: Sequence[Op]) -> bool:
        """Whether a wave that does nothing else can compute these: by itself, and from tensors that stay."""
        ops, entered, positions = set[Op](), set[Op](), set(self._positions)
        while values:
            ops.update(postorder(values, ops.__contains__))
            bodies = [op.body for op in ops - entered if isinstance(op, RegionOp)]
            entered |= ops
            positions.update(x for body in bodies for x in body.arguments)
            values = [x for body in bodies for x in (*body.ops, *body.yields)]
        return all(
            op in positions
            or isinstance(op, Reduction)
            or not (
                isinstance(op, Argument)
                or self.builder.is_pinned(op)
                or any(op.type.layout.among(dim, Owner.WAVE) > 1 for dim in op.dims)
            )
            for op in ops
        )

    def _staged_result(self, op: Write) -> PanelStage | None:
        """For a write of a whole tile of sums, to a tensor that nothing else touches."""
        plan, value, along = self.plan, op.value, self.plan.shapes.unit_dim(op.buffer)
        tile = self.state.registers.get(value)
        accesses = [x for x in self.program.body.walk() if op.buffer in (x.reads, x.writes)]
        if (
            tile is None
            or along != tile.type.layout.vector_dim
            or type(op) is not Write
            or (accesses, self._controls) != ([op], [])
            or uniform_value(op.mask) is not True
            or set(value.dims) != set(op.space)
            or without(list(plan.waves), op.space)
            # At a row's end, TMA may write all of a vector that is only partly inside.
            or op.buffer not in plan.shapes.alignment.whole
        ):
            return None
        layout = tile.type.layout
        rows = next((dim for dim in layout.dims if plan.roles.get(dim) == "m"), None)
        sizes = {dim: layout.extent(dim) for dim in layout.dims}
        if rows is None or along is None:
            return None
        stage = in_panels(plan, value, TileShape(layout, sizes, frozenset(sizes)), {}, rows, along)
        # A box that is larger than its tile would overwrite the next.
        is_exact = stage and all(n == plan.waves.get(dim) or self._covers(dim, n) for dim, n in stage.room)
        return stage if is_exact else None

    def _covers(self, dim: Dim, length: int) -> bool:
        """Whether the current tile is the whole dimension, and no longer than `length`."""
        return self.plan.shapes.largest(dim) <= min(length, self.plan.waves.get(dim, length))

    def _copy(self, kind: type[TensorLoad | TensorStore], storage: Storage, box: Box) -> None:
        panels, operands = storage.buffer.panels, (as_op(self.builder, x) for x in (0, 0, *box.coordinates))
        assert panels
        count = storage.room[panels.dim] // panels.width
        self.builder.add(kind(NO_VALUE, tuple(operands), storage.buffer, box.tensor_map, count))

    def _zero_past_end(self, storage: Storage, dim: Dim, box: Box, is_in_use: bool) -> None:
        """TMA gives zeros past the tensor's end. Where a tile ends before that, the threads write them."""
        add, room, (origin, extent, _) = self.builder.add, storage.room, self.state.tiles[dim]
        size, step = self.memories.size(dim), self.state.steps.get(dim)
        ends_with_dim = extent == size or (step == room[dim] and dim not in self._cut_short)
        if extent == room[dim] or (ends_with_dim and dim not in box.shifted):
            return

        def is_less(a: Int, b: Int) -> Op:
            return add(elementwise("lt", as_op(self.builder, a), as_op(self.builder, b)))

        def body() -> Sequence[Op]:
            if is_in_use:
                add(Barrier(NO_VALUE, (), orders_global=False))
            unit = self._copying_unit(storage)
            spans = {x: Span(0, round_up(n, unit.extent(x)), n) for x, n in room.items()}
            view = View(spans, unit)
            inside = add(Below(view.type((dim,), i1), (as_op(self.builder, extent),)))
            zero = add(constant(0, storage.buffer.dtype))
            self.memories.store(storage, zero, view, Extras(add(elementwise("invert", inside))))
            add(Barrier(NO_VALUE, (), orders_global=False))
            return ()

        is_cut = is_less(extent, room[dim])
        if dim not in box.shifted:
            is_cut = add(elementwise("and", is_cut, is_less(origin + extent, size)))
        add(OnlyIf(NO_VALUE, (is_cut,), self.builder.block([], body)))

    def _copying_unit(self, storage: Storage) -> Layout:
        threads, (*_, along) = ThreadAllocation(self.plan.bits), storage.room
        threads.vectorize(along, storage.room[along], VECTOR_BYTES // storage.buffer.dtype.itemsize)
        for dim, length in reversed([*storage.room.items()]):
            threads.cover(dim, length, [Owner.LANE, Owner.WAVE])
        return threads.layout()
