"""Turns per-row loop bounds into one range for the wave's tile, and masks.

Afterwards a loop's start and stop are scalars within its dimension. Its tiles are cut to that
range, so bounds that do not differ among a wave's rows need no mask at all.

Where the plan asks, a loop is peeled: the tiles that are whole for every row get a loop of their
own, with no masks, between one for the tiles before them and one for those after.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ..ir.core import Op, Program, union, without
from ..ir.dtypes import Number
from ..ir.layout import Dim
from ..ops.elementwise import Cast, broadcast, cast, is_call, unbroadcast
from ..ops.leaves import constant_value, index, size
from ..ops.loop import Reduction, add_loop, add_results
from ..ops.memory import Write
from ..ops.mma import Mma
from ..ops.multiples import Multiples
from ..ops.reduce import Contraction, combining_function, identity, reduce
from ..schedule.plan import Plan
from .base import PlannedPass


def lower_bounds(program: Program, plan: Plan) -> Program:
    return _LowerBounds(program, plan).run()


class _Bounds(NamedTuple):
    """Of an open loop. A row with an empty range has start = size and stop = 0."""

    dim: Dim
    start: Op
    stop: Op
    starts_at_zero: bool
    row_is_live: Op | None
    """Whether the row has a position in the current tile; None if the wave's rows all agree."""


class _LowerBounds(PlannedPass[Plan]):
    def __init__(self, program: Program, plan: Plan) -> None:
        super().__init__(program, plan)
        self.open: list[_Bounds] = []
        self.multiples = Multiples()

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if isinstance(op, Reduction) and (not op.covers_dim or self._is_peeled(op)):
            return self._loop(op, operands)
        if isinstance(op, Contraction):
            kept = self._kept_by_factors(op) if isinstance(op, Mma) else [op.space]
            neutral = identity(combining_function(op), op.dtype)
            operands = tuple(self._masked(x, op, dims, neutral) for x, dims in zip(operands, kept))
            pairs = (
                (i, bounds) for i in range(len(kept)) for bounds in self.open if bounds.dim in op.contracted
            )
            op = op.replace(
                masked=tuple((i, bounds.dim) for i, bounds in pairs if self._live(bounds, kept[i]))
            )
        elif isinstance(op, Write):
            operands = operands[0], self._write_mask(op, operands[1]), *operands[2:]
        return super().rewrite(op, operands)

    def _is_peeled(self, loop: Reduction) -> bool:
        dim, step = loop.body.dim or "", loop.step or 1
        size = self.plan.shapes.static_size(dim)
        is_whole = loop.covers_dim and size is not None and size % step == 0
        return not is_whole and self.plan.peels(dim, step) and not any(op.region for op in loop.body.ops)

    def _loop(self, loop: Reduction, operands: tuple[Op, ...]) -> Op:
        dim, step = loop.body.dim, loop.step
        assert dim is not None and step is not None
        zero, whole, length = self.constant(0), self.builder.add(size(dim)), self.constant(step)
        start, stop = (
            self.apply("minimum", self.apply("maximum", bound, zero), whole) for bound in operands[:2]
        )
        some = self.apply("lt", start, stop)
        start, stop = self.apply("where", some, start, whole), self.apply("where", some, stop, zero)
        start, stop = (zero, whole) if loop.covers_dim else (start, stop)
        rows_differ = any(self.plan.extents({})[row] != 1 for row in loop.bound_dims)
        bounds = _Bounds(dim, start, stop, constant_value(operands[0]) == 0, None)

        def tiles(first: Op, last: Op, inits: Sequence[Op], masks: bool, is_edge: bool = False) -> Op:
            body = partial(self._body, loop, bounds, masks)
            return add_loop(self.builder, (first, last), step, inits, body, dim, is_edge)

        def rounded_down(position: Op) -> Op:
            return self.apply("mul", self.apply("quotient", position, length), length)

        if any(self.plan.shapes.largest(row) == 0 for row in loop.bound_dims):
            # The widest bounds of no rows would be the extremes of their dtype, far outside the dimension.
            return tiles(zero, zero, operands[2:], rows_differ)
        first, last = self._widest(start, stop, ())
        first, inits = zero if bounds.starts_at_zero else first, list(operands[2:])
        if not self._is_peeled(loop):
            return tiles(first, last, inits, rows_differ)
        earliest_stop, latest_start = self._widest(stop, start, ())
        begin = self.apply("add", latest_start, self.constant(step - 1))
        begin = zero if bounds.starts_at_zero else rounded_down(begin)
        end = self.apply("maximum", begin, rounded_down(earliest_stop))
        if not bounds.starts_at_zero and (rows_differ or not self.multiples.divides(step, operands[0])):
            head = tiles(first, self.apply("minimum", begin, last), inits, rows_differ, not rows_differ)
            inits = add_results(self.builder, head)
        inits = add_results(self.builder, tiles(begin, end, inits, masks=False))
        return tiles(end, last, inits, rows_differ, not rows_differ)

    def _body(self, loop: Reduction, bounds: _Bounds, masks: bool, position: Op, *iter_args: Op) -> list[Op]:
        end = self.apply("add", position, self.constant(loop.step or 1))
        live = self.apply(
            "lt", self.apply("maximum", bounds.start, position), self.apply("minimum", bounds.stop, end)
        )
        self.open.append(bounds._replace(row_is_live=live if masks else None))
        yields = self.copy_block(loop.body, position, *iter_args)
        self.open.pop()
        if not masks:
            return yields
        kept = (self._unless_dead(bounds, live, new, old) for new, old in zip(yields, iter_args))
        return [self.builder.add(broadcast(value, old.dims)) for value, old in zip(kept, iter_args)]

    def _unless_dead(self, bounds: _Bounds, live: Op, new: Op, old: Op) -> Op:
        """A product adds nothing to a row with no live position, so it can go on accumulating in place."""
        total = unbroadcast(new)
        if self.plan.threads > 1 and is_call(total, "add"):
            rest, product = total.operands
            is_masked = isinstance(product, Mma) and bounds.dim in product.contracted
            if is_masked and {*live.dims} <= {*product.dims}:
                return self.apply("add", self._unless_dead(bounds, live, rest, old), product)
        if self.plan.threads > 1 and is_call(new, "mul") and old is new.operands[0]:
            one = self.constant(1, new.dtype)
            return self.apply("mul", old, self.apply("where", live, new.operands[1], one))
        return self.apply("where", live, new, old)

    def _widest(self, start: Op, stop: Op, kept: Sequence[Dim]) -> tuple[Op, Op]:
        """The bounds that cover every row along the dimensions that are not kept."""
        dims = without(start.dims, kept)
        if not dims:
            return start, stop
        add = self.builder.add
        return add(reduce("minimum", start, dims)), add(reduce("maximum", stop, dims))

    def _live(self, bounds: _Bounds, kept: Sequence[Dim]) -> Op | None:
        start, stop = self._widest(bounds.start, bounds.stop, kept)
        if bounds.row_is_live is None or not start.dims:
            return None
        position = self.builder.add(index(bounds.dim))
        before_stop = self.apply("lt", position, stop)
        if bounds.starts_at_zero:
            return before_stop
        return self.apply("and", self.apply("le", start, position), before_stop)

    def _masked(self, x: Op, op: Contraction, kept: Sequence[Dim], neutral: Number) -> Op:
        if isinstance(x, Cast) and neutral == 0:
            # Masked before it is rounded, it may be the very value that a sum takes too.
            return self.builder.add(cast(self._masked(x.operands[0], op, kept, neutral), x.dtype))
        for bounds in self.open:
            if bounds.dim in x.dims and set(op.contracted) & {bounds.dim, *bounds.start.dims}:
                live = self._live(bounds, kept)
                if live is not None:
                    x = self.apply("where", live, x, self.constant(neutral, x.dtype))
        return x

    def _kept_by_factors(self, op: Mma) -> list[tuple[Dim, ...]]:
        """One operand takes every row's bounds; the other is masked as far as its dimensions allow."""
        a, b = op.operands
        rows = union(*(bounds.start.dims for bounds in self.open if bounds.dim in op.contracted))
        a_has_more = len(without(rows, a.dims)) <= len(without(rows, b.dims))
        return [op.space, b.dims] if a_has_more else [a.dims, op.space]

    def _write_mask(self, op: Write, mask: Op) -> Op:
        space = union(op.space, *(bounds.start.dims for bounds in self.open))
        for bounds in self.open:
            live = self._live(bounds, space) if bounds.dim in space else bounds.row_is_live
            mask = mask if live is None else self.apply("and", mask, live)
        # Each row writes for itself, so the mask must name the rows even where it is all true.
        return self.builder.add(broadcast(mask, union(mask.dims, without(space, op.space))))
