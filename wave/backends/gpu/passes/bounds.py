"""Lowers bounds, and peels each long innermost loop that has bounds or a ragged end."""

from __future__ import annotations

import math

from ....analysis.patterns import match_pattern
from ....ir.core import Op, Program
from ....ir.layout import Dim
from ....ops.elementwise import unbroadcast
from ....ops.leaves import Constant, Index, constant_value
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

    def loops_between(self, bounds: Bounds, first: Op, last: Op) -> Op:
        """A diagonal through the tiles' corners cuts none short. Rounding changes nothing, but says so."""
        loop, shapes, step = bounds.loop, self.plan.shapes, bounds.loop.step or 1
        if (diagonal := self._diagonal(loop.start, loop.stop)) is not None:
            rows, shift = diagonal
            first = self.rounded_down(first, math.gcd(step, self.plan.waves[rows], shift))
        if bounds.dim not in shapes.dynamic:
            whole = math.gcd(step, shapes.sizes[bounds.dim])
            if loop.stops_with_dim and loop.start.dims:
                last = self.rounded_down(last, whole)
            elif (diagonal := self._diagonal(loop.stop, loop.start)) and diagonal[0] not in shapes.dynamic:
                rows, shift = diagonal
                last = self.rounded_down(
                    last, math.gcd(whole, self.plan.waves[rows], shapes.sizes[rows], shift - 1)
                )
        return super().loops_between(bounds, first, last)

    def _diagonal(self, bound: Op, other: Op) -> tuple[Dim, int] | None:
        """`rows` and `shift`, if the bound is `index(rows) + shift` and all rows share the other."""
        found = match_pattern(bound, ("add", Index, Constant))
        position, shift = (found[0], int(constant_value(found[1]) or 0)) if found else (bound, 0)
        is_simple = isinstance(position, Index) and not other.dims and abs(shift) < 1 << 31
        return (position.dims[0], shift) if is_simple and position.dims[0] in self.plan.waves else None

    def gains_from_peeling(self, loop: Reduction) -> bool:
        shapes, dim, step = self.plan.shapes, loop.body.dim or "", loop.step or 1
        if step == 1 and not loop.bound_dims:
            return False
        is_whole = loop.covers_dim and dim not in shapes.dynamic and shapes.sizes[dim] % step == 0
        return not is_whole and shapes.sizes[dim] > _WORTH_PEELING * step
