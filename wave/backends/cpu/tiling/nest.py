"""A CPU's loops over tiles and register tiles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from ....analysis.footprint import footprint
from ....ir.builder import Builder
from ....ir.core import NO_VALUE, Op, Program, Type, postorder, union, without
from ....ir.dtypes import i64
from ....ir.launch import round_up
from ....ir.layout import Dim
from ....ops.atomics import BITS
from ....ops.elementwise import POINTWISE, Broadcast, cast, elementwise
from ....ops.indexed import Gather, Scatter, Take
from ....ops.integers import Int, as_int, as_op, greatest, least
from ....ops.leaves import Constant, Index, Parameter, constant
from ....ops.memory import Read, Stage, Write
from ....ops.mma import Mma
from ....ops.reduce import Contraction, reduce
from ....schedule.plan import PointwiseNest, TileShape
from ....tiling.contraction import InnerLoops
from ....tiling.indexing import locate
from ....tiling.lists import ListShapes
from ....tiling.nest import Nest, Tiles, Wanted
from ....tiling.storage import Memories, Storage
from ....tiling.sweep import Axis, Body, Span, Spans, Tile, View, only_if, sweep, without_padding
from ....tiling.tile import Tiler
from ....tiling.trees import instructions
from ..ops import ENTRIES, DotMma, IsNew, Lookup, Watch, Words, in_words
from ..schedule.plan import CpuPlan, counting_elements
from .bins import Bins, worth_bins
from .dots import CpuLoops, DotLoops
from .interior import Interior
from .prefetch import prefetch
from .prefetching_nest import PrefetchingNest
from .storage import CpuMemories, packing_of, view_in_words

_STREAM_BYTES_AHEAD = 2048  # of each tensor in an update, which covers the latency of memory
_LEAST_SHORTENED = 4  # rows of a product's register tile
_CHEAPER_AS_SCALARS = 6  # instructions per element
_PLAIN = (*POINTWISE, Read, Index, Constant, Parameter)


def tile(program: Program, plan: CpuPlan) -> tuple[Program, Memories]:
    indexed = {op.buffer for op in program.body.walk() if isinstance(op, Gather | Scatter)}
    unfetched = plan.prefetched(buffer for buffer in program.buffers() if buffer not in indexed)
    memories = CpuMemories(Builder(program.written(), program.location), plan)
    return _CpuTiler(program, memories, partial(_CpuNest, unfetched)).run(), memories


def _may_end_shorter(rows: Axis) -> bool:
    return rows.shrinks_to == 1 and rows.size >= _LEAST_SHORTENED and not isinstance(rows.end, int)


class _CpuTiler(Tiler):
    plan: CpuPlan
    has_fast_f64 = True

    def workgroup_body(self, ranges: dict[Dim, tuple[Int, Int]]) -> None:
        memories, body = self.state.memories, partial(super().workgroup_body, ranges)
        assert isinstance(memories, CpuMemories)
        if not (crowds := worth_bins(self.program, self.plan)):
            return body()
        bins = Bins(memories, crowds)

        def with_bins() -> None:
            bins.clear()
            memories.stand_ins = bins.storages
            body()
            memories.stand_ins = {}
            bins.hand_over()

        are_used = bins.are_worthwhile()
        for count, work in (are_used, with_bins), (1 - are_used, body):
            with memories.scope():
                only_if(self.builder, count, work)
        return None

    def kernel_body(self) -> None:
        tiles = self.state.tiles
        for window in self.plan.windows:
            origin = sum(tiles[dim].origin * stride for dim, stride in window.strides.items())
            extent = window.span(lambda dim: tiles[dim].extent)
            tiles[window.name] = Tile(origin, extent, extent if isinstance(extent, int) else 1)
        if dim := self.plan.streamed_along:
            self._prefetch_streams(dim)
        super().kernel_body()

    def stage(self, op: Stage) -> None:
        """What a worker staged for its last wave tile may serve again, as a convolution's weights do.

        That holds because no two values share their scratch on a CPU.
        """
        state, builder = self.state, self.builder
        dims = union(op.dims, *([*x.strides] for x in self.plan.windows if x.name in op.dims))
        cut = (dim for dim, wave in self.plan.waves.items() if self.plan.shapes.largest(dim) > wave)
        if set(cut) <= set(dims) or not self._follows_from_its_tile(op):
            return super().stage(op)
        storage = state.memories.allocate_stage(op, state.steps)
        number: Int = 0
        for dim in (dim for dim in self.plan.waves if dim in dims):
            number = number * state.memories.size(dim) + state.tiles[dim].origin
        is_new = as_int(builder, builder.add(IsNew(Type((), i64), (as_op(builder, number),))))
        with state.memories.scope():
            only_if(builder, is_new, partial(self.store, op.source, storage))
        state.stored[op] = storage
        return None

    def _follows_from_its_tile(self, op: Stage) -> bool:
        """Whether it is the same all through a launch, and filling it does nothing else."""
        if op.deferred or op not in self.program.body.ops or isinstance(self.plan.shapes, ListShapes):
            return False
        sources = postorder([op.source], lambda _: False)
        return self.program.written().isdisjoint(x.reads for x in sources) and all(
            x.watched_side is None if isinstance(x, Words) else isinstance(x, _PLAIN) for x in sources
        )

    def write(self, op: Write, scan: Stage | None = None) -> None:
        if (dim := self.plan.owned) is None:
            return super().write(op, scan)
        assert isinstance(op, Scatter)
        tiles, position = self.state.tiles, op.positions[dim]
        at = as_int(self.builder, self.in_registers(reduce("maximum", position, position.dims)))
        own, tiles[dim] = (
            tiles[dim],
            tiles[dim]._replace(origin=0),
        )  # the write lacks it, and is every range's
        is_own = elementwise(
            "and", *(self._is_less(*x) for x in [(own.origin - 1, at), (at, own.origin + own.extent)])
        )
        count = as_int(self.builder, self.builder.add(cast(self.builder.add(is_own), i64)))
        only_if(self.builder, count, partial(super().write, op))
        tiles[dim] = own
        return None

    def _is_less(self, a: Int, b: Int) -> Op:
        return self.builder.add(elementwise("lt", as_op(self.builder, a), as_op(self.builder, b)))

    def is_cheap_to_stage(self, scan: Stage) -> bool:
        """A scan takes one vector at a time, and what follows it is faster with several under way."""
        return self.plan.fits_l2(scan, self.plan.extents(self.state.steps))

    def peels_edge(self, dim: Dim) -> bool:
        plan = self.plan
        if plan.segmented and dim in plan.resident and dim in plan.vector_dims[:1]:
            # A segment's row would need more masks than there are registers for them. A product's has fewer.
            return not any(isinstance(op, Mma) for op in self.program.body.walk())
        return dim == plan.streamed_along

    def _prefetch_streams(self, dim: Dim) -> None:
        state = self.state
        for buffer in dict.fromkeys(op.buffer for op in self.program.body.walk() if type(op) is Read):
            if self.plan.shapes.unit_dim(buffer) == dim:
                spans = {x: Span(0, 1, 1) for x in buffer.dims} | {dim: Span(0, *[self.plan.waves[dim]] * 2)}
                storage = state.memories.tensor(buffer).moved(state.tiles)
                ahead = _STREAM_BYTES_AHEAD // buffer.dtype.itemsize
                prefetch(self.builder, storage, spans, dim, ahead, into_l1=True)


class _CpuNest(PrefetchingNest):
    evaluate_their_operands = (*Nest.evaluate_their_operands, Words)

    outcomes: Mapping[Op, bool] = MappingProxyType({})
    """Of the comparisons that are decided in the step that is being made."""

    def pointwise_shape(self, nest: PointwiseNest) -> TileShape:
        if self.target and self._is_unshared(self.target):
            # Scattered values are added one at a time. If they are cheap, vectors would only be taken apart.
            is_scalar = self.target.unit_dim is None and instructions(self.inlined) <= _CHEAPER_AS_SCALARS
            nest = nest._replace(is_stage=is_scalar)
        word, panel = packing_of(self.target)
        return counting_elements(self.plan.pointwise_shape(nest, in_words(self.extents, word), panel), word)

    def inner_loops(self, op: Contraction, shape: TileShape, outer: Spans) -> InnerLoops:
        evaluate = self.evaluator_for(op)
        return (DotLoops if isinstance(op, DotMma) else CpuLoops)(self.state, op, shape, outer, evaluate)

    def positions(self, type: Type, first: Op) -> Op:
        return self.builder.add(elementwise("add", self.builder.add(Index(type, ())), first))

    def innermost_dim(self) -> Dim | None:
        return self.plan.rows_inside(self.products(), self.extents) or super().innermost_dim()

    def store_steps(self, axes: Sequence[Axis], held: Spans, body: Body) -> None:
        """A row takes its ends a vector at a time, where they may be much shorter than a register tile."""
        if self.products():
            axes = [x._replace(ends_shorter=_may_end_shorter(x)) for x in axes]
        is_plain = not (self.contractions or self.shape.rigid or any(packing_of(self.target)))
        if not (is_plain and axes and axes[-1].dim == self.shape.unit.vector_dim):
            return super().store_steps(axes, held, body)
        builder, row, width = self.builder, axes[-1], self.shape.unit.width
        if interior := self._interior(row):
            origin = self.state.tiles[row.dim].origin
            begin = least(round_up(greatest(interior.begin - origin, 0), width), row.end)
            length = greatest(least(interior.end - origin, row.end) - begin, 0)
        elif row.ragged and row.size > width and not isinstance(row.end, int):
            begin, length = 0, row.end
        else:
            return super().store_steps(axes, held, body)
        end, edge = begin + length // row.size * row.size, row._replace(size=width, shrinks_to=None)

        def one_row(spans: Spans, _: Sequence[Op]) -> Sequence[Op]:
            sweep(builder, [edge._replace(end=begin)], spans, (), body, interior=False)
            self.outcomes = interior.outcomes if interior else {}
            sweep(builder, [row._replace(begin=begin, end=end, ragged=False)], spans, (), body)
            self.outcomes = {}
            return sweep(builder, [edge._replace(begin=end)], spans, (), body, interior=False)

        return super().store_steps(axes[:-1], held, one_row)

    def _is_unshared(self, target: Storage) -> bool:
        memories = self.state.memories
        assert isinstance(memories, CpuMemories)
        return target.buffer in {*self.plan.unshared, *(x.buffer for x in memories.stand_ins.values())}

    def _interior(self, row: Axis) -> Interior | None:
        if self.extents[row.dim] < 2 * row.size:
            return None
        interior = Interior(self.state, self.values, row.dim)
        is_long = 2 * interior.typical_length >= self.plan.shapes.sizes[row.dim]
        return interior if is_long and not interior.outcomes.keys().isdisjoint(self.inlined) else None

    def register_tile(self, op: Op, operands: Sequence[Op], view: View) -> Op:
        if op in self.outcomes:
            outcome = self.builder.add(constant(self.outcomes[op], op.dtype))
            return self.builder.add(Broadcast(view.type(op.dims, op.dtype), (outcome,)))
        if isinstance(op, Words) and not self.is_kept(op):
            return self._words(op, view)
        return super().register_tile(op, operands, view)

    def gather(self, op: Gather | Take, view: View, done: Tiles) -> Iterator[Wanted]:
        entries = self.plan.table_size(op, view.unit.vector_dim)
        # Words are made of vectors that are longer than the plan's.
        if not entries or (op.dtype.itemsize, view.unit.width) not in self.plan.target.lookups:
            yield from super().gather(op, view, done)
            return
        add, memories, (axis,) = self.builder.add, self.state.memories, op.indexing.at
        storage, (keys,), (stride,) = locate(self.state, op)
        yield [op.mask, keys], view  # a later nest may count on this one to stage the mask
        dims = (*op.indexing.own, ENTRIES)
        strides = {dim: storage.strides.get(dim, stride) for dim in dims}
        row = View({**view.spans, ENTRIES: Span(0, entries, memories.size(axis))}, view.unit)
        table = memories.load_tile(replace(storage, dims=dims, strides=strides), row.along(ENTRIES, entries))
        narrow = add(cast(done[view.unit][keys], BITS[op.dtype.itemsize]))
        done[view.unit][op] = add(Lookup(view.type(op.dims, op.dtype), (table, narrow)))

    def _words(self, op: Words, view: View) -> Op:
        """Words are made along the memory's unit stride, so that what is transposed is whole words."""
        memories, (dim, terms), wanted = self.state.memories, op.word, view_in_words(view, op.word)
        largest = max(self.reads(op.operands), key=lambda x: len(x.dims), default=None)
        made = memories.view_in_memory(footprint(largest, self.plan.shapes), wanted) if largest else wanted
        source = View(view.spans, made.unit)
        if made.unit.vector_dim not in without(op.dims, (dim,)):
            source = source.along(dim, terms * made.unit.extent(dim))
        elements = without_padding(self.builder, self.evaluate(op.operands, source)[0], source, (dim,), 0)
        words = self.builder.add(op.replace(type=made.type(op.dims, op.dtype), operands=(elements,)))
        # Single words in a product's inner loop are watched later, in vectors.
        if op.watched_side is not None and (words.type.layout.width > 1 or not self.contractions):
            self.builder.add(Watch(NO_VALUE, (words,), op.watched_side))
        return memories.regrouped(words, wanted)
