"""Finds each `exp(x - peak)` whose peak is a maximum that takes in `x`, as in a softmax.

Its argument is never positive, so a CPU can leave out the steps that only large results need.
"""

from __future__ import annotations

from ....analysis.patterns import match_pattern
from ....ir.core import Op, Program
from ....ops.elementwise import unbroadcast
from ....ops.reduce import Reduce
from ....passes.base import Pass


def mark_nonpositive_exponents(program: Program) -> Program:
    return _Mark(program).run()


class _Mark(Pass):
    def rewrite(self, op: Op) -> Op:
        if (found := match_pattern(op, ("exp", ("sub", Op, Op)))) and _is_at_most(*found):
            return self.copy(op, function="exp_of_nonpositive")
        return self.copy(op)


def _is_at_most(x: Op, peak: Op) -> bool:
    """Whether `peak` takes in a maximum of `x`. What lies outside a loop's bounds is only padding."""

    def is_maximum_of_x(op: Op) -> bool:
        return isinstance(op, Reduce) and op.function == "maximum" and op.source is x

    return is_maximum_of_x(peak := unbroadcast(peak)) or bool(
        match_pattern(peak, ("maximum", is_maximum_of_x, Op))
    )
