"""Lets a sum run in the same loop as the reductions whose results it needs, and mends it afterwards.

| The sum of               | Is summed as            | And afterwards                     |
|--------------------------|-------------------------|------------------------------------|
| `exp(s - shift) * v`     | `exp(s - top) * v`      | multiplied by `exp(max(s) - shift)` |
| `x / total * v`          | `x * v`                 | divided by `total`                 |
| `where(is_empty, 0, x)`  | `x`                     | replaced by 0 where `is_empty`     |

`top` is the greatest `s` so far, and each tile rescales the sum to it. `shift`, `total` and `is_empty` do not
vary along the loop. If `shift` is `max(s)`, the factor is 1, or NaN just where the formula's weights are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ...analysis.dependents import varies
from ...analysis.patterns import match_pattern
from ...ir.core import Argument, Op, Type, postorder, union, without
from ...ir.dtypes import bf16, f16, f32, f64, i1, i8, u8
from ...ir.layout import Dim
from ...ir.shapes import Shapes
from ...ops.elementwise import Broadcast, Cast, Elementwise, broadcast, is_call, unbroadcast, uniform_value
from ...ops.leaves import constant
from ...ops.reduce import Contraction, Reduce, combining_function, reduce
from ..specialize import static_value
from .conditions import Fact, conjuncts, spelled
from .expressions import as_dtype, call
from .summaries import Summary, summary

_FLOATS = f16, bf16, f32, f64
_DEEPEST = 64  # ops between a sum and its weights; Python's stack is finite


@dataclass(frozen=True)
class Peak:
    """The running maximum of `scores`, from which weights are measured."""

    scores: Op
    dims: tuple[Dim, ...]
    function: str
    scalings: tuple[tuple[str, Op], ...]
    """The positive factors and divisors between the difference and the exponential."""

    @cached_property
    def of_tile(self) -> Reduce:
        return reduce("maximum", self.scores, self.dims)

    @cached_property
    def old(self) -> Op:
        return Argument(self.of_tile.type, ())

    @cached_property
    def top(self) -> Op:
        return call("maximum", self.old, self.of_tile)

    @cached_property
    def weights(self) -> Op:
        return self.exponential(self.scores, self.top)

    @cached_property
    def total(self) -> Reduce:
        return reduce("add", self.weights, self.dims)

    def exponential(self, x: Op, shift: Op) -> Op:
        difference = call("sub", x, shift)
        for function, factor in self.scalings:
            difference = call(function, difference, as_dtype(factor, x.dtype))
        return call(self.function, difference)


class Linear(NamedTuple):
    """A value, as a part that a tile can compute and the steps that mend a sum of that part."""

    early: Op
    peak: Peak | None = None
    shift: Op | None = None
    steps: tuple[Callable[[Op], Op] | Op, ...] = ()
    """A condition stands for a `where` in the tile. If it holds nowhere, the sum so far is 0, and no NaN."""
    is_bounded: bool = False
    """Whether `early` is a weight, with no factor that could take it out of the range of f16."""
    overflows_alike: bool = True
    """Whether a score of +inf makes the formula's weight NaN, as it does the loop's."""
    has_all: bool = False
    """Whether `early` is the weights with none dropped or scaled, so that its sum is 1 at the least."""
    menders: tuple[Op, ...] = ()
    """The shift, and the factors that wait."""


class Term(NamedTuple):
    """How a loop computes one of the program's reductions."""

    of_tile: Contraction
    repair: Linear | None = None
    summary: Summary | None = None
    """If there is one, `of_tile` says only what the loop reads for it."""


class Repairs:
    def __init__(
        self, family: Sequence[Contraction], late: Container[Op], dims: tuple[Dim, ...], shapes: Shapes
    ) -> None:
        """`late` is what follows from the `family` of reductions over `dims`."""
        self.family, self.late, self.dims, self.shapes = family, late, dims, shapes
        self.maxima = [
            op
            for op in family
            if isinstance(op, Reduce) and op.function == "maximum" and op.source not in late
            if {*op.contracted} == {*dims}
        ]
        self.peaks: dict[Peak, Peak] = {}

    def term(self, op: Contraction) -> Term | None:
        """None if the reduction must wait for a later loop."""
        waiting = [x for x in op.inputs if x in self.late]
        if not waiting:
            return Term(self._over(op, op.inputs))
        if own := summary(op, self.dims, self.late, self.shapes):
            return Term(reduce("mul", own.source, self.dims), summary=own)
        if len(waiting) > 1 or combining_function(op) != "add" or op.dtype not in (f32, f64):
            return None
        if not (found := self._linear(waiting[0], (), _DEEPEST)):
            return None
        is_total = isinstance(op, Reduce) and found.peak is not None and found.early is found.peak.weights
        if is_total and found.peak:
            return Term(found.peak.total, found)
        if not found.overflows_alike or without(self.dims, found.early.dims):
            return None
        return Term(self._over(op, [found.early if x in self.late else x for x in op.inputs]), found)

    def _over(self, op: Contraction, inputs: Sequence[Op]) -> Contraction:
        dims = without(union(*(x.dims for x in inputs)), self.dims)
        contracted = tuple(dim for dim in op.contracted if dim in self.dims)
        return op.replace(type=Type(dims, op.dtype), operands=tuple(inputs), contracted=contracted)

    def _linear(self, op: Op, facts: tuple[Fact, ...], depth: int) -> Linear | None:
        """The `facts` hold wherever the value counts."""
        if op not in self.late:
            return Linear(op)
        if not depth or op.dtype not in _FLOATS or not varies(op, self.dims):
            return None
        if is_call(op, "exp", "exp2"):
            return self._weights(op, facts)
        if is_call(op, "where"):
            return self._chosen(op, facts, depth - 1)
        if isinstance(op, Elementwise) and op.function in ("mul", "div"):
            return self._scaled(op, facts, depth - 1)
        if not (isinstance(op, Cast | Broadcast) or is_call(op, "neg")):
            return None
        if op.operands[0].dtype not in _FLOATS or not (x := self._linear(op.operands[0], facts, depth - 1)):
            return None
        if isinstance(op, Cast):
            fits = op.dtype != f16 or (x.is_bounded and not self._may_magnify(x))
            return x._replace(early=as_dtype(x.early, op.dtype)) if fits else None
        return x._replace(
            early=broadcast(x.early, op.dims) if isinstance(op, Broadcast) else call("neg", x.early)
        )

    def _scaled(self, op: Elementwise, facts: tuple[Fact, ...], depth: int) -> Linear | None:
        value, factor = op.operands
        if op.function == "mul" and (not varies(value, self.dims) or self._waits(factor)):
            value, factor = factor, value
        if self._waits(factor) or not (x := self._linear(value, facts, depth)):
            return None
        if factor not in self.late and (varies(factor, self.dims) or not x.is_bounded):
            is_bounded = x.is_bounded and _is_modest(factor, divides=op.function == "div")
            return x._replace(early=call(op.function, x.early, factor), is_bounded=is_bounded, has_all=False)
        # People divide by a maximum to keep a sum from overflowing, so that must stay inside.
        if not x.is_bounded and any(combining_function(y) != "add" for y in self._sources([factor])):
            return None
        steps = *x.steps, lambda y: call(op.function, y, as_dtype(factor, y.dtype))
        return x._replace(steps=steps, menders=(*x.menders, factor))

    def _sources(self, values: Sequence[Op]) -> list[Contraction]:
        found = postorder(values, lambda x: x in self.family or x not in self.late)
        return [op for op in self.family if op in found]

    def _may_magnify(self, x: Linear) -> bool:
        """Shares of only some weights may be large where all of those weights are too small for f16."""

        def is_total(op: Contraction) -> bool:
            found = isinstance(op, Reduce) and self._linear(op.source, (), _DEEPEST)
            return bool(found and found.has_all and found.peak is x.peak)

        return not all(op in self.maxima or is_total(op) for op in self._sources(x.menders))

    def _chosen(self, op: Op, facts: tuple[Fact, ...], depth: int) -> Linear | None:
        condition, *branches = op.operands
        holds = uniform_value(branches[1]) == 0
        if self._waits(condition) or uniform_value(branches[holds]) != 0:
            return None
        if not (x := self._linear(branches[not holds], (*facts, Fact(condition, holds)), depth)):
            return None

        def choose(y: Op) -> Op:
            return call("where", condition, *(y, constant(0, y.dtype))[:: 1 if holds else -1])

        if condition in self.late:
            return x._replace(steps=(*x.steps, choose))
        here = condition if holds else call("invert", condition)
        steps = [*x.steps]
        if steps and isinstance(inner := steps[-1], Op):
            steps, here = steps[:-1], call("and", inner, here)
        has_all = x.has_all and x.peak is not None and _drops_only_zeros(Fact(condition, holds), x.peak)
        return x._replace(early=choose(x.early), steps=(*steps, here), has_all=has_all)

    def _waits(self, op: Op) -> bool:
        return op in self.late and varies(op, self.dims)

    def _weights(self, op: Op, facts: tuple[Fact, ...]) -> Linear | None:
        assert isinstance(op, Elementwise)
        exponent, scalings = _unrounded(op.operands[0]), list[tuple[str, Op]]()
        while isinstance(exponent, Elementwise) and (scaled := self._positively_scaled(exponent)):
            scalings.insert(0, (exponent.function, exponent.operands[1]))
            exponent = _unrounded(scaled)
        found = match_pattern(exponent, ("sub", lambda x: x not in self.late, lambda x: not self._waits(x)))
        if not found or exponent.dtype != op.dtype:
            return None
        given, shift = map(unbroadcast, found)
        for maximum in self.maxima:
            if scores := self._scores(given, maximum.source, facts):
                peak = Peak(scores, maximum.contracted, op.function, tuple(scalings))
                peak = self.peaks.setdefault(peak, peak)
                alike = self._follows_to_infinity(shift, maximum)
                return Linear(
                    peak.weights,
                    peak,
                    shift,
                    is_bounded=True,
                    overflows_alike=alike,
                    has_all=True,
                    menders=(shift,),
                )
        return None

    def _scores(self, given: Op, compared: Op, facts: tuple[Fact, ...]) -> Op | None:
        """What to take the peak of: `given` wherever the facts hold, and as large as `compared` says."""
        if given is compared or self._positively_scaled(given) is compared:
            return given
        known = {spelled(part) for fact in facts for part in conjuncts(fact)}
        for holds, branches in (True, (given, -math.inf)), (False, (-math.inf, given)):
            found = match_pattern(compared, ("where", Op, *branches))
            if found and known.issuperset(map(spelled, conjuncts(Fact(found[0], holds)))):
                return compared
        return None

    def _positively_scaled(self, op: Op) -> Op | None:
        if is_call(op, "mul", "div") and 0 < (static_value(op.operands[1], self.shapes) or 0) < math.inf:
            return op.operands[0]
        return None

    def _follows_to_infinity(self, shift: Op, maximum: Op) -> bool:
        """Whether `shift` is +inf or NaN wherever the maximum is +inf."""
        infinite = {maximum}
        for op in postorder([shift], lambda x: x not in self.late or x is maximum):
            has = [x in infinite for x in op.operands]
            if isinstance(op, Cast | Broadcast) or is_call(op, "sub") or self._positively_scaled(op):
                follows = has[0] and op.dtype in _FLOATS
            elif is_call(op, "where"):
                is_maximum = lambda x: _unrounded(x) is maximum  # noqa: E731
                is_empty = match_pattern(op.operands[0], ("eq", is_maximum, -math.inf))
                has_any = match_pattern(op.operands[0], ("lt", -math.inf, is_maximum))
                follows = has[2] if is_empty else has[1] if has_any else has[1] and has[2]
            else:
                follows = is_call(op, "add", "maximum") and any(has)
            if follows:
                infinite.add(op)
        return shift in infinite


def _drops_only_zeros(kept: Fact, peak: Peak) -> bool:
    """Whether the scores are -inf wherever the fact fails."""
    for holds, branches in (True, (Op, -math.inf)), (False, (-math.inf, Op)):
        if found := match_pattern(_unrounded(peak.scores), ("where", Op, *branches)):
            return {*map(spelled, conjuncts(kept))} <= {*map(spelled, conjuncts(Fact(found[0], holds)))}
    return False


def _unrounded(op: Op) -> Op:
    """Arithmetic on 16-bit floats is traced with a cast to them and a cast back after each op."""
    while isinstance(op, Cast) and isinstance(op.source, Cast) and op.source.dtype in (f16, bf16):
        if op.source.source.dtype != op.dtype:
            break
        op = op.source.source
    return op


def _is_modest(factor: Op, divides: bool) -> bool:
    """Whether it is made of scalars and of numbers that f16 holds, as dropout's is."""

    def is_leaf(x: Op) -> bool:
        return not x.dims or (x.dtype in (i1, i8, u8, f16) and not divides)

    def passes_on(x: Op) -> bool:
        is_scaled = is_call(x, "mul", "div") and not x.operands[1].dims
        return isinstance(x, Cast | Broadcast) or is_call(x, "where") or is_scaled

    return all(is_leaf(x) or passes_on(x) for x in postorder([factor], is_leaf))
