"""Lets a GPU's product add to its accumulator in place."""

from __future__ import annotations

import math
from functools import partial

from ....analysis.patterns import match_pattern
from ....ir.core import Op, Program
from ....ops.mma import Mma, is_reproducible
from ....ops.summation import LONGEST_PRODUCT_CHAIN
from ....passes.base import PlannedPass
from ....passes.canonicalize import remove_dead_code
from ..schedule.plan import GpuPlan


def accumulate_in_place(program: Program, plan: GpuPlan) -> Program:
    return remove_dead_code(_Accumulate(program, plan).run())


class _Accumulate(PlannedPass[GpuPlan]):
    """`acc + mma(a, b)` becomes `mma(a, b, acc)`, which halves the registers that the result takes."""

    def rewrite(self, op: Op) -> Op:
        if found := match_pattern(op, ("add", Op, partial(self._can_take_accumulator, op))):
            total, product = found
            return self.add(self.new[product].replace(type=op.type, accumulator=self.new[total]))
        return self.copy(op)

    def _can_take_accumulator(self, addition: Op, product: Op) -> bool:
        return (
            isinstance(product, Mma)
            and product.accumulator is None
            and self.uses[product] == 1
            and set(product.dims) == set(addition.dims)
            and self.sites[product].parents == self.sites[addition].parents
            and self.plan.is_resident(product)
            and not (self._is_long_chain(product) or is_reproducible(product))
        )

    def _is_long_chain(self, product: Mma) -> bool:
        """Added one by one, that many terms would lose digits. A matrix instruction adds many at a time."""
        terms = math.prod(map(self.plan.shapes.largest, product.contracted))
        is_scalar_float = product.dtype.is_floating_point and not self.plan.matrix_use(product)
        return is_scalar_float and terms > LONGEST_PRODUCT_CHAIN
