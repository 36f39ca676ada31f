"""Takes out of a trace what a backward need not know: loops without `step=`, and per-row bounds.

A loop without a step means the same as one trip over its whole dimension, so its body takes its place.
Bounds become masks on what they limit:

    for tile in 0..index(M) + 1:          total = where(0 < index(M) + 1, init + sum(where(live, x, 0)), init)
        total = total + sum(x)            with live = index(N) < index(M) + 1

A loop with a step stays, and so do its bounds if they are scalars.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ..analysis.dependents import dependents
from ..ir.core import Op, Program, Type, union, without
from ..ir.dtypes import Number, i1
from ..ir.layout import Dim
from ..ops.elementwise import Cast, broadcast, cast, is_call
from ..ops.indexed import Gather, Reshape, Scatter
from ..ops.leaves import constant_value, index, size
from ..ops.loop import GetResult, Reduction, add_results
from ..ops.memory import Write
from ..ops.mma import Mma
from ..ops.reduce import Contraction, combining_function, identity
from ..passes.base import Pass
from ..passes.reshapes import as_take


class Flattened(NamedTuple):
    program: Program
    values: dict[Op, Op]
    """For each value of the trace, the one that stands for it."""
    results: dict[tuple[Op, int], list[Op]]
    """For a loop of the trace and a `res_idx`, the values that equal that result wherever they matter."""
    nonempty: set[Op]
    """The conditions that tell whether a row's bounds hold any position."""
    extremes: dict[Op, tuple[Op, Op]]
    """For each atomic maximum or minimum of floats, reads of its elements before and after it."""


def flatten(trace: Program) -> Flattened:
    flattening = _Flatten(trace)
    return Flattened(
        flattening.run(), flattening.new, flattening.results, flattening.nonempty, flattening.extremes
    )


class _Bounds(NamedTuple):
    dim: Dim
    rows: tuple[Dim, ...]
    limits: list[Op]
    """A position is within the bounds where all of these hold."""
    row_is_live: Op


class _Flatten(Pass):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.open: list[_Bounds] = []
        self.results: dict[tuple[Op, int], list[Op]] = {}
        self.nonempty: set[Op] = set()
        self.extremes: dict[Op, tuple[Op, Op]] = {}

    def rewrite(self, op: Op) -> Op:
        match op:
            case GetResult():
                return self.results[op.source, op.res_idx][0]
            case Reduction(step=None):
                return self._one_trip(op)
            case Reduction():
                return self._stepped(op)
            case Reshape() if self._makes_a_stepped_dim(op):
                return as_take(self, op)  # a tile of its gradient could not be reshaped back
            case Contraction():
                return self._contraction(op)
            case Scatter(atomic="maximum" | "minimum") if op.buffer.dtype.is_floating_point:
                before, new, after = (
                    self._seen_by(op),
                    self.copy(op, mask=self._write_mask(op)),
                    self._seen_by(op),
                )
                self.extremes[new] = before, after
                return new
            case Write():
                return self.copy(op, mask=self._write_mask(op))
        return self.copy(op)

    def _makes_a_stepped_dim(self, op: Reshape) -> bool:
        made = without(op.dims, op.source.dims)
        return any(loop.step is not None and loop.body.dim in made for loop in self.sites[op].loops)

    def _one_trip(self, loop: Reduction) -> Op:
        zero, inits = self.constant(0), [self.new[x] for x in loop.init_args]
        if loop.covers_dim:
            results = yields = self.copy_block(loop.body, zero, *inits)
        else:
            bounds = self._bounds(loop, zero, self.add(size(loop.body.dim or "")))
            self.nonempty.add(bounds.row_is_live)
            results = self._masked_body(loop, bounds, zero, inits)
            yields = [self.new[x] for x in loop.body.yields]
        # A yield that folds the tile is only used where the row has positions, and there it is the result.
        folding = dependents(
            loop.body, lambda x: isinstance(x, Contraction) and loop.body.dim in x.contracted
        )
        for res_idx, (result, old, new) in enumerate(zip(results, loop.body.yields, yields)):
            self.results[loop, res_idx] = [result, new] if old in folding else [result]
        return zero

    def _stepped(self, loop: Reduction) -> Op:
        whole = self.add(size(loop.body.dim or ""))

        def body(position: Op, *iter_args: Op) -> list[Op]:
            end = self.apply("minimum", self.apply("add", position, self.constant(loop.step or 1)), whole)
            return self._masked_body(loop, self._bounds(loop, position, end), position, iter_args)

        new = self.copy_region(loop, body, start=self.constant(0), stop=whole) if loop.bound_dims else None
        new = new or self.copy(loop)
        self.results.update(((loop, i), [x]) for i, x in enumerate(add_results(self.builder, new)))
        return new

    def _bounds(self, loop: Reduction, first: Op, end: Op) -> _Bounds:
        """For the trip that takes the positions from `first` to `end`."""
        dim, (start, stop) = loop.body.dim or "", self.on_new_operands(loop).controls
        position = self.add(index(dim))
        limits = [self.apply("le", x, position) for x in _terms(start, "maximum") if constant_value(x) != 0]
        limits += (self.apply("lt", position, x) for x in _terms(stop, "minimum"))
        is_live = self.apply("lt", self.apply("maximum", start, first), self.apply("minimum", stop, end))
        return _Bounds(dim, loop.bound_dims, limits, is_live)

    def _masked_body(self, loop: Reduction, bounds: _Bounds, position: Op, carried: Sequence[Op]) -> list[Op]:
        self.open.append(bounds)
        yields = self.copy_block(loop.body, position, *carried)
        self.open.pop()
        kept = (self.apply("where", bounds.row_is_live, new, old) for new, old in zip(yields, carried))
        return [self.add(broadcast(value, old.dims)) for value, old in zip(kept, carried)]

    def _contraction(self, op: Contraction) -> Op:
        """One operand takes all the limits. A product's other one takes those that add no dimension to it."""
        operands, neutral = [self.new[x] for x in op.inputs], identity(combining_function(op), op.dtype)
        for bounds in self.open:
            having = [i for i, x in enumerate(op.inputs) if bounds.dim in x.dims]
            if having and set(op.contracted) & {bounds.dim, *bounds.rows}:
                widest = min(having, key=lambda i: len(without(bounds.rows, operands[i].dims)))
                for i in having:
                    own = [x for x in bounds.limits if not without(x.dims, operands[i].dims)]
                    operands[i] = self._masked(operands[i], bounds.limits if i == widest else own, neutral)
        assert isinstance(op, Mma) or len(operands) == 1
        return self.copy(op, operands=tuple(operands))

    def _masked(self, x: Op, limits: Sequence[Op], neutral: Number) -> Op:
        if isinstance(x, Cast) and neutral == 0:
            return self.add(cast(self._masked(x.source, limits, neutral), x.dtype))
        return self.apply("where", self._all(limits), x, self.constant(neutral, x.dtype))

    def _seen_by(self, op: Scatter) -> Op:
        """What the elements that an atomic reaches hold now."""
        at, zero = self.on_new_operands(op).positions, self.constant(0)
        checks = [self.apply("ge", x, zero) for x in at.values()]
        checks += (self.apply("lt", x, self.add(size(dim))) for dim, x in at.items())
        type = Type(op.indexing.reach(at), op.buffer.dtype)
        return self.add(Gather(type, (self._all(checks), *at.values()), op.buffer, op.indexing))

    def _write_mask(self, op: Write) -> Op:
        conditions = [self.new[op.mask]]
        for bounds in self.open:
            conditions += bounds.limits if bounds.dim in op.space else [bounds.row_is_live]
        mask = self._all(conditions)
        return self.add(broadcast(mask, union(mask.dims, *(bounds.rows for bounds in self.open))))

    def _all(self, conditions: Sequence[Op]) -> Op:
        return functools.reduce(functools.partial(self.apply, "and"), conditions, self.constant(True, i1))


def _terms(bound: Op, function: str) -> list[Op]:
    """`stop = minimum(a, b)` is two limits, of which one may have fewer dimensions."""
    if not is_call(bound, function):
        return [bound]
    return [term for operand in bound.operands for term in _terms(operand, function)]
