"""Copies a factor afresh in each trip of a loop, if it is in registers from before the loop.

`ptxas` 12.8 to 13.0 may take such registers for free once `wgmma` has read them, though the next trip needs
them again.
"""

from __future__ import annotations

from .....ir.core import Op, Program
from .....passes.base import Pass
from .ops import Descriptor, Renewed, WarpgroupMultiply


def renew_factors(program: Program) -> Program:
    return _Renew(program).run()


class _Renew(Pass):
    def rewrite(self, op: Op) -> Op:
        if not (isinstance(op, WarpgroupMultiply) and (loops := self.sites[op].loops)):
            return self.copy(op)
        own, position = {*loops[-1].body.walk(), *loops[-1].iter_args}, self.new[loops[-1].position]
        factors = [
            self.new[x]
            if isinstance(x, Descriptor) or x in own
            else self.add(Renewed(x.type, (self.new[x], position)))
            for x in op.factors
        ]
        return self.copy(op, factors=factors)
