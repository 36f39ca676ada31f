"""Lowers bounds as every target does, and also peels each innermost loop.

The tiles that are whole for every row get a loop of their own, with no masks, between one for the tiles
before them and one for those after. In causal attention only the tiles on the diagonal keep their masks.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....analysis.multiples import Multiples
from ....analysis.patterns import match_pattern
from ....ir.core import Op, Program, RegionOp
from ....ops.elementwise import unbroadcast
from ....ops.loop import Reduction, add_results
from ....ops.mma import Mma
from ....passes.bounds import Bounds, LowerBounds
from ..schedule.plan import GpuPlan

_WORTH_PEELING = 2  # steps: a shorter loop would be mostly edges


def lower_and_peel_bounds(program: Program, plan: GpuPlan) -> Program:
    return _Peel(program, plan).run()


class _Peel(LowerBounds[GpuPlan]):
    def rewrite(self, op: Op) -> Op:
        return self.bounded_loop(op) if isinstance(op, Reduction) and self._peels(op) else super().rewrite(op)

    def loops_between(self, bounds: Bounds, first: Op, last: Op) -> Op:
        if not self._peels(bounds.loop):
            return super().loops_between(bounds, first, last)
        step, inits = bounds.loop.step or 1, [self.new[x] for x in bounds.loop.init_args]

        def rounded_down(position: Op) -> Op:
            return self.apply(
                "mul", self.apply("quotient", position, self.constant(step)), self.constant(step)
            )

        def edge(start: Op, stop: Op, inits: Sequence[Op]) -> Op:
            masks = bounds.rows_differ
            return self.loop_between(bounds, start, stop, masks, init_args=inits, is_edge=not masks)

        earliest_stop, latest_start = self.widest(bounds.stop, bounds.start, ())
        begin = self.apply("add", latest_start, self.constant(step - 1))
        begin = self.constant(0) if bounds.starts_at_zero else rounded_down(begin)
        end = self.apply("maximum", begin, rounded_down(earliest_stop))
        starts_whole = not bounds.rows_differ and Multiples().divides(step, self.new[bounds.loop.start])
        if not (bounds.starts_at_zero or starts_whole):
            inits = add_results(self.builder, edge(first, self.apply("minimum", begin, last), inits))
        interior = self.loop_between(bounds, begin, end, masks=False, init_args=inits)
        return edge(end, last, add_results(self.builder, interior))

    def unless_dead(self, bounds: Bounds, live: Op, new: Op, old: Op) -> Op:
        """A product adds nothing to a row with no live position, so it can go on accumulating in place."""

        def is_masked_product(op: Op) -> bool:
            """A product from outside the loop may contract the same dimension, but has no mask."""
            is_masked = isinstance(op, Mma) and any(dim == bounds.dim for _, dim in op.masked)
            return is_masked and {*live.dims} <= {*op.dims}

        if found := match_pattern(unbroadcast(new), ("add", Op, is_masked_product)):
            rest, product = found
            return self.apply("add", self.unless_dead(bounds, live, rest, old), product)
        if found := match_pattern(new, ("mul", old, Op)):
            _, factor = found
            return self.apply("mul", old, self.apply("where", live, factor, self.constant(1, new.dtype)))
        return super().unless_dead(bounds, live, new, old)

    def _peels(self, loop: Reduction) -> bool:
        shapes, dim, step = self.plan.shapes, loop.body.dim or "", loop.step or 1
        if loop.reverse or loop.early_exit or (step == 1 and not loop.bound_dims):
            return False
        is_whole = loop.covers_dim and dim not in shapes.dynamic and shapes.sizes[dim] % step == 0
        is_innermost = not any(isinstance(op, RegionOp) for op in loop.body.ops)
        return is_innermost and not is_whole and shapes.sizes[dim] > _WORTH_PEELING * step
