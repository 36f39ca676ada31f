"""Turns per-row loop bounds into one range for the wave's tile, and masks.

In causal attention, row M of a tile stops at key M + 1. The loop goes as far as the last row does, and
the keys past each row's own stop are replaced by the identity of the reduction that takes them.

Afterwards a loop's start and stop are scalars within its dimension. Its tiles are cut to that
range, so bounds that do not differ among a wave's rows need no mask at all. Likewise, a `While` asks
whether any of the wave's rows is unfinished.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ..ir.core import Op, Program, union, without
from ..ir.dtypes import Number, i32
from ..ir.layout import Dim
from ..ops.elementwise import Cast, broadcast, cast
from ..ops.leaves import constant_value, index, size
from ..ops.loop import Reduction, While
from ..ops.memory import Write
from ..ops.mma import Mma
from ..ops.reduce import Contraction, combining_function, identity, reduce
from .base import AnyPlan, PlannedPass


class Bounds(NamedTuple):
    """Each row's range in a loop. A row with an empty one has start = size and stop = 0."""

    loop: Reduction
    dim: Dim
    start: Op
    stop: Op
    starts_at_zero: bool
    rows_differ: bool
    row_is_live: Op | None = None
    """Whether the row has a position in the current tile; None where no mask is needed."""


class LowerBounds(PlannedPass[AnyPlan]):
    def __init__(self, program: Program, plan: AnyPlan) -> None:
        super().__init__(program, plan)
        self.open: list[Bounds] = []

    def rewrite(self, op: Op) -> Op:
        if isinstance(op, Reduction) and not op.covers_dim:
            return self.bounded_loop(op)
        if isinstance(op, Contraction):
            return self._contraction(op)
        if isinstance(op, While) and op.unfinished.dims:
            rows = self.add(cast(self.new[op.unfinished], i32))
            some = self.add(reduce("maximum", rows, rows.dims))
            return self.copy(op, unfinished=self.apply("lt", self.constant(0, i32), some))
        if isinstance(op, Write):
            return self.copy(op, mask=self._write_mask(op))
        return self.copy(op)

    def bounded_loop(self, loop: Reduction) -> Op:
        dim, new = loop.body.dim or "", self.on_new_operands(loop)
        zero, whole = self.constant(0), self.add(size(dim))
        self.constant(loop.step or 1)
        start, stop = (self.apply("minimum", self.apply("maximum", x, zero), whole) for x in new.controls)
        some = self.apply("lt", start, stop)
        start, stop = self.apply("where", some, start, whole), self.apply("where", some, stop, zero)
        start, stop = (zero, whole) if loop.covers_dim else (start, stop)
        rows_differ = any(self.plan.extents({})[row] != 1 for row in loop.bound_dims)
        bounds = Bounds(loop, dim, start, stop, constant_value(new.start) == 0, rows_differ)
        if any(self.plan.shapes.largest(row) == 0 for row in loop.bound_dims):
            # The widest bounds of no rows would be the extremes of their dtype, far outside the dimension.
            return self.loop_between(bounds, zero, zero, rows_differ)
        first, last = self.widest(start, stop, ())
        return self.loops_between(bounds, zero if bounds.starts_at_zero else first, last)

    def loops_between(self, bounds: Bounds, first: Op, last: Op) -> Op:
        """Covers the range, and gives the last loop. A back end may use several."""
        return self.loop_between(bounds, first, last, bounds.rows_differ)

    def loop_between(self, bounds: Bounds, first: Op, last: Op, masks: bool, **changes: Any) -> Op:
        body = partial(self._body, bounds, masks)
        return self.copy_region(bounds.loop, body, start=first, stop=last, **changes)

    def unless_dead(self, bounds: Bounds, live: Op, new: Op, old: Op) -> Op:
        """An iter_arg's next value. A row with no position in this tile keeps the old one."""
        return self.apply("where", live, new, old)

    def widest(self, start: Op, stop: Op, kept: Sequence[Dim]) -> tuple[Op, Op]:
        """The bounds that cover every row along the dimensions that are not kept."""
        dims = without(start.dims, kept)
        if not dims:
            return start, stop
        return self.add(reduce("minimum", start, dims)), self.add(reduce("maximum", stop, dims))

    def _body(self, bounds: Bounds, masks: bool, position: Op, *iter_args: Op) -> list[Op]:
        end = self.apply("add", position, self.constant(bounds.loop.step or 1))
        live = self.apply(
            "lt", self.apply("maximum", bounds.start, position), self.apply("minimum", bounds.stop, end)
        )
        self.open.append(bounds._replace(row_is_live=live if masks else None))
        yields = self.copy_block(bounds.loop.body, position, *iter_args)
        self.open.pop()
        if not masks:
            return yields
        kept = (self.unless_dead(bounds, live, new, old) for new, old in zip(yields, iter_args))
        return [self.add(broadcast(value, old.dims)) for value, old in zip(kept, iter_args)]

    def _contraction(self, op: Contraction) -> Op:
        kept = self._kept_by_factors(op) if isinstance(op, Mma) else [op.space]
        neutral = identity(combining_function(op), op.dtype)
        operands = tuple(self._masked(self.new[x], op, dims, neutral) for x, dims in zip(op.inputs, kept))
        masked = (
            (i, bounds.dim)
            for i, dims in enumerate(kept)
            for bounds in self.open
            if bounds.dim in op.contracted and self._live(bounds, dims)
        )
        return self.copy(op, operands=operands, masked=tuple(masked))

    def _live(self, bounds: Bounds, kept: Sequence[Dim]) -> Op | None:
        start, stop = self.widest(bounds.start, bounds.stop, kept)
        if bounds.row_is_live is None or not start.dims:
            return None
        position = self.add(index(bounds.dim))
        before_stop = self.apply("lt", position, stop)
        if bounds.starts_at_zero:
            return before_stop
        return self.apply("and", self.apply("le", start, position), before_stop)

    def _masked(self, x: Op, op: Contraction, kept: Sequence[Dim], neutral: Number) -> Op:
        if isinstance(x, Cast) and neutral == 0:
            # Masked before it is rounded, it may be the very value that a sum takes too.
            return self.add(cast(self._masked(x.source, op, kept, neutral), x.dtype))
        for bounds in self.open:
            if bounds.dim in x.dims and set(op.contracted) & {bounds.dim, *bounds.start.dims}:
                live = self._live(bounds, kept)
                if live is not None:
                    x = self.apply("where", live, x, self.constant(neutral, x.dtype))
        return x

    def _kept_by_factors(self, op: Mma) -> list[tuple[Dim, ...]]:
        """One operand takes every row's bounds; the other is masked as far as its dimensions allow."""
        a, b = op.a, op.b
        rows = union(*(bounds.start.dims for bounds in self.open if bounds.dim in op.contracted))
        a_has_more = len(without(rows, a.dims)) <= len(without(rows, b.dims))
        return [op.space, b.dims] if a_has_more else [a.dims, op.space]

    def _write_mask(self, op: Write) -> Op:
        mask, space = self.new[op.mask], union(op.space, *(bounds.start.dims for bounds in self.open))
        for bounds in self.open:
            live = self._live(bounds, space) if bounds.dim in space else bounds.row_is_live
            mask = mask if live is None else self.apply("and", mask, live)
        # Each row writes for itself, so the mask must name the rows even where it is all true.
        return self.add(broadcast(mask, union(mask.dims, without(space, op.space))))
