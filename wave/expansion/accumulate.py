"""Lets a GPU's product add to its accumulator in place."""

from __future__ import annotations

import math

from ..ir.core import Op, Program
from ..ops.elementwise import is_call
from ..ops.mma import Mma, is_reproducible
from ..schedule.gpu.plan import GpuPlan
from ..transforms.base import PlannedPass
from ..transforms.summation import LONGEST_PRODUCT_CHAIN


def accumulate_in_place(program: Program, plan: GpuPlan) -> Program:
    return _Accumulate(program, plan).run()


class _Accumulate(PlannedPass[GpuPlan]):
    """`acc + mma(a, b)` becomes `mma(a, b, acc)`, which halves the registers that the result takes."""

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if is_call(op, "add"):
            product = op.operands[1]
            if (
                isinstance(product, Mma)
                and len(product.operands) == 2
                and self.uses[product] == 1
                and set(product.dims) == set(op.dims)
                and self.sites[product].loops == self.sites[op].loops
                and self.plan.is_resident(product)
                and not (self._is_long_chain(product) or is_reproducible(product))
            ):
                acc, new = operands
                return self.builder.add(new.replace(type=op.type, operands=(*new.operands, acc)))
        return super().rewrite(op, operands)

    def _is_long_chain(self, product: Mma) -> bool:
        """Added one by one, that many terms would lose digits. A matrix instruction adds many at a time."""
        terms = math.prod(map(self.plan.shapes.largest, product.contracted))
        is_scalar_float = product.dtype.is_floating_point and not self.plan.matrix_use(product)
        return is_scalar_float and terms > LONGEST_PRODUCT_CHAIN
