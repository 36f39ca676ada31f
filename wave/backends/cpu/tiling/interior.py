"""Finds the stretch of a row in which the comparisons of its positions all come out as they do mid-row.

A stencil checks, clamps or wraps its positions, which changes something only near the row's ends. In between,
a loop nest can do without the comparisons, and so without masks and choices.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ....analysis.dependents import cone
from ....ir.core import Op
from ....ir.dtypes import i32, i64, limits
from ....ir.layout import Dim
from ....ops.elementwise import Broadcast, Cast, cast, is_call, unbroadcast
from ....ops.integers import Int, as_int, greatest, least
from ....ops.leaves import Index
from ....tiling.state import TilingState
from ....tracing.scalar_expressions import evaluate, is_computable

# No sum of so few numbers of this size wraps an i64.
_LARGEST_SCALAR, _MOST_TERMS = 1 << 56, 64


class _Line(NamedTuple):
    """`slope * position + offset`. The offset is `typical` in a typical call."""

    slope: int
    offset: Int
    typical: int
    terms: int = 1

    def plus(self, other: _Line, sign: int) -> _Line:
        offset = self.offset + other.offset if sign > 0 else self.offset - other.offset
        slope, typical = self.slope + sign * other.slope, self.typical + sign * other.typical
        return _Line(slope, offset, typical, self.terms + other.terms)


def _number(value: int) -> _Line:
    return _Line(0, value, value)


class Interior:
    def __init__(self, state: TilingState, values: Sequence[Op], dim: Dim) -> None:
        """Looks at all that `values` follow from."""
        self.state, size = state, state.plan.shapes.sizes[dim]
        self.outcomes: dict[Op, bool] = {}
        """Of the comparisons, from `begin` to `end`."""
        self.begin: Int = 0
        self.end: Int = state.memories.size(dim)
        self._middle, self._typical = size // 2, [0, size]
        self._lines: dict[Op, _Line | None] = {}
        for op in cone(values, [dim]):
            if op.dims == (dim,):
                self._lines[op] = self._visit(op)

    @property
    def typical_length(self) -> int:
        return self._typical[1] - self._typical[0]

    def _visit(self, op: Op) -> _Line | None:
        if isinstance(op, Index):
            return self._unwrapped(op, _Line(1, 0, 0))
        if is_call(op, "where"):
            outcome = self.outcomes.get(unbroadcast(op.operands[0]))
            return None if outcome is None else self._line(op.operands[1 if outcome else 2])
        is_linear = isinstance(op, Broadcast | Cast) or is_call(op, "add", "sub", "neg", "abs")
        if not (is_linear or is_call(op, "lt", "le", "minimum", "maximum")):
            return None
        lines = [line for x in op.operands if (line := self._line(x))]
        if len(lines) < len(op.operands):
            return None
        a, b = (_number(0), *lines)[-2:]
        if is_call(op, "lt", "le"):
            if (outcome := self._decide(b.plus(a, -1).plus(_number(is_call(op, "lt")), -1))) is not None:
                self.outcomes[op] = outcome
            return None
        if is_call(op, "minimum", "maximum"):
            outcome = self._decide(b.plus(a, -1))
            return None if outcome is None else a if outcome == is_call(op, "minimum") else b
        is_kept = self._decide(b) if is_call(op, "abs") else not is_call(op, "sub", "neg")
        return None if is_kept is None else self._unwrapped(op, a.plus(b, 1 if is_kept else -1))

    def _line(self, op: Op) -> _Line | None:
        if op not in self._lines and op.dtype in (i32, i64) and is_computable(op):
            self._lines[op] = self._scalar(op)
        return self._lines.get(op) if op.dtype in (i32, i64) else None

    def _scalar(self, op: Op) -> _Line | None:
        state = self.state
        value = as_int(state.builder, state.builder.add(cast(state.registers[op], i64)))
        typical = int(evaluate(op, state.plan.shapes.sizes, defaultdict(int)))
        if abs(typical) > _LARGEST_SCALAR:
            return None
        bounded = least(greatest(value, -_LARGEST_SCALAR), _LARGEST_SCALAR)
        if op.dtype == i64 and not isinstance(value, int):
            self._require(least(value - bounded, bounded - value))
        return _Line(0, bounded, typical)

    def _unwrapped(self, op: Op, line: _Line) -> _Line | None:
        """The line, where it is within the op's dtype."""
        if op.dtype not in (i32, i64) or line.terms > _MOST_TERMS:
            return None
        low, high = (_number(int(x)) for x in limits(i32))
        fits = op.dtype == i64 or (self._decide(line.plus(low, -1)) and self._decide(high.plus(line, -1)))
        return line if fits else None

    def _require(self, number: Int) -> None:
        """A call in which the number is negative has no interior."""
        self.end = self.end * (greatest(least(number, 0), -1) + 1)

    def _decide(self, line: _Line) -> bool | None:
        """Whether the line is at least 0 in the middle. The interior shrinks to where that stays so."""
        if abs(line.slope) > 1:
            return None
        if line.slope == 0 and isinstance(line.offset, int):
            return line.offset >= 0
        outcome = line.slope * self._middle + line.typical >= 0
        slope, offset, typical, _ = line if outcome else _number(-1).plus(line, -1)
        if slope > 0:
            self.begin, self._typical[0] = greatest(self.begin, 0 - offset), max(self._typical[0], -typical)
        elif slope < 0:
            self.end, self._typical[1] = least(self.end, offset + 1), min(self._typical[1], typical + 1)
        else:
            self._require(offset)
        return outcome
