"""Gives every loop its step, and replaces a loop that would run exactly once by its body."""

from __future__ import annotations

from ..ir.core import Op, Program
from ..ir.dtypes import i64
from ..ir.rewrite import Rewriter
from ..ops.leaves import constant
from ..ops.loop import GetResult, Reduction
from ..schedule.plan import Plan


def fix_steps(program: Program, plan: Plan) -> Program:
    return _FixSteps(program, plan).run()


class _FixSteps(Rewriter):
    def __init__(self, program: Program, plan: Plan) -> None:
        super().__init__(program)
        self.plan = plan
        self.inlined: dict[Op, list[Op]] = {}

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if isinstance(op, GetResult) and op.operands[0] in self.inlined:
            return self.inlined[op.operands[0]][op.res_idx]
        if not isinstance(op, Reduction):
            return super().rewrite(op, operands)
        dim, shapes = op.body.dim, self.plan.shapes
        assert dim is not None
        step = op.step or self.plan.steps[dim]
        if op.covers_dim and 0 < shapes.largest(dim) <= step:
            position = self.builder.add(constant(0, i64))
            self.inlined[op] = self.copy_block(op.body, position, *operands[2:])
            return position
        return super().rewrite(op.replace(step=step), operands)
