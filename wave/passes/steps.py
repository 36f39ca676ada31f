"""Gives every loop its step, and inlines or removes a loop that would run once or never."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.core import Op, Program
from ..ops.loop import GetResult, Reduction
from ..schedule.plan import Plan
from .base import PlannedPass


def fix_steps(program: Program, plan: Plan) -> Program:
    return _FixSteps(program, plan).run()


class _FixSteps(PlannedPass[Plan]):
    def __init__(self, program: Program, plan: Plan) -> None:
        super().__init__(program, plan)
        self.inlined_results: dict[Op, Sequence[Op]] = {}

    def rewrite(self, op: Op) -> Op:
        if isinstance(op, GetResult) and op.source in self.inlined_results:
            return self.inlined_results[op.source][op.res_idx]
        if not isinstance(op, Reduction):
            return self.copy(op)
        assert op.body.dim is not None
        step, largest = op.step or self.plan.steps[op.body.dim], self.plan.shapes.largest(op.body.dim)
        position, init_args = self.constant(0), self.on_new_operands(op).init_args
        if largest == 0:
            # The body must go: a load hoisted out of it would read a tensor that has no elements.
            self.inlined_results[op] = init_args
        elif op.covers_dim and largest <= step and not op.early_exit:
            self.inlined_results[op] = self.copy_block(op.body, position, *init_args)
        else:
            return self.copy(op, step=step)
        return position
