"""Turns a division by a scalar or a broadcast value into a multiplication, where the user allows it."""

from __future__ import annotations

from ..ir.core import Op, Program
from ..ir.rewrite import Rewriter
from ..ops.elementwise import Broadcast, Elementwise, elementwise


def multiply_by_reciprocals(program: Program) -> Program:
    return _Reciprocals(program).run()


class _Reciprocals(Rewriter):
    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if isinstance(op, Elementwise) and op.function == "div":
            dividend, divisor = operands
            divisor = divisor.operands[0] if isinstance(divisor, Broadcast) else divisor
            if len(divisor.dims) < len(dividend.dims):
                reciprocal = self.builder.add(elementwise("reciprocal", divisor))
                product = self.builder.add(elementwise("mul", dividend, reciprocal))
                return self.builder.add(Broadcast(op.type, (product,)))
        return super().rewrite(op, operands)
