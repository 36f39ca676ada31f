"""Solves a condition on positions for the range of one dimension in which it holds.

Along N, `abs(index(M) - index(N)) <= w` holds from `index(M) - w` up to `index(M) + w + 1`.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ...ir.core import Op, postorder
from ...ir.dtypes import i32, i64, limits
from ...ir.layout import Dim
from ...ir.shapes import Shapes
from ...ops.elementwise import Broadcast, Cast, Elementwise, is_call
from ...ops.leaves import Constant, Index, Parameter, constant, size
from ..specialize import static_value
from .conditions import Fact
from .expressions import as_dtype, call

# Integers wrap, so solving for a position is sound only while every number is far from the ends of an i64.
_LONGEST = 1 << 48  # no loop over more positions ever ends
_TAME = 1 << 56  # `_DEEPEST` such terms can be added to twice this
_DEEPEST = 16  # ops between a condition and its position
_WIDEST_BLOCK = 1 << 31  # a divisor that arrives with the call


class Interval(NamedTuple):
    """None stands for the dimension's own end."""

    start: Op | None = None
    stop: Op | None = None
    is_exact: bool = False
    """Whether the condition holds everywhere inside. It never holds outside."""

    @property
    def narrows(self) -> bool:
        return bool(self.start or self.stop)


def intersection(a: Interval, b: Interval) -> Interval:
    def tighter(function: str, x: Op | None, y: Op | None) -> Op | None:
        return call(function, x, y) if x and y else x or y

    start, stop = tighter("maximum", a.start, b.start), tighter("minimum", a.stop, b.stop)
    return Interval(start, stop, a.is_exact and b.is_exact)


def _hull(a: Interval, b: Interval) -> Interval:
    start = a.start and b.start and call("minimum", a.start, b.start)
    stop = a.stop and b.stop and call("maximum", a.stop, b.stop)
    share_an_end = not (a.start or b.start) or not (a.stop or b.stop)
    return Interval(start, stop, a.is_exact and b.is_exact and share_an_end)


def solve(fact: Fact, dim: Dim, shapes: Shapes) -> Interval:
    return _Solver(dim, shapes).holding(*fact, _DEEPEST // 2)


class _Solver:
    def __init__(self, dim: Dim, shapes: Shapes) -> None:
        self.dim, self.shapes = dim, shapes
        self.magnitudes: dict[Op, int] = {}

    def holding(self, condition: Op, holds: bool, depth: int) -> Interval:
        if self.dim not in condition.dims:
            ends = size(self.dim), constant(0, i64)
            return Interval(None, call("where", condition, *ends[:: 1 if holds else -1]), True)
        if not depth:
            return Interval()
        if isinstance(condition, Broadcast) or is_call(condition, "invert"):
            return self.holding(condition.operands[0], holds != is_call(condition, "invert"), depth - 1)
        if is_call(condition, "and", "or"):
            steady, varying = sorted(condition.operands, key=lambda x: self.dim in x.dims)
            first, second = (self.holding(x, holds, depth - 1) for x in (steady, varying))
            if is_call(condition, "and") == holds:
                return intersection(first, second)
            return (
                _hull(first, second) if self.dim in steady.dims else self._unless(Fact(steady, holds), second)
            )
        if isinstance(condition, Elementwise) and condition.function in ("lt", "le", "eq", "ne"):
            return self._comparison(condition, holds)
        return Interval()

    def _comparison(self, condition: Elementwise, holds: bool) -> Interval:
        a, b = condition.operands
        x, other = (a, b) if self.dim in a.dims else (b, a)
        if self.dim in other.dims or x.dtype not in (i32, i64):
            return Interval()
        is_tame = self._magnitude(other) <= _TAME
        limit = as_dtype(other, i64) if is_tame else _clamped(as_dtype(other, i64), 2 * _TAME)
        low: Op | None = limit
        high: Op | None = call("add", limit, 1)
        if condition.function in ("lt", "le"):
            edge = high if (condition.function == "le") == (x is a) else low
            low, high = (None, edge) if (x is a) == holds else (edge, None)
        elif (condition.function == "eq") != holds:
            return Interval()
        steps, provisos = self._steps(x), list[Op]()
        if steps is None or not self._never_wraps(steps[::-1], provisos):
            return Interval()
        if provisos and is_tame and all(is_call(op, "add", "sub", "neg") for op, _ in steps):
            return self._with_any_offset(steps[::-1], low, high)
        for op, inner in steps:
            if (ends := self._undone(op, inner, low, high)) is None:
                return Interval()
            low, high = ends
        if not provisos:
            return Interval(low, high, True)
        # Where numbers might wrap, the matter is left to the condition.
        is_sound = functools.reduce(functools.partial(call, "and"), provisos)
        return self._unless(Fact(is_sound, False), Interval(low, high))

    def _unless(self, fact: Fact, interval: Interval) -> Interval:
        """The rows in which the fact holds take every position."""

        def opened(end: Op | None, whole: Op) -> Op | None:
            return end and call("where", fact.condition, *(whole, end)[:: 1 if fact.holds else -1])

        start, stop = opened(interval.start, constant(0, i64)), opened(interval.stop, size(self.dim))
        return Interval(start, stop, interval.is_exact)

    def _steps(self, x: Op) -> list[tuple[Op, Op]] | None:
        """Each op on the way down to the position, with its one operand that depends on that."""
        steps: list[tuple[Op, Op]] = []
        while not isinstance(x, Index):
            inner = [operand for operand in x.operands if self.dim in operand.dims]
            if len(inner) != 1 or x.dtype not in (i32, i64) or len(steps) == _DEEPEST:
                return None
            steps.append((x, x := inner[0]))
        return steps

    def _with_any_offset(self, steps: list[tuple[Op, Op]], low: Op | None, high: Op | None) -> Interval:
        """For an offset plus or minus the position, between small limits. It wraps once at most."""
        offset: Op = constant(0, i64)
        rises, (least, greatest) = True, limits(i64)
        for op, inner in steps:
            offset = call(op.attributes()["function"], *(offset if x is inner else x for x in op.operands))
            rises ^= is_call(op, "neg", "sub") and op.operands[-1] is inner
        tame = _clamped(offset, 4 * _TAME)
        if rises:
            start, stop = (x and call("sub", x, tame) for x in (low, high))
            wraps, at = call("lt", greatest - _LONGEST, offset), call("sub", least, offset)
        else:
            start, stop = (x and call("sub", call("add", tame, 1), x) for x in (high, low))
            wraps, at = call("lt", offset, least + _LONGEST), call("add", offset, least + 1)
        if start and stop:
            return Interval(start, stop, True)
        if stop:
            return Interval(call("where", wraps, at, 0), call("where", wraps, size(self.dim), stop), True)
        return Interval(start, call("where", wraps, at, size(self.dim)), True)

    def _never_wraps(self, steps: list[tuple[Op, Op]], provisos: list[Op]) -> bool:
        reach = min(self.shapes.largest(self.dim), _LONGEST)
        for op, inner in steps:
            for other in (x for x in op.operands if x is not inner):
                magnitude = self._magnitude(other)
                if is_call(op, "add", "sub") and magnitude > _TAME // _DEEPEST:
                    magnitude = _LONGEST
                    provisos += call("lt", -magnitude, other), call("lt", other, magnitude)
                if is_call(op, "mul", "floordiv") and not 0 < (static_value(other, self.shapes) or 0) < _TAME:
                    if op.dtype != i64:
                        return False
                    magnitude = _WIDEST_BLOCK
                    provisos += call("lt", 0, other), call("lt", other, magnitude)
                if not is_call(op, "floordiv"):
                    reach = reach * magnitude if is_call(op, "mul") else reach + magnitude
            if reach > min(_TAME, limits(op.dtype)[1]):
                return False
        return True

    def _undone(
        self, op: Op, inner: Op, low: Op | None, high: Op | None
    ) -> tuple[Op | None, Op | None] | None:
        """The range of `inner` that puts `op` in this one."""
        if isinstance(op, Broadcast | Cast):
            return low, high
        if not isinstance(op, Elementwise):
            return None
        other = next((as_dtype(x, i64) for x in op.operands if x is not inner), constant(0, i64))

        def each(function: str, x: Op | None) -> Op | None:
            return x and call(function, x, other)

        def mirrored(x: Op | None) -> Op | None:
            return x and call("sub", call("add", other, 1), x)

        match op.function, op.operands[0] is inner:
            case "add", _:
                return each("sub", low), each("sub", high)
            case "sub", True:
                return each("add", low), each("add", high)
            case "sub" | "neg", _:
                return mirrored(high), mirrored(low)
            case "abs", _ if low is None:
                return mirrored(high), high
            case "mul", _:
                less = call("add", other, -1)
                low, high = (each("floordiv", x and call("add", x, less)) for x in (low, high))
                return low, high
            case "floordiv", True:
                most = call("add", call("floordiv", _TAME, other), 1)
                low, high = (each("mul", x and _clamped(x, most)) for x in (low, high))
                return low, high
        return None

    def _magnitude(self, value: Op) -> int:
        """No element of the integer value is further from 0."""
        known = self.magnitudes
        for op in postorder([value], lambda x: x in known or not _is_integer_arithmetic(x)):
            if op not in known:
                known[op] = min(self._from_operands(op), 1 << 8 * op.dtype.itemsize)
        return known[value]

    def _from_operands(self, op: Op) -> int:
        if isinstance(op, Constant):
            return abs(int(op.value))
        if isinstance(op, Index):
            return min(self.shapes.largest(*op.dims), _LONGEST)
        if isinstance(op, Parameter) and op.source.kind == "size":
            return min(self.shapes.largest(op.source.name), _LONGEST)
        if not _is_integer_arithmetic(op):
            return 1 << 64
        parts = [self.magnitudes[x] for x in op.operands]
        return parts[0] * parts[1] if is_call(op, "mul") else sum(parts)


def _clamped(x: Op, most: Op | int) -> Op:
    least = call("neg", most) if isinstance(most, Op) else -most
    return call("minimum", call("maximum", x, least), most)


def _is_integer_arithmetic(op: Op) -> bool:
    """Whether the result is a product, or is no larger than the sum of its operands' magnitudes."""
    functions = "add", "sub", "mul", "neg", "abs", "floordiv", "mod", "minimum", "maximum", "where"
    is_signed = op.dtype in (i32, i64) and not any(x.dtype.is_floating_point for x in op.operands)
    return is_signed and (isinstance(op, Cast | Broadcast) or is_call(op, *functions))
