"""Lets a maximum pass over NaN where no output could tell, as in a softmax.

On most AMD chips and on Turing, a maximum that keeps NaN takes three instructions or more, and
one that does not takes one at most. Suppose that a row holds a NaN. The two kinds then differ in that row,
but if everything written from it is NaN with either, as a sum over the same row makes it, they agree.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import Enum, auto

from ....analysis.patterns import match_pattern
from ....ir.core import Block, Op, Program, RegionOp
from ....ops.elementwise import Bitcast, Broadcast, Cast, Elementwise, is_call, uniform_value
from ....ops.loop import GetResult, Reduction
from ....ops.reduce import Contraction, Reduce, combining_function
from ....passes.base import Pass

_KEEP_NAN = (
    "add", "sub", "mul", "fma", "div", "neg", "abs", "reciprocal", "maximum", "minimum", "exp", "exp2", "log",
    "native_exp2",
)  # fmt: skip


class _Row(Enum):
    """What is known of a value in a row that has a NaN, under the two kinds of maximum.

    An op that keeps NaN gets the last of its operands' states, in this order.
    """

    SAME = auto()
    DIFFERENT = auto()
    NAN_SOMEWHERE = auto()
    """Both are NaN where the maximum's operand is. Elsewhere they may differ."""
    NAN = auto()

    def join(self, other: _Row) -> _Row:
        return self if self is other else _Row.SAME if {self, other} == _AGREEING else _Row.DIFFERENT


_AGREEING = {_Row.SAME, _Row.NAN}


def pass_over_absorbed_nans(program: Program) -> Program:
    loops = [op for op in program.body.ops if isinstance(op, Reduction)]
    blocks = (program.body, *(loop.body for loop in loops))
    reductions = (op for block in blocks for op in block.ops if isinstance(op, Reduce))
    maxima = (op for op in reductions if op.function == "maximum" and op.dtype.is_floating_point)
    dropping: set[Op] = {op for op in maxima if _Proof(op).holds(program)}
    return _DropNans(
        program, dropping | {op for loop in loops for op in _running_maxima(loop, dropping)}
    ).run()


def _running_maxima(loop: Reduction, dropping: set[Op]) -> Iterator[Op]:
    """Each `maximum(iter_arg, m)` that may pass over NaN too: `m` does, and the init is no NaN."""

    def is_positive(factor: Op) -> bool:
        return 0 < (uniform_value(factor) or 0) < math.inf

    for init, iter_arg, new in zip(loop.init_args, loop.iter_args, loop.body.yields):
        start, terms = (
            uniform_value(init),
            (dropping.__contains__, ("mul", dropping.__contains__, is_positive)),
        )
        is_number = start is not None and not math.isnan(start)
        if is_number and any(match_pattern(new, ("maximum", iter_arg, term)) for term in terms):
            yield new


def _adds(op: Op) -> bool:
    return isinstance(op, Contraction) and combining_function(op) == "add"


class _DropNans(Pass):
    def __init__(self, program: Program, maxima: set[Op]) -> None:
        super().__init__(program)
        self.maxima = maxima

    def rewrite(self, op: Op) -> Op:
        return self.copy(op, function="fmax") if op in self.maxima else self.copy(op)


class _Proof:
    """Follows a row with a NaN in it from one maximum to the outputs, to see whether any could differ."""

    def __init__(self, maximum: Reduce) -> None:
        self.maximum = maximum
        self.rows: dict[Op, _Row] = {}
        self.results: dict[Op, list[_Row]] = {}
        self.may_differ = False

    def holds(self, program: Program) -> bool:
        self._visit(program.body, has_nan=self.maximum in program.body.ops)
        return not self.may_differ

    def _visit(self, block: Block, has_nan: bool) -> None:
        for op in block.ops:
            if isinstance(op, RegionOp):
                self.may_differ |= not _AGREEING.issuperset(map(self._row, op.controls))
                self._visit_region(op, [*map(self._row, op.init_args)])
            elif isinstance(op, GetResult):
                self.rows[op] = self.results[op.source][op.res_idx]
            else:
                self.rows[op] = self._follow(op, [*map(self._row, op.operands)])
            if has_nan and op is self.maximum.source:
                self.rows[op] = _Row.NAN_SOMEWHERE

    def _visit_region(self, loop: RegionOp, carried: list[_Row]) -> None:
        def iteration(carried: list[_Row], has_nan: bool) -> list[_Row]:
            self.rows.update(zip(loop.iter_args, carried))
            self._visit(loop.body, has_nan)
            return [self._row(value) for value in loop.body.yields]

        if self.maximum in loop.body.ops:
            carried = iteration(carried, has_nan=True)  # the first that meets one
        while (joined := [old.join(new) for old, new in zip(carried, iteration(carried, False))]) != carried:
            carried = joined
        self.results[loop] = carried

    def _follow(self, op: Op, rows: list[_Row]) -> _Row:
        if op is self.maximum:
            return _Row.DIFFERENT
        is_pointwise = isinstance(op, Cast | Broadcast) or is_call(op, *_KEEP_NAN)
        if is_pointwise and op.dtype.is_floating_point:
            return max(rows, key=lambda row: row.value)
        stays_in_row = isinstance(op, Contraction) and set(op.contracted).isdisjoint(self.maximum.dims)
        sums_row = isinstance(op, Contraction) and op.contracted == self.maximum.contracted
        if sums_row and _Row.NAN_SOMEWHERE in rows and stays_in_row and _adds(op):
            return _Row.NAN
        if _AGREEING.issuperset(rows):
            return _Row.SAME
        # An effect shows the difference, and anything else might carry it to another row.
        self.may_differ |= not (stays_in_row or isinstance(op, Elementwise | Cast | Bitcast))
        return _Row.DIFFERENT

    def _row(self, value: Op) -> _Row:
        return self.rows.get(value, _Row.SAME)
