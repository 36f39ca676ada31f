"""Turns a division by a scalar or a broadcast value into a multiplication, where the user allows it."""

from __future__ import annotations

from ..ir.core import Op, Program
from ..ops.elementwise import Broadcast, is_call, unbroadcast
from .base import Pass


def multiply_by_reciprocals(program: Program) -> Program:
    return _Reciprocals(program).run()


class _Reciprocals(Pass):
    def rewrite(self, op: Op) -> Op:
        if is_call(op, "div"):
            dividend, divisor = self.on_new_operands(op).operands
            divisor = unbroadcast(divisor)
            if len(divisor.dims) < len(dividend.dims):
                product = self.apply("mul", dividend, self.apply("reciprocal", divisor))
                return self.add(Broadcast(op.type, (product,)))
        return self.copy(op)
