"""Finds how the results of a loop over two stretches of its dimension merge into those of the whole.

An iter_arg that each tile only adds to merges by addition, and likewise a product, a maximum or a minimum.
An online softmax carries a peak, and sums that are measured from it:

    top = maximum(peak, max(x))
    total = total * exp(peak - top) + sum(exp(x - top) * v)

`total * exp(peak)` is a plain sum. So totals merge by addition too, once each is multiplied by the loop's own
decay, `exp(peak - top)`, from its own peak to the greatest.

A variance carries a count, a total, and the sums of `x - mean` and of its square, about the mean so far:

    d = total / maximum(count, 1) - mean
    moved = offsets + count * d
    offsets, squares = moved + sum(x - mean), squares + d * (offsets + moved) + sum((x - mean)**2)

Those merge by addition once each is moved, by the loop's own arithmetic, to the mean of the whole.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from ..ir.core import Argument, Op, RegionOp
from ..ops.elementwise import Broadcast, Cast, Elementwise, is_call, unbroadcast, uniform_value
from ..ops.loop import Reduction
from ..ops.mma import Mma
from ..ops.reduce import REFERENCES, Contraction, Reduce, combining_function
from .dependents import dependents
from .patterns import match_pattern


class Peak(NamedTuple):
    """An iter_arg that is a running maximum: `top = maximum(old, term)`."""

    res_idx: int
    old: Op
    term: Op
    top: Op


class Merge(NamedTuple):
    function: str
    peak: Peak | None = None
    """What a rescaled sum is measured from."""
    decay: Op | None = None
    """The factor that rescales it: an elementwise function of the peak's `old` and `top`."""
    moved: Op | None = None
    """A centred sum about the new mean: an elementwise function of iter_args, and of plain sums' yields."""


def merges(loop: Reduction) -> list[Merge] | None:
    """One for each iter_arg. None if an iteration needs more of the earlier ones than a merge can give."""
    body = _Body(loop)
    # All of an inner loop follows from what it starts with, and from how often it runs.
    inner = (x for op in body.carried if isinstance(op, RegionOp) for x in op.body.walk())
    if any(op.has_effect for op in (*body.carried, *inner)):
        return None
    found = [body.merge(old, new) or body.centred(old) for old, new in body.yields.items()]
    return None if None in found else [merge for merge in found if merge]


class _Exponential(NamedTuple):
    """`exp(source - top)`, in some base."""

    source: Op
    base: tuple[object, ...]


class _Body:
    def __init__(self, loop: Reduction) -> None:
        self.block = loop.body
        self.carried = dependents(loop.body, loop.iter_args)
        self.yields = dict(zip(loop.iter_args, map(unbroadcast, loop.body.yields)))
        self.peaks = [
            Peak(res_idx, old, found[1], top)
            for res_idx, (old, top) in enumerate(self.yields.items())
            if (found := match_pattern(top, ("maximum", old, self.is_fresh)))
        ]

    def is_fresh(self, op: Op) -> bool:
        """Whether the value owes nothing to earlier iterations."""
        return op not in self.carried

    def merge(self, old: Op, new: Op) -> Merge | None:
        for function in (*REFERENCES, "sub"):
            if match_pattern(new, (function, old, self.is_fresh)):
                return Merge("add" if function == "sub" else function)
        decayed = "mul", old, Op
        spellings = ("add", decayed, Op), ("sub", decayed, Op), ("fma", old, Op, Op), ("fma", Op, old, Op)
        for *factors, term in filter(None, (match_pattern(new, spelling) for spelling in spellings)):
            decay = factors[factors[0] is old]
            for peak in self.peaks:
                found = self._exponential(_unguarded_decay(decay, peak), peak)
                if found and found.source is peak.old and term in self._weighted(peak, found.base):
                    return Merge("add", peak, decay)
        return None

    def centred(self, old: Op) -> Merge | None:
        """For a variance's sum of offsets, or its sum of squares."""
        moved = next(filter(None, (self._moments(x).get(old) for x in self.yields)), None)
        return Merge("add", moved=moved) if moved else None

    def _moments(self, offsets: Op) -> dict[Op, Op]:
        """If the iter_arg sums offsets from a mean: it and the sums of their squares, each as it is moved."""
        moving = "add", offsets, ("mul", Argument, ("sub", ("div", Argument, Op), Op))
        if not (found := match_pattern(self.yields[offsets], ("add", moving, _is_sum))):
            return {}
        _, count, total, _, mean, term = found
        (moved,), (centred,) = (x for x in self.yields[offsets].operands if x is not term), term.operands
        distance = "sub", ("div", total, ("maximum", count, 1)), mean
        if not (
            match_pattern(moved, ("add", offsets, ("mul", count, distance)))
            and match_pattern(centred, ("sub", self.is_fresh, mean))
            and self._is_mean(mean, count, total, term)
        ):
            return {}

        def sums_squares(op: Op) -> object:
            is_alike = isinstance(op, Reduce) and op.attributes() == term.attributes()
            return is_alike and match_pattern(op.operands[0], ("mul", centred, centred))

        moments = {offsets: moved}
        for old, new in self.yields.items():
            if match_pattern(
                new, ("add", ("add", old, ("mul", distance, ("add", offsets, moved))), sums_squares)
            ):
                moments[old] = next(x for x in new.operands if not sums_squares(x))
        return moments

    def _is_mean(self, mean: Op, count: Op, total: Op, term: Op) -> bool:
        """Whether it comes from plain sums, of which `count` has a 1 for each element that `term` sums."""
        if count not in self.yields or total not in self.yields:
            return False
        counted = match_pattern(self.yields[count], ("add", count, _is_sum))
        return bool(
            counted
            and uniform_value(counted[1].operands[0]) == 1
            and counted[1].attributes() == term.attributes()
            and match_pattern(self.yields[total], ("add", total, self.is_fresh))
            and match_pattern(mean, ("div", self.yields[total], ("maximum", self.yields[count], 1)))
        )

    def _exponential(self, op: Op, peak: Peak) -> _Exponential | None:
        """The difference may be scaled by what is the same in every iteration, such as a temperature."""
        if not (isinstance(op, Elementwise) and op.function in ("exp", "exp2")):
            return None

        def is_top(x: Op) -> bool:
            guard = _guard(x := unbroadcast(x), [peak.top])
            return x is peak.top or bool(guard and math.isfinite(guard[0]) and guard[1] is peak.top)

        def is_steady(x: Op) -> bool:
            return x not in self.block.ops and self.is_fresh(x) and set(x.dims) <= set(peak.top.dims)

        difference = "sub", Op, is_top
        for kind, pattern in enumerate([difference, *((f, difference, is_steady) for f in ("mul", "div"))]):
            if found := match_pattern(op.operands[0], pattern):
                return _Exponential(found[0], (op.function, kind, *found[2:]))
        return None

    def _weighted(self, peak: Peak, base: tuple[object, ...]) -> set[Op]:
        """The values that are `exp(-top)` times something fresh."""
        weighted: set[Op] = set()
        for op in self.block.ops:
            found = self._exponential(op, peak)
            is_weight = found and found.base == base and _is_bounded(found.source, peak)
            if is_weight or (op.dtype.is_floating_point and self._is_linear(op, weighted, peak)):
                weighted.add(op)
        return weighted

    def _is_linear(self, op: Op, weighted: Container[Op], peak: Peak) -> bool:
        """Whether scaling a row of the op's weighted operands scales its result alike."""
        has = [x in weighted for x in op.operands]
        is_product = sum(has[:2]) == sum(map(self.is_fresh, op.operands[:2])) == 1
        if isinstance(op, Contraction):
            stays_in_row = combining_function(op) == "add" and set(op.contracted).isdisjoint(peak.top.dims)
            return stays_in_row and (is_product if isinstance(op, Mma) else has[0])
        if isinstance(op, Cast | Broadcast) or is_call(op, "neg", "add", "sub"):
            return all(has)
        if is_call(op, "where"):
            condition, *branches = op.operands
            if guard := _guard(op, [peak.top]):
                return guard[0] == 0 and guard[1] in weighted
            return self.is_fresh(condition) and all(x in weighted or uniform_value(x) == 0 for x in branches)
        return is_product and (is_call(op, "mul", "fma") or (is_call(op, "div") and has[0])) and all(has[2:])


def _is_sum(op: Op) -> bool:
    return isinstance(op, Reduce) and op.function == "add"


def _is_bounded(score: Op, peak: Peak) -> bool:
    """Whether the peak takes in the score. If not, a weight might overflow under a stretch's lower peak."""

    def is_maximum_of(x: Op, op: Op) -> bool:
        return isinstance(op, Reduce) and op.function == "maximum" and unbroadcast(op.source) is x

    if found := match_pattern(peak.term, ("mul", Reduce, lambda x: (uniform_value(x) or 0) > 0)):
        greatest, factor = found
        return bool(match_pattern(score, ("mul", lambda x: is_maximum_of(x, greatest), factor)))
    return is_maximum_of(score, peak.term)


def _unguarded_decay(decay: Op, peak: Peak) -> Op:
    """While a peak is -inf its sums are as good as zero, and a kernel may say so to avoid a NaN."""
    for peaks, harmless in ([peak.old, peak.top], 0), ([peak.top], 1):
        if (guard := _guard(decay, peaks)) and guard[0] == harmless:
            return guard[1]
    return decay


def _guard(op: Op, peaks: Sequence[Op]) -> tuple[float, Op] | None:
    """For `where(peak == -inf, constant, value)`: the constant and the value."""
    is_peak = peaks.__contains__
    if found := match_pattern(op, ("where", ("eq", is_peak, -math.inf), Op, Op)):
        instead, value = found[2:]
    elif found := match_pattern(op, ("where", ("lt", -math.inf, is_peak), Op, Op)):
        value, instead = found[2:]
    else:
        return None
    number = uniform_value(instead)
    return None if number is None else (number, value)
