"""Lowers bounds, and peels the loops whose masks cost more than another copy of the body takes to compile.

Causal attention gains up to 4%: its scores are masked for their maximum, and again for their sum. A mask at
the operand of a product alone, as in attention's backward, costs less than 1%.
"""

from __future__ import annotations

from ....ir.core import Program
from ....ops.loop import Reduction
from ....ops.reduce import Reduce
from ....passes.peeling import PeelBounds
from ..schedule.plan import CpuPlan

_WORTH_PEELING = 4  # steps: in a shorter loop, about half of the tiles keep their masks


def lower_and_peel_bounds(program: Program, plan: CpuPlan) -> Program:
    return _Peel(program, plan).run()


class _Peel(PeelBounds[CpuPlan]):
    def gains_from_peeling(self, loop: Reduction) -> bool:
        dim, step, extents = loop.body.dim or "", loop.step or 1, self.plan.extents({})
        return (
            any(extents[row] != 1 for row in loop.bound_dims)
            and any(isinstance(op, Reduce) and dim in op.contracted for op in loop.body.ops)
            and self.plan.shapes.sizes[dim] > _WORTH_PEELING * step > _WORTH_PEELING
        )
