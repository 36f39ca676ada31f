"""Lowers bounds, and peels each long innermost loop that has bounds or a ragged end."""

from __future__ import annotations

from ....analysis.patterns import match_pattern
from ....ir.core import Op, Program
from ....ops.elementwise import unbroadcast
from ....ops.loop import Reduction
from ....ops.mma import Mma
from ....passes.bounds import Bounds
from ....passes.peeling import PeelBounds
from ..schedule.plan import GpuPlan

_WORTH_PEELING = 2  # steps: a shorter loop would be mostly edges


def lower_and_peel_bounds(program: Program, plan: GpuPlan) -> Program:
    return _Peel(program, plan).run()


class _Peel(PeelBounds[GpuPlan]):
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

    def gains_from_peeling(self, loop: Reduction) -> bool:
        shapes, dim, step = self.plan.shapes, loop.body.dim or "", loop.step or 1
        if step == 1 and not loop.bound_dims:
            return False
        is_whole = loop.covers_dim and dim not in shapes.dynamic and shapes.sizes[dim] % step == 0
        return not is_whole and shapes.sizes[dim] > _WORTH_PEELING * step
