"""Computes positions in 32 bits where their range allows: twice the elements fit in a vector."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from ..ir.core import Op, Program
from ..ir.dtypes import i32, i64, limits
from ..ir.rewrite import Rewriter
from ..ir.shapes import Shapes
from ..ops.elementwise import FUNCTIONS, Cast, Elementwise, cast, elementwise
from ..ops.leaves import Constant, Index, Parameter, index

Range = tuple[int, int]

# Each takes its extremes at the corners of its operands' ranges.
_MONOTONIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "maximum": max, "minimum": min,
}  # fmt: skip

_ANY: Range = (-(2**63), 2**63 - 1)


def narrow_positions(program: Program, shapes: Shapes) -> Program:
    return _Narrow(program, shapes).run()


class _Narrow(Rewriter):
    """Gives each i64 value that fits an i32 twin. Comparisons and casts use it; the rest is dead."""

    def __init__(self, program: Program, shapes: Shapes) -> None:
        super().__init__(program)
        self.shapes = shapes
        self.ranges: dict[Op, Range] = {}
        self.twins: dict[Op, Op] = {}

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        compares = isinstance(op, Elementwise) and FUNCTIONS[op.function].domain == "compare"
        if (compares or isinstance(op, Cast)) and op.dims and all(x in self.twins for x in operands):
            operands = tuple(self.twins[x] for x in operands)
        new = super().rewrite(op, operands)
        if new.dtype == i64 and new not in self.ranges:
            low, high = self.ranges[new] = self._range(new)
            least, greatest = limits(i32)
            if least <= low and high <= greatest:
                self.twins[new] = self.builder.add(self._twin(new))
        return new

    def _range(self, op: Op) -> Range:
        match op:
            case Constant(value=value):
                return int(value), int(value)
            case Index():
                return 0, self.shapes.largest(*op.dims)
            case Parameter(source=source) if source.kind == "size":
                return 0, self.shapes.largest(source.name)
            case Cast(operands=(source,)) if not source.dtype.is_floating_point:
                low, high = limits(source.dtype)
                return int(low), int(high)
            case Elementwise(function="where"):
                ends = [end for x in op.operands[1:] for end in self.ranges.get(x, _ANY)]
            case Elementwise(function=function) if function in _MONOTONIC:
                left, right = (self.ranges.get(x, _ANY) for x in op.operands)
                ends = [_MONOTONIC[function](a, b) for a in left for b in right]
            case _:
                return _ANY
        wraps = min(ends) < _ANY[0] or max(ends) > _ANY[1]
        return _ANY if wraps else (min(ends), max(ends))

    def _twin(self, op: Op) -> Op:
        if isinstance(op, Index):
            return index(op.dims[0], i32)
        if isinstance(op, Elementwise) and all(x in self.twins or x.dtype != i64 for x in op.operands):
            return elementwise(op.function, *(self.twins.get(x, x) for x in op.operands))
        return cast(op, i32)
