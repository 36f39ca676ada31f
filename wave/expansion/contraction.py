"""The inner loops of a contraction, whose iter_args are its accumulators.

The innermost loop of a matrix product is just that; expansion then makes a slot of each piece.
Every element, lane and wave along a contracted dimension accumulates by itself, and they are
combined once, at the end.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..ir.core import Op, Type, without
from ..ir.dtypes import i64
from ..ir.layout import Dim, Layout, Owner
from ..ops.elementwise import Broadcast, Elementwise, elementwise, is_call
from ..ops.integers import Int, as_int, least
from ..ops.leaves import constant
from ..ops.mma import Mma, is_reproducible, word_of
from ..ops.reduce import Contraction, Reduce, combining_function, identity
from ..ops.words import MayHaveFlushed, Words, in_words
from ..schedule.plan import TileShape
from ..targets.dots import BF16_BY_FMA
from ..targets.gpu import GpuTarget
from ..transforms.summation import LONGEST_PRODUCT_CHAIN, LONGEST_SUM_CHAIN, add_compensated, is_too_long
from .fragments import as_fragments
from .sweep import Axis, Span, Spans, View, counted_loop, sweep, without_padding
from .wave import Wave

_LONGEST_CHAIN_OF_WORDS = 4096  # their 16-bit factors' own rounding is far larger
_WAVES = "waves"

Evaluate = Callable[[Sequence[Op], View], list[Op]]


class InnerLoops:
    def __init__(
        self, wave: Wave, op: Contraction, shape: TileShape, outer: Spans, evaluate: Evaluate
    ) -> None:
        self.wave, self.builder, self.op, self.shape, self.evaluate = wave, wave.builder, op, shape, evaluate
        self.outer = {**outer, **wave.held_spans(shape, op.contracted)}
        self.function = combining_function(op)
        self.use = wave.plan.matrix_use(op)
        self.dot = op.dot if isinstance(op, Mma) else None
        self.across = tuple(dim for dim in op.contracted if shape.unit.extent(dim) > 1)
        # Pieces come in the order of the dimensions. Row by row, a broadcast value lives only briefly.
        dims = sorted(op.dims, key=lambda dim: dim == shape.unit.vector_dim)
        counts = in_words(shape.sizes, word_of(op))
        sizes = {dim: outer[dim].size for dim in dims} | {dim: counts[dim] for dim in self.across}
        self.carried = Type.laid_out(shape.unit.tiled(sizes), op.dtype)
        self.neutral = self.builder.add(constant(identity(self.function, op.dtype), op.dtype))
        self.nothing = self._spread(self.neutral, self.carried)

    def run(self) -> Op:
        op, view = self.op, View(self.outer, self.shape.unit)
        given = self.evaluate(op.operands[2:], view)
        start = self._spread(given.pop(), self.carried) if given and not self.across else self.nothing
        # The longest is innermost, as it is in scratch.
        extents = self.wave.plan.extents(self.wave.steps)
        axes = self.wave.axes(self.shape, sorted(op.contracted, key=extents.__getitem__), shrinks=False)
        total = self._total(axes, start)
        if self.dot is not None and self.dot.flushes:
            # In the rare case that its factors are tiny, the product is computed again by multiply-adds.
            repeats, self.dot = self._may_have_flushed(total), BF16_BY_FMA
            (total,) = counted_loop(
                self.builder, 0, repeats, 1, [total], lambda *_: [self._total(axes, start)]
            )
        return self._combined(total, *given) if given else total

    def _total(self, axes: Sequence[Axis], start: Op) -> Op:
        if self.function == "add" and self.op.dtype.is_floating_point:
            total = self._sum_in_parts(axes, self.outer, start)
        else:
            (total,) = sweep(self.builder, axes, self.outer, [start], self._step)
        if self.across:
            total = self._across_waves(self._reduced(total, self.across), View(self.outer, self.shape.unit))
        return total

    def _step(self, spans: Spans, state: Sequence[Op]) -> Sequence[Op]:
        op, (total,), unit = self.op, state, self.shape.unit
        factors = op.operands[:2]
        folded = without(op.contracted, self.across)
        if self.use is None:
            views = [View(spans, unit).in_words(word_of(op))] * len(factors)
            values = self.evaluate(factors, View(spans, unit))
        else:
            factors = factors if self.use.m in factors[0].dims else factors[::-1]
            views = [
                View(spans, self.use.operand_unit(fragment, unit)) for fragment in self.use.fragments[:2]
            ]
            values = [self._factor(*x) for x in zip(factors, views, self.use.fragments)]
        self.builder.location = op.location
        for i, (factor, x, view) in enumerate(zip(factors, values, views)):
            padded = [dim for dim in op.contracted if not self._is_neutral_past_end(factor, dim, spans[dim])]
            values[i] = without_padding(self.builder, x, view, padded, identity(self.function, x.dtype))
        if isinstance(op, Mma):
            return [self.builder.add(Mma(self.carried, (*values, total), folded, self.use, self.dot))]
        if self._fuses(values[0], folded):
            fused = self.builder.add(elementwise("fma", *values[0].operands, total))
            return [self._spread(self._reduced(fused, folded) if folded else fused, self.carried)]
        x = self._reduced(values[0], folded) if folded else values[0]
        return [self._spread(x, self.carried) if total is self.nothing else self._combined(total, x)]

    def _fuses(self, term: Op, folded: Sequence[Dim]) -> bool:
        """Whether a sum may take in its one term unrounded: that is a product which nothing else sees."""
        (written,) = self.op.operands
        return (
            self.function == "add"
            and term.dtype.is_floating_point
            and all(is_call(x, "mul") for x in (written, term))
            and self.wave.uses[written] == 1
            and all(term.type.layout.extent(dim) == 1 for dim in folded)
        )

    def _is_neutral_past_end(self, factor: Op, dim: Dim, span: Span) -> bool:
        wave = self.wave
        if (storage := wave.stored.get(factor)) is not None:
            return storage.zeroed == dim and storage.limit(dim, span) == span.size
        # A row's bounds mask the padding too, if that is in registers and lies only past the loop's end.
        return (
            factor in wave.registers
            and (self.op.operands.index(factor), dim) in self.op.masked
            and wave.steps[dim] == span.size
            and wave.memories.multiples.divides(span.size, wave.tiles[dim].origin)
        )

    def _factor(self, factor: Op, view: View, fragment: Layout) -> Op:
        (value,), target = self.evaluate([factor], view), self.wave.plan.target
        assert self.use is not None and isinstance(target, GpuTarget)
        load = target.loads_fragments and as_fragments(
            value, fragment, self.use.k, self.wave.memories.multiples
        )
        return self.builder.add(load) if load else value

    def _sum_in_parts(self, axes: Sequence[Axis], outer: Spans, start: Op) -> Op:
        """A long float sum is a sum of shorter ones, or small terms would vanish beside the total."""
        plan, op = self.wave.plan, self.op
        capacities = [plan.capacity(x.dim, self.wave.steps) or plan.shapes.largest(x.dim) for x in axes]
        trips = [max(capacity / axis.size, 1) for capacity, axis in zip(capacities, axes)]
        longest = LONGEST_PRODUCT_CHAIN if isinstance(op, Mma) else LONGEST_SUM_CHAIN
        longest = _LONGEST_CHAIN_OF_WORDS if word_of(op) else longest
        is_short = not is_too_long(math.prod(trips), longest)
        if is_fixed := is_reproducible(op) and len(axes) == 1:
            # Its parts have a number of terms that no register tile changes.
            longest = max(LONGEST_PRODUCT_CHAIN // axes[0].size, 1)
            is_short = trips[0] <= longest
        if is_short or 0 in (axis.end for axis in axes):
            return sweep(self.builder, axes, outer, [start], self._step)[0]
        first, inner = axes[0], axes[1:]
        per_part = max(int(longest // math.prod(trips[1:])), 1)
        length = first.size * per_part
        is_compensated = is_fixed or is_too_long(trips[0] / per_part, LONGEST_SUM_CHAIN)

        def added(state: Sequence[Op], term: Op) -> Sequence[Op]:
            if is_compensated:
                return add_compensated(self.builder, state[0], state[1], term)
            return [self._combined(*state, term)]

        def part(begin: Int, state: Sequence[Op]) -> Sequence[Op]:
            axis = first._replace(begin=begin, end=least(begin + length, first.end))
            return added(state, *sweep(self.builder, [axis, *inner], outer, [self.nothing], self._step))

        def row(spans: Spans, state: Sequence[Op]) -> Sequence[Op]:
            return added(state, self._sum_in_parts(inner, spans, self.nothing))

        state = [start, self.nothing] if is_compensated else [start]
        if per_part > 1:
            return counted_loop(self.builder, 0, first.end, length, state, part)[0]
        return sweep(self.builder, [first], outer, state, row)[0]

    def _may_have_flushed(self, total: Op) -> Int:
        add, question = self.builder.add, MayHaveFlushed(Type((), i64), ())
        for side, factor in enumerate(self.op.operands):
            if isinstance(factor, Words) and factor.watched_side is None:
                sizes = add(elementwise("abs", total))
                least_size = add(Reduce(Type((), total.dtype), (sizes,), total.dims, "minimum"))
                question = question.replace(operands=(least_size,), only_side=1 - side)
            elif isinstance(factor, Words) and self.shape.unit.vector_dim not in factor.dims:
                self._watch(factor)
        return as_int(self.builder, add(question))

    def _watch(self, factor: Words) -> None:
        """For one that the inner loop reads word by word. That has just brought it into the cache."""
        (dim, terms), width = factor.word, self.wave.plan.width

        def body(spans: Spans, _: Sequence[Op]) -> Sequence[Op]:
            self.evaluate([factor], View(spans, self.shape.unit).along(dim, width))
            return ()

        shape = self.shape._replace(
            sizes=self.shape.sizes | {dim: terms * width}, held=self.shape.held - {dim}
        )
        sweep(self.builder, self.wave.axes(shape, self.op.contracted, shrinks=False), self.outer, (), body)

    def _across_waves(self, partial: Op, view: View) -> Op:
        """Each wave leaves its part in scratch, and every thread then combines them all."""
        digits = [d for dim in self.across for d in view.unit.along(dim) if d.owner == Owner.WAVE]
        if not digits:
            return partial
        count = math.prod(digit.radix for digit in digits)
        unit = view.unit.select(partial.dims)
        sizes = {_WAVES: count} | {dim: view.spans[dim].size for dim in partial.dims}
        spans = {dim: Span(0, size, size) for dim, size in sizes.items()}
        memories = self.wave.memories
        storage = memories.allocate_exactly(sizes, partial.dtype)
        memories.store(storage, partial, View(spans, Layout((*unit.digits, (_WAVES, tuple(digits))))))
        return self._reduced(memories.load(storage, View(spans, unit)), (_WAVES,))

    def _reduced(self, x: Op, dims: tuple[Dim, ...]) -> Op:
        layout = x.type.layout.select(without(x.dims, dims))
        return self.builder.add(Reduce(Type.laid_out(layout, x.dtype), (x,), dims, self.function))

    def _combined(self, total: Op, *more: Op) -> Op:
        return self.builder.add(Elementwise(total.type, (total, *more), self.function))

    def _spread(self, x: Op, type: Type) -> Op:
        return self.builder.add(Broadcast(type, (x,)))
