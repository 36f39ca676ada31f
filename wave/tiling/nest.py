"""One loop nest: sweeps a register tile over the current tile, computing an expression on the way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from ..analysis.footprint import Footprint, footprint
from ..ir.core import Op, Type, postorder
from ..ir.layout import Dim, Layout
from ..ops.elementwise import Bitcast, Broadcast, Cast, Elementwise, cast, elementwise
from ..ops.indexed import Gather, Take
from ..ops.integers import as_op
from ..ops.leaves import Index, TileStart
from ..ops.memory import Read, Stage
from ..ops.mma import Mma
from ..ops.reduce import Contraction
from ..schedule.plan import PointwiseNest, TileShape
from .contraction import InnerLoops
from .indexing import Located, locate
from .state import TilingState
from .storage import Extras, Storage
from .sweep import Axis, Body, Spans, View, sweep, without_padding

Tiles = defaultdict[Layout, dict[Op, Op]]
"""The register tiles that one step of a sweep has computed, in each layout."""
Wanted = tuple[Sequence[Op], View]


class Update(NamedTuple):
    """What an atomic store has that a plain one lacks."""

    function: str
    expected: Op | None
    result: Storage | None


class Nest(ABC):
    evaluate_their_operands: ClassVar[tuple[type[Op], ...]] = (Contraction, Gather, Take)
    """Ops that want their operands in another view than their own."""

    def __init__(
        self,
        state: TilingState,
        values: Sequence[Op],
        space: Sequence[Dim],
        target: Storage | None = None,
        scanned: Dim | None = None,
    ) -> None:
        """The nest computes `values` over `space`, to be stored in `target` or kept in registers."""
        self.state, self.builder, self.plan = state, state.builder, state.plan
        self.values, self.space, self.target = values, space, target
        self.extents = self.plan.extents(state.steps)
        self._filled: set[Op] = set()
        self.used = postorder(values, self.is_kept)
        self.inlined = [value for value in self.used if not self.is_kept(value)]
        self.memories = [footprint(x, self.plan.shapes) for x in self.inlined if isinstance(x, Read)]
        if target is not None:
            self.memories.insert(0, Footprint(target.buffer, target.dims, target.unit_dim))
        self.contractions = [value for value in self.inlined if isinstance(value, Contraction)]
        self.after_contractions = set[Op](self.contractions)
        """The inlined contractions, and the inlined values that depend on one."""
        for value in self.inlined:
            if not self.after_contractions.isdisjoint(value.operands):
                self.after_contractions.add(value)
        if self.contractions:
            # A product has the most to lose, so its register tile is the nest's.
            main = max(self.contractions, key=lambda op: isinstance(op, Mma))
            self.shape = self.plan.contraction_shape(main, self.extents)
        else:
            is_stage = target is not None and target.buffer.is_scratch
            self.shape = self.pointwise_shape(PointwiseNest(space, self.memories, is_stage, scanned))

    @abstractmethod
    def pointwise_shape(self, nest: PointwiseNest) -> TileShape: ...

    @abstractmethod
    def inner_loops(self, op: Contraction, shape: TileShape, outer: Spans) -> InnerLoops: ...

    @abstractmethod
    def positions(self, type: Type, first: Op) -> Op:
        """A register tile of the positions from `first` on."""

    def store(self, target: Located, allowed: Op | None = None, update: Update | None = None) -> None:
        """The first value goes to `target`. Then come a mask for `allowed` to join, positions, `expected`."""

        def body(spans: Spans, _: Sequence[Op]) -> Sequence[Op]:
            view = View(spans, self.shape.unit)
            self.before_step(axes, spans)
            value, *others = self.evaluate(self.values, view)
            if target.storage.zeroed is not None:
                value = without_padding(self.builder, value, view, [target.storage.zeroed], 0)
            mask = allowed and self.builder.add(elementwise("and", others[0], allowed))
            extras = Extras(mask, target.displacement(self.builder, others[1:]))
            memories = self.state.memories
            if update is None:
                memories.store(target.storage, value, view, extras)
                return ()
            values = [value, others[-1]] if update.expected else [value]
            found = memories.update(
                target.storage, update.function, values, view, extras, bool(update.result)
            )
            if update.result:
                memories.store(update.result, found, view)
            return ()

        axes = self.state.axes(self.shape, self.space, shrinks=True, innermost=self.innermost_dim())
        self.store_steps(axes, self.state.held_spans(self.shape, self.space), body)
        self.settle_deferred()

    def store_steps(self, axes: Sequence[Axis], held: Spans, body: Body) -> None:
        sweep(self.builder, axes, held, (), body)

    def before_step(self, axes: Sequence[Axis], spans: Spans) -> None:  # noqa: B027
        """Lets a back end add ops at the head of each step of `store`."""

    def compute(self) -> Op:
        """The register tile of the one value, whose dimensions are all held."""
        view = View(self.state.held_spans(self.shape, self.space), self.shape.unit)
        (value,) = self.evaluate(self.values, view)
        self.settle_deferred()
        return self.builder.add(Broadcast(view.type(self.space, value.dtype), (value,)))

    def is_kept(self, value: Op) -> bool:
        return value in self.state.registers or value in self.state.stored

    def innermost_dim(self) -> Dim | None:
        """Without a product to serve, the loops walk a tensor as it lies in memory."""
        covering = (
            unit_dim
            for buffer, dims, unit_dim in self.memories
            if not buffer.is_scratch and set(self.space) <= set(dims)
        )
        return None if self.contractions else next(covering, None)

    def settle_deferred(self) -> None:
        for value in self.inlined:
            if value in self.state.deferred:
                assert value in self._filled or 0 in self.extents.values(), "a deferred stage stays empty"
                self.state.stored[value] = self.state.deferred.pop(value)

    def evaluate(self, roots: Sequence[Op], view: View) -> list[Op]:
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
        return [done[view.unit][root] for root in roots]

    def _tiles_in_order(self, roots: Sequence[Op], view: View, done: Tiles) -> Iterator[Wanted]:
        """Adds the tiles of `roots` to `done`, each once. It pauses to ask for the operands of a gather."""
        tiles, location = done[view.unit], self.builder.location

        def is_leaf(value: Op) -> bool:
            evaluates_itself = isinstance(value, self.evaluate_their_operands)
            return evaluates_itself or value in tiles or self.is_kept(value)

        # Inner loops need every register, so nothing else is computed before them.
        for value in sorted(postorder(roots, is_leaf), key=lambda v: not isinstance(v, Contraction)):
            if value in tiles:
                continue
            self.builder.location = value.location or location
            if isinstance(value, Gather | Take) and not self.is_kept(value):
                yield from self.gather(value, view, done)
            else:
                tiles[value] = self.register_tile(value, [tiles.get(x, x) for x in value.operands], view)
        self.builder.location = location

    def register_tile(self, op: Op, operands: Sequence[Op], view: View) -> Op:
        state, add = self.state, self.builder.add
        if op in state.registers:
            return state.memories.in_view(state.registers[op], view)
        if op in state.stored:
            return state.memories.load(state.stored[op], view)
        match op:
            case Stage():
                state.memories.store(state.deferred[op], operands[0], view)
                self._filled.add(op)
                return operands[0]
            case Read():
                return state.memories.load(state.memories.tensor(op.buffer).moved(state.tiles), view)
            case Index(dims=(dim,)):
                first = as_op(self.builder, state.tiles[dim].origin + view.spans[dim].offset)
                return self.positions(view.type(op.dims, op.dtype), add(cast(first, op.dtype)))
            case TileStart():
                return add(cast(as_op(self.builder, state.tiles[op.dim].origin), op.dtype))
            case Contraction():
                has_inner = not self.after_contractions.isdisjoint(op.operands)
                shape = self.shape if has_inner else self.plan.contraction_shape(op, self.extents)
                return self.inner_loops(op, shape, view.spans).run()
            case Elementwise() | Cast() | Bitcast() | Broadcast():
                return add(op.replace(type=view.type(op.dims, op.dtype), operands=tuple(operands)))
        raise AssertionError(f"{type(op).__name__} has no place in a loop nest")

    def gather(self, op: Gather | Take, view: View, done: Tiles) -> Iterator[Wanted]:
        """The mask and the positions are computed as the load wants them, which saves transposing them."""
        memories, located = self.state.memories, locate(self.state, op)
        operands = [op.mask, *located.positions]
        contracts = not self.after_contractions.isdisjoint(operands)
        source = view if contracts else memories.view_in_memory(located.storage, view)
        yield operands, source
        mask, *positions = (done[source.unit][operand] for operand in operands)
        extras = Extras(mask, located.displacement(self.builder, positions))
        done[view.unit][op] = memories.regrouped(memories.load_tile(located.storage, source, extras), view)
