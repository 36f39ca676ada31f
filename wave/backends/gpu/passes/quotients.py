"""Divides a product's sums by a row's divisor with multiply-adds, as attention does by its weights' total.

A GPU's `/` branches for each element, which takes as long as several tiles of keys. Here only the divisor's
reciprocal is taken so. One correction by the remainder then rounds correctly, unless that remainder
underflows, or the quotient or the reciprocal is subnormal. It is then within an ulp.
"""

from __future__ import annotations

from ....ir.core import Op, Program
from ....ops.elementwise import broadcast, is_call, unbroadcast
from ....passes.base import Pass
from .exponents import from_narrow_products

_TINY, _LIFT = 2.0**-64, 2.0**64  # the reciprocal of a subnormal divisor would overflow


def divide_by_rows(program: Program) -> Program:
    return _Divide(program).run()


class _Divide(Pass):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.sums = from_narrow_products(program, through_loops=True)

    def rewrite(self, op: Op) -> Op:
        if is_call(op, "div") and op.operands[0] in self.sums:
            dividend, divisor = map(unbroadcast, self.on_new_operands(op).operands)
            if set(divisor.dims) < set(dividend.dims):
                return self.add(broadcast(self._quotient(dividend, divisor), op.dims))
        return self.copy(op)

    def _quotient(self, dividend: Op, divisor: Op) -> Op:
        apply = self.apply
        zero, one, tiny, lift = (self.constant(x, divisor.dtype) for x in (0, 1, _TINY, _LIFT))
        scale = apply("where", apply("lt", apply("abs", divisor), tiny), lift, one)
        # With a positive divisor, the correction keeps the sign of a zero.
        scale = apply("where", apply("lt", divisor, zero), apply("neg", scale), scale)
        dividend, divisor = apply("mul", dividend, scale), apply("mul", divisor, scale)
        inverse = apply("reciprocal", divisor)
        rough = apply("mul", dividend, inverse)
        excess = apply("fma", rough, divisor, apply("neg", dividend))
        exact = apply("fma", apply("neg", excess), inverse, rough)
        # An infinity or a division by zero leaves no remainder, and needs no correction.
        return apply("where", apply("ne", exact, exact), rough, exact)
