"""Lowers bounds, and peels the loops whose masks cost more than another copy of the body takes to compile.

Causal attention gains up to 4%: its scores are masked for their maximum, and again for their sum. A mask at
the operand of a product alone, as in attention's backward, costs less than 1%.
"""

from __future__ import annotations

from ....ir.core import Op, Program, RegionOp
from ....ops.loop import Reduction, add_results
from ....ops.reduce import Reduce
from ....passes.bounds import Bounds
from ....passes.peeling import PeelBounds
from ..schedule.plan import CpuPlan
from ..schedule.register_tiles import SHORT_SEGMENT

_WORTH_PEELING = 4  # steps: in a shorter loop, about half of the tiles keep their masks


def lower_and_peel_bounds(program: Program, plan: CpuPlan) -> Program:
    return _Peel(program, plan).run()


class _Peel(PeelBounds[CpuPlan]):
    def loops_between(self, bounds: Bounds, first: Op, last: Op) -> Op:
        """A short segment bypasses the loops that keep a long one accurate. They cost more than its rows."""
        loop, plan = bounds.loop, self.plan
        is_segment = not (bounds.rows_differ or set(plan.segmented).isdisjoint(loop.bound_dims))
        is_plain = not (
            loop.reverse or loop.early_exit or any(isinstance(x, RegionOp) for x in loop.body.ops)
        )
        if not (is_segment and is_plain and bounds.dim in plan.loosely_stepped):
            return super().loops_between(bounds, first, last)
        is_short = self.apply("le", self.apply("sub", last, first), self.constant(SHORT_SEGMENT))
        zero = self.constant(0)
        stop, rest = self.apply("where", is_short, last, zero), self.apply("where", is_short, zero, last)
        short = self.loop_between(bounds, first, stop, False, step=SHORT_SEGMENT, is_one_tile=True)
        return self.loop_between(bounds, first, rest, False, init_args=add_results(self.builder, short))

    def gains_from_peeling(self, loop: Reduction) -> bool:
        dim, step, extents = loop.body.dim or "", loop.step or 1, self.plan.extents({})
        return (
            any(extents[row] != 1 for row in loop.bound_dims)
            and any(isinstance(op, Reduce) and dim in op.contracted for op in loop.body.ops)
            and self.plan.shapes.sizes[dim] > _WORTH_PEELING * step > _WORTH_PEELING
        )
