"""One loop nest: sweeps a register tile over the current tile, computing an expression on the way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..ir.core import NO_VALUE, Buffer, Op, tree, without
from ..ir.layout import Dim, Layout
from ..ops.elementwise import Bitcast, Broadcast, Cast, Elementwise, cast, elementwise
from ..ops.indexed import Gather, Take
from ..ops.integers import as_op
from ..ops.leaves import Index
from ..ops.memory import Read, Stage, read
from ..ops.mma import Mma
from ..ops.reduce import Contraction
from ..ops.words import Watch, Words, in_words
from ..schedule.footprint import Touched, touched
from ..schedule.plan import Pointwise
from .contraction import Evaluate, InnerLoops
from .indexing import Located, locate
from .prefetch import prefetch
from .storage import Extras, Storage
from .sweep import Span, Spans, View, sweep, without_padding
from .trees import instructions
from .wave import Wave

_PANEL_ROWS_AHEAD = 32
_HIDES_A_PREFETCH = 8  # instructions per element

Tiles = defaultdict[Layout, dict[Op, Op]]
"""The register tiles that one step of a sweep has computed, in each layout."""

Request = tuple[Sequence[Op], View]


class Nest:
    def __init__(
        self,
        wave: Wave,
        values: Sequence[Op],
        space: Sequence[Dim],
        target: Storage | None = None,
        panel: int | None = None,
        scanned: Dim | None = None,
    ) -> None:
        """It computes `values` over `space`, to be stored in `target` or kept in registers."""
        self.wave, self.builder, self.plan = wave, wave.builder, wave.plan
        self.values, self.space, self.is_panel = values, space, panel is not None
        self.extents = self.plan.extents(wave.steps)
        used = tree(values, self._is_kept)
        self.inlined = [value for value in used if not self._is_kept(value)]
        self.memories = [touched(x, self.plan.shapes) for x in self.inlined if isinstance(x, Read)]
        if target is not None:
            self.memories.insert(0, Touched(target.buffer, target.dims, target.unit_dim))
        self.cores = [value for value in self.inlined if isinstance(value, Contraction)]
        self.after_cores = set[Op](self.cores)
        """The inlined contractions, and the inlined values that depend on one."""
        for value in self.inlined:
            if not self.after_cores.isdisjoint(value.operands):
                self.after_cores.add(value)
        if self.cores:
            # A product has the most to lose, so its register tile is the nest's.
            self.shape = self.plan.contraction_shape(
                max(self.cores, key=lambda op: isinstance(op, Mma)), self.extents
            )
        else:
            is_stage = target is not None and target.buffer.is_scratch
            anchored = any(
                wave.registers[value].type.layout.threads > 1 for value in used if value in wave.registers
            )
            nest = Pointwise(space, self.memories, is_stage, anchored, panel, scanned)
            word = target.word if target else None
            self.shape = self.plan.pointwise_shape(nest, in_words(self.extents, word)).of_words(word)
        self.prefetched = self._claim_prefetches(target is not None and not target.buffer.is_scratch)

    def store(self, target: Located, allowed: Op | None = None, atomic: str | None = None) -> None:
        """The first value goes to `target`. Then come a mask, which `allowed` joins, and positions."""

        def body(spans: Spans, _: Sequence[Op]) -> Sequence[Op]:
            view = View(spans, self.shape.unit)
            if self.is_panel and len(axes) > 1:
                # A panel takes a short run from each of many rows.
                for source in self._reads(self.values):
                    prefetch(self.wave, self._storage_of(source), spans, axes[-2].dim, _PANEL_ROWS_AHEAD)
            value, *others = self._evaluate(self.values, view)
            if target.storage.zeroed is not None:
                value = without_padding(self.builder, value, view, [target.storage.zeroed], 0)
            mask = allowed and self.builder.add(elementwise("and", others[0], allowed))
            extras = Extras(mask, target.displacement(self.builder, others[1:]))
            self.wave.memories.store(target.storage, value, view, extras, atomic)
            return ()

        axes = self.wave.axes(self.shape, self.space, shrinks=True, innermost=self._contiguous_dim())
        sweep(self.builder, axes, self.wave.held_spans(self.shape, self.space), (), body)
        self._settle_deferred()

    def compute(self) -> Op:
        """The one value, whose dimensions are all held."""
        view = View(self.wave.held_spans(self.shape, self.space), self.shape.unit)
        (value,) = self._evaluate(self.values, view)
        self._settle_deferred()
        return self.builder.add(Broadcast(view.type(self.space, value.dtype), (value,)))

    def _is_kept(self, value: Op) -> bool:
        return value in self.wave.registers or value in self.wave.stored

    def _reads(self, roots: Sequence[Op]) -> list[Read]:
        return [x for x in tree(roots, self._is_kept) if isinstance(x, Read) and not self._is_kept(x)]

    def _contiguous_dim(self) -> Dim | None:
        """Without a product to serve, the loops walk a tensor as it lies in memory."""
        covering = (
            unit_dim
            for buffer, dims, unit_dim in self.memories
            if not buffer.is_scratch and set(self.space) <= set(dims)
        )
        return None if self.cores else next(covering, None)

    def _claim_prefetches(self, writes: bool) -> list[Buffer]:
        """Memory would sit idle during a pass that mostly computes, so that fetches ahead.

        If there is none, the pass that writes does.
        """
        computes = len(self.cores) == 1 and instructions(self.inlined) >= _HIDES_A_PREFETCH
        if any(isinstance(op, Mma) for op in self.cores) or not (computes or (writes and not self.cores)):
            return []
        space = self.cores[0].space if self.cores else self.space
        claimed = [buffer for buffer in self.wave.unfetched if set(space) == set(buffer.dims)]
        self.wave.unfetched = [buffer for buffer in self.wave.unfetched if buffer not in claimed]
        return claimed

    def _settle_deferred(self) -> None:
        for value in self.inlined:
            if value in self.wave.deferred:
                self.wave.stored[value] = self.wave.deferred.pop(value)

    def _evaluate(self, roots: Sequence[Op], view: View) -> list[Op]:
        """The register tiles of `roots`."""
        location, done = self.builder.location, defaultdict[Layout, dict[Op, Op]](dict)
        # Each gather waits on a stack for its positions, as a chain may be deeper than Python can recurse.
        waiting = [self._tiles_in_order(roots, view, done)]
        while waiting:
            if request := next(waiting[-1], None):
                waiting.append(self._tiles_in_order(*request, done))
            else:
                waiting.pop()
        self.builder.location = location
        for buffer in self.prefetched:
            if roots:
                row = self.plan.grid[-1]
                prefetch(self.wave, self._storage_of(read(buffer)), view.spans, row.dim, row.wave)
        return [done[view.unit][root] for root in roots]

    def _tiles_in_order(self, roots: Sequence[Op], view: View, done: Tiles) -> Iterator[Request]:
        """Adds the tiles of `roots` to `done`, each once. It pauses to ask for the operands of a gather."""
        tiles, location = done[view.unit], self.builder.location

        def is_leaf(value: Op) -> bool:
            evaluates_itself = isinstance(value, Contraction | Gather | Take | Words)
            return evaluates_itself or value in tiles or self._is_kept(value)

        # Inner loops need every register, so nothing else is computed before them.
        for value in sorted(tree(roots, is_leaf), key=lambda v: not isinstance(v, Contraction)):
            if value in tiles:
                continue
            self.builder.location = value.location or location
            if isinstance(value, Gather | Take) and not self._is_kept(value):
                yield from self._gather(value, view, done)
            else:
                tiles[value] = self._compute(value, [tiles.get(x, x) for x in value.operands], view)
        self.builder.location = location

    def _compute(self, op: Op, operands: Sequence[Op], view: View) -> Op:
        wave, add = self.wave, self.builder.add
        if op in wave.registers:
            return self._laid_out(wave.registers[op], view)
        if op in wave.stored:
            return wave.memories.load(wave.stored[op], view)
        match op:
            case Stage():
                wave.memories.store(wave.deferred[op], operands[0], view)
                return operands[0]
            case Words():
                return self._words(op, view)
            case Read():
                return wave.memories.load(self._storage_of(op), view)
            case Index(dims=(dim,)):
                first = add(
                    cast(as_op(self.builder, wave.tiles[dim].origin + view.spans[dim].offset), op.dtype)
                )
                if self.plan.threads > 1:
                    return add(Index(view.type(op.dims, op.dtype), (first,)))
                return add(elementwise("add", add(Index(view.type(op.dims, op.dtype), ())), first))
            case Contraction():
                has_inner = not self.after_cores.isdisjoint(op.operands)
                shape = self.shape if has_inner else self.plan.contraction_shape(op, self.extents)
                return InnerLoops(wave, op, shape, view.spans, self._step_of(op)).run()
            case Elementwise() | Cast() | Bitcast() | Broadcast():
                return add(op.replace(type=view.type(op.dims, op.dtype), operands=tuple(operands)))
        raise AssertionError(f"{type(op).__name__} has no place in a loop nest")

    def _gather(self, op: Gather | Take, view: View, done: Tiles) -> Iterator[Request]:
        """The mask and the positions are computed as the load wants them, which saves transposing them."""
        memories, located = self.wave.memories, locate(self.wave, op)
        operands = [op.operands[isinstance(op, Take)], *located.positions]
        contracts = not self.after_cores.isdisjoint(operands)
        source = view if contracts else memories.view_in_memory(located.storage, view)
        yield operands, source
        mask, *positions = (done[source.unit][operand] for operand in operands)
        extras = Extras(mask, located.displacement(self.builder, positions))
        done[view.unit][op] = memories.regrouped(memories.load_tile(located.storage, source, extras), view)

    def _words(self, op: Words, view: View) -> Op:
        """They are made along the memory's unit stride, so that what is transposed is whole words."""
        memories, (dim, terms), wanted = self.wave.memories, op.word, view.in_words(op.word)
        largest = max(self._reads(op.operands), key=lambda x: len(x.dims), default=None)
        made = (
            wanted if largest is None else memories.view_in_memory(touched(largest, self.plan.shapes), wanted)
        )
        source = View(view.spans, made.unit)
        if made.unit.vector_dim not in without(op.dims, (dim,)):
            source = source.along(dim, terms * made.unit.extent(dim))
        elements = without_padding(self.builder, self._evaluate(op.operands, source)[0], source, (dim,), 0)
        words = self.builder.add(op.replace(type=made.type(op.dims, op.dtype), operands=(elements,)))
        # Single words in a product's inner loop are watched later, in vectors.
        if op.watched_side is not None and (words.type.layout.width > 1 or not self.cores):
            self.builder.add(Watch(NO_VALUE, (words,), op.watched_side))
        return memories.regrouped(words, wanted)

    def _laid_out(self, value: Op, view: View) -> Op:
        """Where other threads hold what this nest needs, it changes hands through scratch."""
        if value.type == view.type(value.dims, value.dtype):
            return value
        memories, layout = self.wave.memories, value.type.layout
        sizes = {dim: layout.extent(dim) for dim in layout.dims}
        storage = memories.allocate_exactly(sizes, value.dtype, reuse_for=value)
        memories.store_tile(storage, value, layout, {dim: Span(0, size, size) for dim, size in sizes.items()})
        return memories.load(storage, view)

    def _step_of(self, op: Contraction) -> Evaluate:
        """How the inner loop of `op` gets its operands."""
        stream = self.plan.streamed(op, self._reads(op.operands), self.extents)

        def evaluate(roots: Sequence[Op], view: View) -> list[Op]:
            if stream is not None and roots:
                prefetch(self.wave, self._storage_of(stream.read), view.spans, stream.dim, stream.ahead)
            return self._evaluate(roots, view)

        return evaluate

    def _storage_of(self, op: Read) -> Storage:
        if isinstance(op, Gather):
            return locate(self.wave, op).storage
        return self.wave.memories.tensor(op.buffer).moved(self.wave.tiles)
