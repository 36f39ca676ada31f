"""Finds each `exp(x - peak)` whose peak is a maximum that takes in `x`, as in a softmax.

Its argument is never positive, so a CPU can leave out the steps that only large results need.
"""

from __future__ import annotations

from ..ir.core import Op, Program
from ..ir.rewrite import Rewriter
from ..ops.elementwise import is_call, unbroadcast
from ..ops.reduce import Reduce


def mark_nonpositive_exponents(program: Program) -> Program:
    return _Mark(program).run()


class _Mark(Rewriter):
    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if is_call(op, "exp") and is_call(op.operands[0], "sub") and _is_at_most(*op.operands[0].operands):
            op = op.replace(function="exp_of_nonpositive")
        return super().rewrite(op, operands)


def _is_at_most(x: Op, peak: Op) -> bool:
    """It may not hold outside a loop's bounds, but what is there is padding."""
    peak = unbroadcast(peak)
    candidates = peak.operands if is_call(peak, "maximum") else [peak]
    return any(isinstance(op, Reduce) and op.function == "maximum" and x in op.operands for op in candidates)
