"""Finds the peaks that a formula subtracts only to keep its exponentials in range.

In `exp(x - peak) / sum(exp(x - peak))`, adding `d` to the peak multiplies both sides by `exp(-d)`, and the
result stays. So the peak's gradient is zero, and the backward saves two passes over `x` by not computing it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..analysis.dependents import inputs
from ..analysis.patterns import match_pattern
from ..ir.core import Op, Program, RegionOp, postorder
from ..ir.dtypes import i1
from ..ops.elementwise import POINTWISE, Broadcast, Cast, Detach, Elementwise, is_call, uniform_value
from ..ops.loop import GetResult
from ..ops.mma import Mma
from ..ops.reduce import Contraction, Reduce

_SAME_RATE = 1e-6  # constants such as log2(e) have been rounded to f32
_EXPONENTIALS, _LOGARITHMS = {"exp": 1, "exp2": math.log(2)}, {"log": 1, "log2": 1 / math.log(2)}
_POWERS = {"reciprocal": -1, "sqrt": 0.5, "rsqrt": -0.5, "abs": 1, "neg": 1}


def idle_peaks(program: Program, outputs: Collection[Op], nonempty: Collection[Op]) -> set[Op]:
    """`outputs` are the writes that a gradient comes from. A row without positions has no peak to change."""
    ops, found = program.body.ops, set[Op]()
    for peak in dict.fromkeys(x for op in ops if is_call(op, *_EXPONENTIALS) for x in _peaks_in(op)):
        response = _Response(peak, nonempty)
        if all(response.follow(op) is None or outputs_in(op).isdisjoint(outputs) for op in ops):
            found.add(peak)
    return found


def outputs_in(op: Op) -> set[Op]:
    return {op, *op.body.walk()} if isinstance(op, RegionOp) else {op}


def _peaks_in(exponential: Op) -> Iterator[Op]:
    """The maxima and minima in the exponent, and what is made of them without gaining a dimension."""
    peaks = set[Op]()
    for op in postorder([exponential], lambda x: not isinstance(x, POINTWISE)):
        is_extreme = isinstance(op, Reduce) and op.function in ("maximum", "minimum")
        if is_extreme or any(x in peaks and len(x.dims) == len(op.dims) for x in op.operands):
            peaks.add(op)
            yield op


class _Change(NamedTuple):
    """What adding `d` to the peak does to a value: it adds `k * d`, or it multiplies by `exp(k * d)`."""

    multiplies: bool
    rate: float
    """`k` is this number times the `factors`."""
    factors: frozenset[tuple[Op, int]] = frozenset()
    """Values that the peak does not change, each with its power."""

    def times(self, number: float) -> _Change:
        return self._replace(rate=self.rate * number)


_ANYTHING = _Change(True, math.nan)
"""A change that cannot be undone."""


def _joined(a: _Change | None, b: _Change | None, multiplies: bool) -> _Change | None:
    """The change of a sum, or of a product. None is no change."""
    if any(x and x.multiplies != multiplies for x in (a, b)) or (a and b and a.factors != b.factors):
        return _ANYTHING
    if not (a and b):
        return a or b
    return None if math.isclose(a.rate, -b.rate, rel_tol=_SAME_RATE) else a._replace(rate=a.rate + b.rate)


def _are_alike(a: _Change | None, b: _Change | None) -> bool:
    return _joined(a, b and b.times(-1), bool(a and a.multiplies)) is None


class _Response:
    """Follows a change of the peak through the program. Conditions are fixed, as in a gradient."""

    def __init__(self, peak: Op, nonempty: Collection[Op]) -> None:
        self.peak, self.nonempty = peak, nonempty
        self.changes: dict[Op, _Change | None] = {}

    def follow(self, op: Op) -> _Change | None:
        self.changes[op] = _Change(False, 1) if op is self.peak else self._of(op)
        return self.changes[op]

    def _of(self, op: Op) -> _Change | None:
        is_number = op.dtype.is_floating_point or op.has_effect or isinstance(op, RegionOp)
        if isinstance(op, Detach) or not is_number or not any(map(self.changes.get, inputs(op))):
            return None
        if isinstance(op, GetResult | RegionOp):
            return _ANYTHING
        first, *rest = (self.changes[x] for x in op.operands)
        if isinstance(op, Cast | Broadcast):
            return first
        if isinstance(op, Elementwise):
            return self._of_call(op.function, op.operands, first, *rest)
        if isinstance(op, Contraction):
            return self._of_contraction(op, _joined(first, rest[0], True) if isinstance(op, Mma) else first)
        return _ANYTHING

    def _of_contraction(self, op: Contraction, change: _Change | None) -> _Change | None:
        if change is None:
            return None
        varying = {dim for x in (self.peak, *dict(change.factors)) for dim in x.dims}
        function = op.function if isinstance(op, Reduce) else "add"
        commutes = function in ("maximum", "minimum") or (function == "add" and change.multiplies)
        return change if commutes and varying.isdisjoint(op.contracted) else _ANYTHING

    def _of_call(self, function: str, operands: tuple[Op, ...], *changes: _Change | None) -> _Change | None:
        a, b, c = (*changes, None, None)[:3]
        match function:
            case "add" | "sub":
                return _sum(a, b, operands, -1 if function == "sub" else 1)
            case "mul" | "div":
                return _product(a, b, operands, -1 if function == "div" else 1)
            case "fma":
                return _sum(_product(a, b, operands, 1), c, operands[2:], 1)
            case "maximum" | "minimum":
                return _either(a, b, operands)
            case "where":
                return self._of_where(operands, b, c)
            case "neg" if a and not a.multiplies:
                return a.times(-1)
            case _ if a and a.multiplies and function in _POWERS:
                return a.times(_POWERS[function])
            case _ if a and function in (_LOGARITHMS if a.multiplies else _EXPONENTIALS):
                return a.times({**_EXPONENTIALS, **_LOGARITHMS}[function])._replace(
                    multiplies=not a.multiplies
                )
        return _ANYTHING

    def _of_where(self, operands: tuple[Op, ...], a: _Change | None, b: _Change | None) -> _Change | None:
        """`where(total == 0, 1, total)` only spares a row without weights from a division by zero."""
        condition, first, second = operands
        if condition in self.nonempty:
            return a
        for change, value, instead, tests, of_sign in (
            (a, first, second, [("ne", first, 0)], [("gt", first, 0), ("lt", 0, first)]),
            (b, second, first, [("eq", second, 0)], [("le", second, 0)]),
        ):
            tests = [*tests, *of_sign] if _is_never_negative(value) else tests
            is_guard = uniform_value(instead) is not None and any(match_pattern(condition, x) for x in tests)
            if is_guard and change and change.multiplies and len(value.dims) <= len(self.peak.dims):
                return change
        return _either(a, b, (first, second))


def _is_never_negative(value: Op) -> bool:
    """Whether it is made of exponentials and masks by ops that keep a sign."""

    def is_leaf(op: Op) -> bool:
        return op.dtype == i1 or not (
            is_call(op, "add", "mul", "div", "where") or isinstance(op, Broadcast | Cast | Contraction)
        )

    return all(
        op.dtype == i1 or is_call(op, *_EXPONENTIALS) or ((x := uniform_value(op)) is not None and x >= 0)
        for op in filter(is_leaf, postorder([value], is_leaf))
    )


def _sum(a: _Change | None, b: _Change | None, operands: tuple[Op, ...], sign: int) -> _Change | None:
    if any(x and x.multiplies for x in (a, b)):
        return _either(a, b, operands)
    return _joined(a, b and b.times(sign), False)


def _product(a: _Change | None, b: _Change | None, operands: tuple[Op, ...], power: int) -> _Change | None:
    for change, other, factor in [(a, b, operands[1]), (b, a, operands[0])][: 1 + (power > 0)]:
        if change and not change.multiplies and other is None:
            if number := uniform_value(factor):
                return change.times(number**power)
            powers = Counter(dict(change.factors))
            powers[factor] += power
            return change._replace(factors=frozenset(x for x in powers.items() if x[1]))
    return _joined(a, b and b.times(power), True)


def _either(a: _Change | None, b: _Change | None, operands: tuple[Op, ...]) -> _Change | None:
    """The change of a choice among values, or of a sum of multiples. Some constants suit any change."""
    if (change := a or b) is None or _are_alike(a, b):
        return change
    numbers = (uniform_value(x) for x in operands)
    is_neutral = any(
        x is not None and (not math.isfinite(x) or (x == 0 and change.multiplies)) for x in numbers
    )
    return change if is_neutral and not (a and b) else _ANYTHING
