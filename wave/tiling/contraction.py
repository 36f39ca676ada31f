"""The inner loops of a contraction, whose iter_args are its accumulators.

The innermost loop of a matrix product is just that; expansion then makes an iter_arg of each piece.
Every element, lane and wave along a contracted dimension accumulates by itself, and they are
combined once, at the end.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..ir.core import Op, Type, without
from ..ir.layout import Dim
from ..ops.elementwise import Broadcast, Elementwise, elementwise, is_call
from ..ops.integers import Int, least
from ..ops.leaves import constant
from ..ops.mma import Mma, is_reproducible
from ..ops.reduce import Contraction, Reduce, combining_function, identity
from ..ops.summation import LONGEST_PRODUCT_CHAIN, LONGEST_SUM_CHAIN, add_compensated, is_too_long
from ..schedule.plan import TileShape
from .state import TilingState
from .sweep import Axis, Span, Spans, View, counted_loop, sweep, without_padding

Evaluate = Callable[[Sequence[Op], View], list[Op]]


class Input(NamedTuple):
    """One of a contraction's inputs in one step of its inner loops."""

    op: Op
    view: View
    tile: Op


class InnerLoops:
    def __init__(
        self, state: TilingState, op: Contraction, shape: TileShape, outer: Spans, evaluate: Evaluate
    ) -> None:
        self.state, self.builder, self.op, self.shape, self.evaluate = (
            state,
            state.builder,
            op,
            shape,
            evaluate,
        )
        self.outer = {**outer, **state.held_spans(shape, op.contracted)}
        self.function = combining_function(op)
        self.across = tuple(dim for dim in op.contracted if shape.unit.extent(dim) > 1)
        """The contracted dimensions along which vectors or threads lie. Each of those accumulates apart."""
        dims = self.piece_order()
        sizes = {dim: outer[dim].size for dim in dims} | {dim: self.accumulators(dim) for dim in self.across}
        self.accumulator = Type.laid_out(shape.unit.tiled(sizes), op.dtype)
        neutral = self.builder.add(constant(identity(self.function, op.dtype), op.dtype))
        self.neutral = self._spread(neutral)

    def run(self) -> Op:
        op, view = self.op, View(self.outer, self.shape.unit)
        given = self.evaluate([op.accumulator], view) if isinstance(op, Mma) and op.accumulator else []
        start = self._spread(given.pop()) if given and not self.across else self.neutral
        # The longest is innermost, as it is in scratch.
        extents = self.state.plan.extents(self.state.steps)
        axes = self.state.axes(self.shape, sorted(op.contracted, key=extents.__getitem__), shrinks=False)
        total = self.total(axes, start)
        return self._combined(total, *given) if given else total

    def piece_order(self) -> list[Dim]:
        """The result's dimensions, outermost first. Row by row, a broadcast value lives only briefly."""
        return sorted(self.op.dims, key=lambda dim: dim == self.shape.unit.vector_dim)

    def accumulators(self, dim: Dim) -> int:
        """How many there are side by side along one of `across`."""
        return self.shape.sizes[dim]

    def longest_chain(self) -> int:
        """How many float additions one accumulator may take in a row."""
        return LONGEST_PRODUCT_CHAIN if isinstance(self.op, Mma) else LONGEST_SUM_CHAIN

    def total(self, axes: Sequence[Axis], start: Op) -> Op:
        if self.function == "add" and self.op.dtype.is_floating_point:
            total = self._sum_in_parts(axes, self.outer, start)
        else:
            (total,) = sweep(self.builder, axes, self.outer, [start], self._step)
        return self.reduced(total, self.across) if self.across else total

    def inputs(self, spans: Spans) -> list[Input]:
        view = View(spans, self.shape.unit)
        return [Input(x, view, tile) for x, tile in zip(self.op.inputs, self.evaluate(self.op.inputs, view))]

    def product(self, operands: tuple[Op, ...], contracted: tuple[Dim, ...]) -> Op:
        """The op that multiplies register tiles and adds them to the accumulator."""
        return Mma(self.accumulator, operands, contracted)

    def reduced(self, x: Op, dims: tuple[Dim, ...]) -> Op:
        layout = x.type.layout.select(without(x.dims, dims))
        return self.builder.add(Reduce(Type.laid_out(layout, x.dtype), (x,), dims, self.function))

    def _step(self, spans: Spans, carried: Sequence[Op]) -> Sequence[Op]:
        op, (total,), inputs = self.op, carried, self.inputs(spans)
        folded, tiles = without(op.contracted, self.across), []
        self.builder.location = op.location
        for x, view, tile in inputs:
            padded = [dim for dim in op.contracted if not self._is_neutral_past_end(x, dim, spans[dim])]
            tiles.append(
                without_padding(self.builder, tile, view, padded, identity(self.function, tile.dtype))
            )
        if isinstance(op, Mma):
            return [self.builder.add(self.product((*tiles, total), folded))]
        (term,) = tiles
        if self._fuses(term, folded):
            fused = self.builder.add(elementwise("fma", *term.operands, total))
            return [self._spread(self.reduced(fused, folded) if folded else fused)]
        term = self.reduced(term, folded) if folded else term
        return [self._spread(term) if total is self.neutral else self._combined(total, term)]

    def _fuses(self, term: Op, folded: Sequence[Dim]) -> bool:
        """Whether a sum may take in its term by an fma: the term is a product that nothing else uses."""
        (written,) = self.op.operands
        return (
            self.function == "add"
            and term.dtype.is_floating_point
            and all(is_call(x, "mul") for x in (written, term))
            and self.state.uses[written] == 1
            and all(term.type.layout.extent(dim) == 1 for dim in folded)
        )

    def _is_neutral_past_end(self, factor: Op, dim: Dim, span: Span) -> bool:
        state = self.state
        if (storage := state.stored.get(factor)) is not None:
            return storage.zeroed == dim and storage.limit(dim, span) == span.size
        # A row's bounds mask the padding too, if that is in registers and lies only past the loop's end.
        return (
            factor in state.registers
            and (self.op.operands.index(factor), dim) in self.op.masked
            and state.steps[dim] == span.size
            and state.memories.multiples.divides(span.size, state.tiles[dim].origin)
        )

    def _sum_in_parts(self, axes: Sequence[Axis], outer: Spans, start: Op) -> Op:
        """A long float sum is a sum of shorter ones, or small terms would vanish beside the total."""
        plan, op = self.state.plan, self.op
        capacities = [plan.capacity(x.dim, self.state.steps) or plan.shapes.largest(x.dim) for x in axes]
        iterations = [max(capacity / axis.size, 1) for capacity, axis in zip(capacities, axes)]
        longest = self.longest_chain()
        is_empty = 0 in (axis.end for axis in axes)
        if is_reproducible(op) and len(axes) == 1 and not is_empty:
            return self._sum_in_fixed_parts(axes[0], capacities[0], outer, start)
        if is_empty or not is_too_long(math.prod(iterations), longest):
            return sweep(self.builder, axes, outer, [start], self._step)[0]
        first, inner = axes[0], axes[1:]
        per_part = max(int(longest // math.prod(iterations[1:])), 1)
        length = first.size * per_part
        is_compensated = is_too_long(iterations[0] / per_part, LONGEST_SUM_CHAIN)

        def added(carried: Sequence[Op], term: Op) -> Sequence[Op]:
            if is_compensated:
                return add_compensated(self.builder, carried[0], carried[1], term)
            return [self._combined(*carried, term)]

        def part(begin: Int, carried: Sequence[Op]) -> Sequence[Op]:
            axis = first._replace(begin=begin, end=least(begin + length, first.end))
            return added(carried, *sweep(self.builder, [axis, *inner], outer, [self.neutral], self._step))

        def row(spans: Spans, carried: Sequence[Op]) -> Sequence[Op]:
            return added(carried, self._sum_in_parts(inner, spans, self.neutral))

        carried = [start, self.neutral] if is_compensated else [start]
        if per_part > 1:
            return counted_loop(self.builder, 0, first.end, length, carried, part)[0]
        return sweep(self.builder, [first], outer, carried, row)[0]

    def _sum_in_fixed_parts(self, axis: Axis, capacity: int, outer: Spans, start: Op) -> Op:
        """Parts are added plainly, and groups of them with compensation. No register tile changes either."""
        builder, part = self.builder, max(LONGEST_PRODUCT_CHAIN // axis.size, 1) * axis.size
        group = part * LONGEST_SUM_CHAIN

        def add_part(begin: Int, carried: Sequence[Op]) -> Sequence[Op]:
            stretch = axis._replace(begin=begin, end=least(begin + part, axis.end))
            return [self._combined(*carried, *sweep(builder, [stretch], outer, [self.neutral], self._step))]

        def add_group(begin: Int, carried: Sequence[Op]) -> Sequence[Op]:
            end = least(begin + group, axis.end)
            (total,) = counted_loop(builder, begin, end, part, [self.neutral], add_part)
            return add_compensated(builder, carried[0], carried[1], total)

        if capacity <= part:
            return sweep(builder, [axis], outer, [start], self._step)[0]
        if capacity <= group:
            return counted_loop(builder, 0, axis.end, part, [start], add_part)[0]
        return counted_loop(builder, 0, axis.end, group, [start, self.neutral], add_group)[0]

    def _combined(self, total: Op, *more: Op) -> Op:
        return self.builder.add(Elementwise(total.type, (total, *more), self.function))

    def _spread(self, x: Op) -> Op:
        return self.builder.add(Broadcast(self.accumulator, (x,)))
