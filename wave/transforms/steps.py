"""Gives every loop its step, and does away with loops that would run once or never."""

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
        self.inlined: dict[Op, Sequence[Op]] = {}

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if isinstance(op, GetResult) and op.operands[0] in self.inlined:
            return self.inlined[op.operands[0]][op.res_idx]
        if not isinstance(op, Reduction):
            return super().rewrite(op, operands)
        dim, shapes = op.body.dim, self.plan.shapes
        assert dim is not None
        step = op.step or self.plan.steps[dim]
        position = self.constant(0)
        if shapes.largest(dim) == 0:
            # Its body must go: a load hoisted out of it would read a tensor that has no elements.
            self.inlined[op] = operands[2:]
        elif op.covers_dim and shapes.largest(dim) <= step:
            self.inlined[op] = self.copy_block(op.body, position, *operands[2:])
        else:
            return super().rewrite(op.replace(step=step), operands)
        return position
