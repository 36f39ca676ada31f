"""The state of a reverse sweep, and the arithmetic on gradients that all of its rules share.

A gradient is kept as a value and the conditions under which it exists. They are applied as late as can be,
so that the gradient of `where(x > 0, sqrt(x), 0)` is 0 for a negative `x`, and not `0 * NaN`. That also puts
a mask right at the product that takes it, where it can become a loop's bounds.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..analysis.patterns import match_pattern
from ..ir.builder import Builder
from ..ir.core import Op, Program, Type, union, without
from ..ir.dtypes import DType, f32, f64, i1, i32
from ..ir.layout import Dim
from ..ops.elementwise import POINTWISE, Broadcast, Cast, Elementwise, broadcast, cast, is_call, unbroadcast
from ..ops.leaves import Constant, Parameter, size
from ..ops.mma import Mma
from ..ops.reduce import reduce
from ..passes.base import Pass
from .activity import exposed_values
from .budget import MemoryBudget
from .terms import Term


class Gradient(NamedTuple):
    """The value may lack dimensions, along which it is then constant."""

    value: Op
    conditions: tuple[Op, ...] = ()

    def only_where(self, *conditions: Op) -> Gradient:
        more = (x for condition in conditions for x in conjuncts(condition))
        return Gradient(self.value, tuple(dict.fromkeys((*self.conditions, *more))))


@dataclass
class Frame:
    """The gradients that have been found in the kernel's body, or in one trip of a loop."""

    own: Collection[Op]
    rows: Sequence[Dim] = ()
    """What the loop carries. A gradient is summed over these only after it, so workgroups can divide them."""
    found: defaultdict[Op, list[Gradient]] = field(default_factory=lambda: defaultdict(list))
    outer: defaultdict[tuple[Op, tuple[Dim, ...]], list[Gradient]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """For values from outside the loop, by the dimensions that are still to be summed too."""


class Sweep(Pass):
    """Old values are the forward's. `new` has the backward's copy of each, and gradients are new values."""

    def __init__(self, program: Program, active: Collection[Op], budget: MemoryBudget) -> None:
        super().__init__(program)
        self.written = set(program.written())
        """The buffers that the backward writes. Its builder keeps their reads in order."""
        self.builder = Builder(self.written, program.location)
        self.add, self.active, self.budget = self.builder.add, active, budget
        self.exposed = exposed_values(program, active)
        self.frames = [Frame(set(program.body.ops))]

    def send(self, target: Op, gradient: Gradient, dims: Sequence[Dim]) -> None:
        """Adds to the target's gradient one that is given over `dims`."""
        if target not in self.active:
            return
        frame = self.frames[-1]
        is_own, extra = target in frame.own, without(dims, target.dims)
        kept = () if is_own else tuple(dim for dim in frame.rows if dim in extra)
        summed = without(extra, kept)
        conditions = self.in_any_term(target, gradient.conditions, summed)
        gradient = self.widened(self.summed(gradient, summed), target.dtype).only_where(*conditions)
        (frame.found[target] if is_own else frame.outer[target, kept]).append(gradient)

    def gradients_of(self, op: Op) -> list[Gradient]:
        """All that has been sent to it."""
        return self.frames[-1].found.pop(op, [])

    def total(self, gradients: Sequence[Gradient]) -> Gradient:
        """The sum exists where any of its terms does."""
        shared = tuple(x for x in gradients[0].conditions if all(x in g.conditions for g in gradients))
        own = [[x for x in g.conditions if x not in shared] for g in gradients]
        terms = (self.masked(g.value, conditions) for g, conditions in zip(gradients, own))
        total = Gradient(functools.reduce(self._plus, terms), shared)
        if not all(own):
            return total
        cases = [self.all(conditions) for conditions in own]
        is_complete = any(is_call(x, "invert") and x.operands[0] in cases for x in cases)
        return total if is_complete else total.only_where(self.fold("or", cases))

    def _plus(self, a: Op, b: Op) -> Op:
        """A scaled product plus a term of its row, as attention's weights get, is one instruction."""
        for scaled, term in (a, b), (b, a):
            if len(term.dims) < len(scaled.dims) and (found := match_pattern(scaled, ("mul", Mma, Op))):
                return self.apply("fma", *found, term)
        return self.apply("add", a, b)

    def summed(self, gradient: Gradient, dims: Sequence[Dim]) -> Gradient:
        if not dims:
            return gradient
        inner = [x for x in gradient.conditions if not set(dims).isdisjoint(x.dims)]
        value, factors = self.factored(gradient.value, self.moves_out_of(dims, inner))
        total = self.add(reduce("add", self.spread(self.masked(value, inner), dims), dims))
        outer = tuple(x for x in gradient.conditions if x not in inner)
        return Gradient(self.scaled(total, factors, dims), outer)

    def scaled(self, total: Op, factors: Sequence[Op], dims: Sequence[Dim]) -> Op:
        """A sum over `dims` times the factors that left it. An empty sum is 0 whatever they are."""
        guarded = (x if _is_finite_number(x) else self.unless_empty(x, dims) for x in factors)
        return self.fold("mul", [total, *guarded])

    def unless_empty(self, value: Op, dims: Sequence[Dim]) -> Op:
        return self.masked(value, [(self.term(self.add(size(dim))) > 0).op for dim in dims])

    def in_any_term(self, target: Op, conditions: Sequence[Op], dims: Sequence[Dim]) -> list[Op]:
        """Where a sum over `dims` has a term at all, if that matters to the target whose gradient it is."""
        inner = [x for x in conditions if not set(dims).isdisjoint(x.dims)]
        return [self.any(self.all(inner), dims)] if inner and target in self.exposed else []

    def any(self, condition: Op, dims: Sequence[Dim]) -> Op:
        own = [dim for dim in dims if dim in condition.dims]
        return (self.term(self.add(reduce("maximum", self.add(cast(condition, i32)), own))) > 0).op

    @staticmethod
    def moves_out_of(dims: Sequence[Dim], conditions: Collection[Op]) -> Callable[[Op], bool]:
        """Which factors may leave a sum. With every term masked, 1 / count would turn its 0 into NaN."""
        if conditions:
            return lambda factor: not factor.dims and _is_finite(factor)
        return lambda factor: set(dims).isdisjoint(factor.dims)

    def factored(self, value: Op, is_wanted: Callable[[Op], bool]) -> tuple[Op, list[Op]]:
        """What is left of a product without the wanted factors, and those. A divisor gives its reciprocal."""
        if not (isinstance(value, Elementwise) and is_call(value, "mul", "div", "neg")) or is_wanted(value):
            return value, []
        first, *others = value.operands
        last = self.term(others[0]).call("reciprocal").op if is_call(value, "div") else value.operands[-1]
        if others and is_wanted(last):
            rest, factors = self.factored(first, is_wanted)
            return rest, [*factors, last]
        if is_call(value, "mul") and is_wanted(first):
            rest, factors = self.factored(others[0], is_wanted)
            return rest, [first, *factors]
        parts = [self.factored(x, is_wanted) for x in value.operands[: 1 + is_call(value, "mul")]]
        if not any(factors for _, factors in parts):
            return value, []
        operands = [*(rest for rest, _ in parts), *value.operands[len(parts) :]]
        return self.apply(value.function, *operands), [x for _, factors in parts for x in factors]

    def without_division(self, value: Op) -> Op:
        """A large value's divisor for a whole row becomes a factor, which costs the innermost loop less."""
        if not is_call(value, "div") or self.budget.fits(value.dims):
            return value
        dividend, divisor = value.operands
        is_per_row = len(divisor.dims) < len(dividend.dims)
        return self.apply("mul", dividend, self.apply("reciprocal", divisor)) if is_per_row else value

    def dense(self, gradient: Gradient, dims: Sequence[Dim]) -> Op:
        """The gradient as one value over exactly these dimensions, with zeros where it does not exist."""
        return self.add(broadcast(self.masked(*gradient), dims))

    def masked(self, value: Op, conditions: Sequence[Op]) -> Op:
        return self.apply("where", self.all(conditions), value, self.constant(0, value.dtype))

    def spread(self, value: Op, dims: Sequence[Dim]) -> Op:
        return self.add(broadcast(value, union(value.dims, dims)))

    def widened(self, gradient: Gradient, dtype: DType) -> Gradient:
        return gradient._replace(value=self.converted(gradient.value, wide(dtype)))

    def converted(self, value: Op, dtype: DType) -> Op:
        """A value that was widened from `dtype` is taken as it was."""
        is_widened = isinstance(value, Cast) and dtype.itemsize < value.dtype.itemsize
        return (
            value.operands[0]
            if is_widened and value.operands[0].dtype == dtype
            else self.add(cast(value, dtype))
        )

    def zeros(self, dims: Sequence[Dim], dtype: DType) -> Op:
        return self.filled(0, Type(tuple(dims), dtype))

    def all(self, conditions: Iterable[Op]) -> Op:
        return self.fold("and", [self.constant(True, i1), *conditions])

    def fold(self, function: str, values: Iterable[Op]) -> Op:
        return functools.reduce(functools.partial(self.apply, function), values)

    def term(self, value: Op) -> Term:
        return Term(self.add, value)

    def is_within(self, position: Op, dim: Dim) -> Op:
        return ((self.term(position) >= 0) & (self.term(position) < self.term(self.add(size(dim))))).op


def wide(dtype: DType) -> DType:
    """What the gradient of such a value is kept in. It is rounded only for a product, and at the end."""
    return f64 if dtype == f64 else f32


def _is_finite_number(op: Op) -> bool:
    return isinstance(op, Constant) and math.isfinite(op.value)


def _is_finite(op: Op) -> bool:
    """A caller's number is taken to be, and so is a function of sizes, such as attention's scale."""
    if isinstance(op, Cast | Broadcast) or is_call(op, "mul", "neg", "where"):
        return all(map(_is_finite, op.operands))
    if isinstance(op, Parameter) or not op.dtype.is_floating_point:
        return True
    return _is_of_sizes(op)


def _is_of_sizes(op: Op) -> bool:
    if isinstance(op, POINTWISE):
        return all(map(_is_of_sizes, op.operands))
    return _is_finite_number(op) or (isinstance(op, Parameter) and op.source.kind == "size")


def conjuncts(condition: Op) -> list[Op]:
    condition = unbroadcast(condition)
    if found := match_pattern(condition, ("invert", ("invert", Op))):
        return conjuncts(found[0])
    if is_call(condition, "and"):
        return [x for operand in condition.operands for x in conjuncts(operand)]
    return [] if isinstance(condition, Constant) and condition.value else [condition]
