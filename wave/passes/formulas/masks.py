"""Finds the conditions outside which every reduction of a loop meets only its identity.

Where `j <= i` fails, `where(j <= i, s, -inf)` is -inf, which a maximum ignores, and its weight is 0, which a
sum or a product ignores. So the loop need not go there.

What such a position is combined with counts as masked too, if it varies along the loop: `0 * v` is 0 and
`-inf + bias` is -inf, whatever those hold there. What is the same for the whole row keeps its NaN.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...analysis.dependents import cone, varies
from ...ir.core import Op, postorder, without
from ...ir.dtypes import STORAGE_ONLY, Number
from ...ir.layout import Dim
from ...ir.shapes import Shapes
from ...ops.elementwise import Broadcast, Cast, Elementwise, is_call, unbroadcast, uniform_value
from ...ops.leaves import Constant, constant
from ...ops.mma import Mma
from ...ops.reduce import Contraction, combining_function, identity, reduce
from ...tracing.scalar_expressions import apply_to_numbers
from ..specialize import static_value
from .conditions import Fact, conjuncts, knowing, spelled, truths
from .expressions import as_dtype, call
from .intervals import Interval, solve


class Mask(NamedTuple):
    fact: Fact
    interval: Interval
    skipped: dict[Contraction, Op]
    """What a position outside would have given a reduction, if some rows may make that NaN or infinite."""


class _Masked(NamedTuple):
    """A value at a masked position."""

    number: Number
    value: Op
    """It does not vary along the loop. In each row it is the number, or NaN."""
    may_flip: bool = False
    """Whether it may also be the opposite infinity."""


def find_masks(
    reductions: Sequence[Contraction], tops: Collection[Op], dim: Dim, single: Collection[Dim], shapes: Shapes
) -> list[Mask]:
    """`tops` are the loop's own peaks. Of each dimension in `single`, the loop sees one position."""
    contracted = reductions[0].contracted
    values = cone([x for op in reductions for x in op.inputs], contracted)
    conditions = dict.fromkeys(op.operands[0] for op in values if is_call(op, "where"))
    parts = (part for x in conditions for holds in (True, False) for part in conjuncts(Fact(x, holds)))
    masks = []
    for fact in {spelled(part): part for part in parts}.values():
        interval = solve(fact, dim, shapes)
        if not interval.narrows:
            continue
        outside = _Outside(values, fact, tops, contracted, shapes)
        terms = {op: term for op in reductions if (term := outside.term_of(op))}
        if len(terms) == len(set(reductions)):
            skipped = {op: term for op, term in terms.items() if not isinstance(term, Constant)}
            masks.append(Mask(fact, _for_whole_rows(interval, contracted, single), skipped))
    return masks if any(dim in mask.fact.condition.dims for mask in masks) else []


def _for_whole_rows(interval: Interval, contracted: Sequence[Dim], single: Collection[Dim]) -> Interval:
    """A loop's bounds cannot differ along a dimension that its results lack."""
    ends, is_exact = [], interval.is_exact
    for function, end in ("minimum", interval.start), ("maximum", interval.stop):
        lost = [dim for dim in contracted if end and dim in end.dims]
        ends.append(reduce(function, end, lost) if end and lost else end)
        is_exact &= not without(lost, [*single])
    return Interval(ends[0], ends[1], is_exact)


class _Outside:
    """The values that are known where a fact fails."""

    def __init__(
        self, values: Sequence[Op], fact: Fact, tops: Collection[Op], dims: Sequence[Dim], shapes: Shapes
    ) -> None:
        self.tops, self.dims, self.shapes = tops, dims, shapes
        conditions = (op.operands[0] for op in values if is_call(op, "where"))
        self.truths = truths(postorder(conditions, lambda _: False), knowing([fact.denied()]))
        self.known: dict[Op, _Masked] = {}
        for op in values:
            if found := self._follow(op):
                self.known[op] = found

    def term_of(self, op: Contraction) -> Op | None:
        """What each position gives the reduction, if any number of those change no more than one does."""
        function = combining_function(op)
        for x in filter(None, map(self._of, op.inputs)):
            if x.number == identity(function, op.dtype):
                if isinstance(x.value, Constant):
                    return x.value
                return as_dtype(x.value, op.dtype) if isinstance(op, Mma) else x.value
        return None

    def _of(self, op: Op) -> _Masked | None:
        number = uniform_value(op)
        return self.known.get(op) if number is None else _Masked(number, unbroadcast(op))

    def _follow(self, op: Op) -> _Masked | None:
        parts = [self._of(x) for x in op.operands]
        if isinstance(op, Broadcast):
            return parts[0]
        if is_call(op, "where"):
            if (truth := self.truths.get(op.operands[0])) is not None:
                return parts[1 if truth else 2]
            _, a, b = parts
            is_same = a and b and a.number == b.number and not (a.may_flip or b.may_flip)
            return self._plain(a.number, op) if a and is_same else None
        if not isinstance(op, Cast | Elementwise) or not any(x in self.known for x in op.operands):
            return None
        known = [x for x in parts if x]
        if len(known) < len(parts):
            return self._absorbing(op, parts) if isinstance(op, Elementwise) and len(parts) == 2 else None
        number = apply_to_numbers(op, [x.number for x in known])
        if all(isinstance(x.value, Constant) for x in known):
            return self._plain(number, op)
        keeps_nan = isinstance(op, Cast) or is_call(op, "add", "sub", "mul", "div", "neg", "exp", "exp2")
        may_flip = any(x.may_flip for x in known)
        if not (keeps_nan and op.dtype.is_floating_point and op.dtype not in STORAGE_ONLY):
            return None
        if may_flip and not math.isinf(number):
            return None
        values = [x.value for x in known]
        value = call(op.function, *values) if isinstance(op, Elementwise) else as_dtype(values[0], op.dtype)
        return _Masked(number, value, may_flip)

    def _absorbing(self, op: Elementwise, parts: Sequence[_Masked | None]) -> _Masked | None:
        """One operand is known, and is a zero or an infinity that swallows the other."""
        is_first = parts[0] is not None
        x, other = parts[not is_first], unbroadcast(op.operands[is_first])
        assert x
        scales = op.function == "mul" or (op.function == "div" and is_first)
        number, may_flip, fixed = x.number, x.may_flip, static_value(other, self.shapes)
        is_moderate = fixed is not None and 0 < fixed < math.inf
        if math.isinf(number) and (op.function == "add" or (op.function == "sub" and is_first)):
            if other in self.tops:
                return self._plain(number, op)  # whatever else it is reaches the results through the peak
        elif math.isinf(number) and scales and not varies(other, self.dims):
            may_flip |= not is_moderate
        elif not (number == 0 and scales):
            return None
        if is_moderate or varies(other, self.dims) or not op.dtype.is_floating_point:
            return x
        return _Masked(number, call(op.function, *(x.value, other)[:: 1 if is_first else -1]), may_flip)

    def _plain(self, number: Number, op: Op) -> _Masked:
        return _Masked(number, constant(number, op.dtype))
