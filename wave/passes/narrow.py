"""Computes positions in 32 bits where their range allows, and decides the comparisons that ranges settle.

Each i64 value that fits gets an i32 copy, which the costly operations use. Unused copies are dead code.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from ..ir.core import Block, Op, Program
from ..ir.dtypes import i32, i64, limits
from ..ir.layout import Dim
from ..ir.shapes import Shapes
from ..ops.elementwise import (
    FUNCTIONS,
    Broadcast,
    Cast,
    Elementwise,
    cast,
    elementwise,
    is_call,
    uniform_value,
)
from ..ops.leaves import Constant, Index, Parameter, index
from ..ops.memory import Stage
from ..ops.reduce import Contraction, Reduce
from .base import Pass
from .canonicalize import canonicalize

Range = tuple[int, int]

# Each takes its extremes at the corners of its operands' ranges.
_MONOTONIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "maximum": max, "minimum": min,
}  # fmt: skip

_ORDERS = {"lt": operator.lt, "le": operator.le}

_ANY: Range = (-(2**63), 2**63 - 1)


def narrow_positions(program: Program, shapes: Shapes) -> Program:
    return canonicalize(_Narrow(program, shapes).run())


class _Narrow(Pass):
    def __init__(self, program: Program, shapes: Shapes) -> None:
        super().__init__(program)
        self.shapes = shapes
        self.ranges: dict[Op, Range] = {}
        self.in_i32: dict[Op, Op] = {}
        self.decided: set[Dim] = set()
        """Along these a comparison is gone. It held within the dimension, but may have masked padding too."""

    def rewrite(self, op: Op) -> Op:
        operands = tuple(self.new[x] for x in op.operands)
        if isinstance(op, Elementwise) and op.function in _ORDERS and operands[0].dtype == i64:
            outcomes = set(self._at_corners(_ORDERS[op.function], operands))
            if len(outcomes) == 1:
                self.decided.update(op.dims)
                return self.filled(outcomes.pop(), op.type)
        compares = isinstance(op, Elementwise) and FUNCTIONS[op.function].domain == "compare"
        if (compares or isinstance(op, Cast)) and op.dims and all(x in self.in_i32 for x in operands):
            operands = tuple(self.in_i32[x] for x in operands)
        if isinstance(op, Contraction):
            masked = tuple(x for x in op.masked if x[1] not in self.decided)
            new = self.copy(op, operands=operands, masked=masked)
        else:
            new = self.copy(op, operands=operands)
        if new.dtype == i64 and new not in self.ranges:
            low, high = self.ranges[new] = self._range(new)
            least, greatest = limits(i32)
            if least <= low and high <= greatest:
                self.in_i32[new] = self.add(self._as_i32(new))
        if new in self.in_i32 and _is_costly_in_i64(new) and all(x in self.in_i32 for x in new.operands):
            widened = self.add(cast(self.in_i32[new], i64))
            self.ranges[widened], self.in_i32[widened] = self.ranges[new], self.in_i32[new]
            return widened
        return new

    def copy_block(self, block: Block, *arguments: Op) -> list[Op]:
        if block.dim is not None and (largest := self.shapes.largest(block.dim)) <= limits(i32)[1]:
            position = arguments[0]
            self.ranges[position], self.in_i32[position] = (0, largest), self.add(cast(position, i32))
        return super().copy_block(block, *arguments)

    def _at_corners(self, function: Callable[[Any, Any], Any], operands: Sequence[Op]) -> list[Any]:
        left, right = (self.ranges.get(x, _ANY) for x in operands)
        return [function(a, b) for a in left for b in right]

    def _range(self, op: Op) -> Range:
        match op:
            case Constant(value=value):
                return int(value), int(value)
            case Index():
                return 0, max(self.shapes.largest(*op.dims) - 1, 0)
            case Parameter(source=source) if source.kind == "size":
                largest = self.shapes.largest(source.name)
                return 1 if source.name in self.shapes.dynamic else largest, largest
            case Broadcast(source=source) | Stage(source=source):
                return self.ranges.get(source, _ANY)
            case Reduce(function="minimum" | "maximum") if all(map(self.shapes.largest, op.contracted)):
                return self.ranges.get(op.source, _ANY)
            case Cast(source=source) if not source.dtype.is_floating_point:
                return _range_of_narrow(source)
            case Elementwise(function="and") if (most := _greatest_mask(op)) is not None:
                return 0, most
            case Elementwise(function="where", operands=(_, *choices)):
                ends = [end for x in choices for end in self.ranges.get(x, _ANY)]
            case Elementwise(function=function) if function in _MONOTONIC:
                ends = self._at_corners(_MONOTONIC[function], op.operands)
            case Elementwise(function="floordiv", operands=(_, by)) if self.ranges.get(by, _ANY)[0] > 0:
                ends = self._at_corners(operator.floordiv, op.operands)
            case Elementwise(function="mod", operands=(_, by)) if self.ranges.get(by, _ANY)[0] > 0:
                return 0, self.ranges[by][1] - 1
            case _:
                return _ANY
        wraps = min(ends) < _ANY[0] or max(ends) > _ANY[1]
        return _ANY if wraps else (min(ends), max(ends))

    def _as_i32(self, op: Op) -> Op:
        if isinstance(op, Index):
            return index(op.dims[0], i32)
        if isinstance(op, Elementwise) and all(x in self.in_i32 or x.dtype != i64 for x in op.operands):
            return elementwise(op.function, *(self.in_i32.get(x, x) for x in op.operands))
        if isinstance(op, Reduce | Broadcast | Stage) and op.source in self.in_i32:
            return op.replace(type=op.type.as_dtype(i32), operands=(self.in_i32[op.source],))
        return cast(op, i32)


def _range_of_narrow(op: Op) -> Range:
    """Of an integer that is no i64. Some bits of a byte or a word are often a position in a table."""
    low, high = map(int, limits(op.dtype))
    if is_call(op, "and") and (most := _greatest_mask(op)) is not None:
        return 0, most
    if is_call(op, "shr") and (by := uniform_value(op.operands[1])) in range(8 * op.dtype.itemsize):
        return low >> int(by or 0), high >> int(by or 0)
    return low, high


def _greatest_mask(op: Op) -> int | None:
    return min((int(x) for x in map(uniform_value, op.operands) if x is not None and x >= 0), default=None)


def _is_costly_in_i64(op: Op) -> bool:
    return isinstance(op, Reduce) or (is_call(op, "floordiv", "mod") and bool(op.dims))
