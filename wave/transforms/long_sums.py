"""Keeps accurate the float sums that a loop carries through many iterations.

    for tile in 0..K step 16:            for chunk in 0..K step 512:
        acc = acc + sum(tile)                part = 0
                                             for tile in chunk..chunk + 512 step 16:
                                                 part = part + sum(tile)
                                             acc, lost = add_compensated(acc, lost, part)

The hot loop is unchanged. A total that the body also reads, or rescales as an online softmax does,
cannot start again from zero, so its own additions are compensated instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..ir.core import Op, Program, tree
from ..ir.dtypes import HALVES, f32, f64
from ..ir.launch import ceil_div
from ..ops.elementwise import Broadcast, broadcast, is_call
from ..ops.loop import GetResult, Reduction, add_loop, add_results
from ..ops.mma import Mma
from ..ops.reduce import Contraction
from ..schedule.plan import Plan
from .base import PlannedPass
from .summation import LONGEST_PRODUCT_CHAIN, LONGEST_SUM_CHAIN, add_compensated, is_too_long

# Up to here a matrix instruction's additions lose less than its 16-bit factors already have.
_DEEPEST_NARROW_PRODUCT = 1 << 20
# PyTorch's attention rescales and adds once for each 512 keys, and Wave's tiles are shorter.
_LONGEST_RESCALED_CHAIN = 2048


def shorten_long_sums(program: Program, plan: Plan) -> Program:
    return _Shorten(_Unnest(program, plan).run(), plan).run()


class _Sum(NamedTuple):
    """A float slot that each iteration only adds to, rescales or keeps."""

    path: list[Op]
    """The values from its iter_arg to its yield."""

    can_restart: bool
    """Whether it is never rescaled, and nothing off the path uses a value on it."""

    longest: float
    """The most iterations that may add to one accumulator."""


class _SumPass(PlannedPass[Plan]):
    def trips(self, loop: Reduction) -> int:
        return 1 if loop.is_edge else ceil_div(self.plan.shapes.largest(loop.body.dim or ""), loop.step or 1)

    def long_sums(self, loop: Reduction, trips: int) -> dict[int, _Sum]:
        """By their slots, the sums for which so many iterations are too many."""
        if not is_too_long(trips, LONGEST_SUM_CHAIN):
            return {}
        found = ((i, self._sum(loop, i)) for i, slot in enumerate(loop.iter_args) if slot.dtype in (f32, f64))
        return {i: total for i, total in found if total is not None and is_too_long(trips, total.longest)}

    def _sum(self, loop: Reduction, res_idx: int) -> _Sum | None:
        slot, yields, inside = loop.iter_args[res_idx], [*loop.body.yields], set(loop.body.ops)

        def computing(values: Sequence[Op]) -> list[Op]:
            return tree(values, lambda x: x not in inside or isinstance(x, Contraction))

        yielded = yields.pop(res_idx)
        if slot in tree(yields, lambda x: x not in inside):
            return None  # the other slot may be the user's own compensation
        path, terms, factors = [slot], list[Op](), list[Op]()
        for op in tree([yielded], lambda x: x not in inside):
            on_path, others = [x in path for x in op.operands], [x for x in op.operands if x not in path]
            if not any(on_path):
                continue
            if is_call(op, "add", "sub", "mul", "fma") and sum(on_path) == 1:
                if is_call(op, "sub") and on_path[1]:
                    return None
                if is_call(op, "mul", "fma") and any(on_path[:2]):
                    factors.append(others.pop(0))
                terms += others
            elif not (isinstance(op, Broadcast) or (is_call(op, "where") and on_path == [False, True, True])):
                return None
            path.append(op)
        # Anything else is a recurrence, which is computed as it is written.
        adds_reductions = any(
            isinstance(x, Contraction | GetResult) and x in inside for x in computing(terms)
        )
        if not (adds_reductions and all(map(_is_softmax_decay, factors))):
            return None
        is_read = sum(self.uses[x] for x in path) > 1 + sum(x in path for op in path for x in op.operands)
        # Beside a product, a rescaled sum need be no more accurate than that.
        sources = inside if factors else computing(terms)
        products = (op for op in sources if isinstance(op, Mma) and loop.body.dim in op.contracted)
        limits = (self._longest_beside(op, loop, bool(factors)) for op in products)
        return _Sum(path, not (factors or is_read), min(limits, default=LONGEST_SUM_CHAIN))

    def _longest_beside(self, product: Mma, loop: Reduction, is_rescaled: bool) -> float:
        use, depth = self.plan.matrix_use(product), self.plan.shapes.largest(loop.body.dim or "")
        if use and product.operands[0].dtype in HALVES and depth <= _DEEPEST_NARROW_PRODUCT:
            return math.inf
        if is_rescaled:
            return _LONGEST_RESCALED_CHAIN
        # A matrix instruction adds straight to the slot, several times in each iteration.
        additions = ceil_div(loop.step or 1, use.instruction.shape[2]) if use else 1
        return max(LONGEST_PRODUCT_CHAIN // additions, LONGEST_SUM_CHAIN)

    def zeros_like(self, slot: Op) -> Op:
        return self.filled(0, slot.type)


def _is_softmax_decay(factor: Op) -> bool:
    """As `exp(old_peak - peak)` is. It is exactly 1 in most iterations, so the additions' errors dominate."""
    if is_call(factor, "where"):
        return any(map(_is_softmax_decay, factor.operands[1:]))
    if is_call(factor, "native_exp2"):
        return not is_call(factor.operands[0], "fma")  # `fold_exponents` makes only decays and weights
    return is_call(factor, "exp", "exp2") and is_call(factor.operands[0], "sub")


class _Unnest(_SumPass):
    """A sum that goes on through an inner loop becomes that loop's own sum from zero, and one addition."""

    def __init__(self, program: Program, plan: Plan) -> None:
        super().__init__(program, plan)
        self.starts: dict[tuple[Op, int], Op] = {}

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if isinstance(op, Reduction) and (outer := self.sites[op].loops):
            inits, trips = list(operands[2:]), math.prod(map(self.trips, (*outer, op)))
            inside = set(outer[-1].body.ops)
            for i, total in self.long_sums(op, trips).items():
                sources = tree([op.init_args[i]], lambda x: x not in inside)
                if total.can_restart and not set(sources).isdisjoint(outer[-1].iter_args):
                    self.starts[op, i], inits[i] = inits[i], self.zeros_like(inits[i])
            operands = (*operands[:2], *inits)
        new = super().rewrite(op, operands)
        if isinstance(op, GetResult) and (start := self.starts.get((op.operands[0], op.res_idx))):
            return self.apply("add", start, new)
        return new


class _Shorten(_SumPass):
    def __init__(self, program: Program, plan: Plan) -> None:
        super().__init__(program, plan)
        self.paths: set[Op] = set()
        self.lost: dict[Op, Op] = {}
        """For each old value on a compensated path, what its new value lacks."""

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if op in self.paths:
            total, lost = self._compensated_step(op, operands)
            total, self.lost[op] = (self.builder.add(broadcast(x, op.dims)) for x in (total, lost))
            return total
        if isinstance(op, Reduction) and (sums := self.long_sums(op, self.trips(op))):
            can_restart = all(total.can_restart for total in sums.values())
            return (self._in_chunks if can_restart else self._compensated)(op, operands, sums)
        return super().rewrite(op, operands)

    def _in_chunks(self, loop: Reduction, operands: Sequence[Op], sums: dict[int, _Sum]) -> Op:
        (start, stop, *inits), count = operands, len(loop.init_args)
        trips = int(min(total.longest for total in sums.values()))
        length, chunks = trips * (loop.step or 1), ceil_div(self.trips(loop), trips)
        compensated = list(sums) if is_too_long(chunks, LONGEST_SUM_CHAIN) else []

        def chunk(position: Op, *slots: Op) -> list[Op]:
            end = self.apply("add", position, self.constant(length))
            bounds = self.apply("maximum", start, position), self.apply("minimum", stop, end)
            starts = [self.zeros_like(x) if i in sums else x for i, x in enumerate(slots[:count])]
            results = add_results(self.builder, self.copy_loop(loop, (*bounds, *starts)))
            lost = dict(zip(compensated, slots[count:]))
            for i in sums:
                if i in lost:
                    results[i], lost[i] = add_compensated(self.builder, slots[i], lost[i], results[i])
                else:
                    results[i] = self.apply("add", slots[i], results[i])
            return [*results, *lost.values()]

        inits += [self.zeros_like(inits[i]) for i in compensated]
        return add_loop(self.builder, (start, stop), length, inits, chunk, loop.body.dim)

    def _compensated(self, loop: Reduction, operands: Sequence[Op], sums: dict[int, _Sum]) -> Op:
        count = len(loop.init_args)
        self.paths.update(op for total in sums.values() for op in total.path)

        def body(position: Op, *slots: Op) -> list[Op]:
            self.lost.update(zip((loop.iter_args[i] for i in sums), slots[count:]))
            yields = self.copy_block(loop.body, position, *slots[:count])
            return [*yields, *(self.lost[loop.body.yields[i]] for i in sums)]

        return self.copy_loop(loop, (*operands, *(self.zeros_like(loop.init_args[i]) for i in sums)), body)

    def _compensated_step(self, op: Op, operands: Sequence[Op]) -> tuple[Op, Op]:
        if is_call(op, "where"):
            choices = (self.lost[x] for x in op.operands[1:])
            return self.apply("where", *operands), self.apply("where", operands[0], *choices)
        at = next(i for i, x in enumerate(op.operands) if x in self.paths)
        total, lost, others = operands[at], self.lost[op.operands[at]], [*operands[:at], *operands[at + 1 :]]
        if is_call(op, "mul", "fma") and at < 2:
            factor = others.pop(0)
            # An infinite factor would make NaN of a zero that was lost.
            bounded = self.apply("minimum", factor, self.constant(1, op.dtype))
            total, lost = self.apply("mul", total, factor), self.apply("mul", lost, bounded)
        if not others:
            return total, lost
        term = self.apply("mul", *others) if len(others) == 2 else others[0]
        return add_compensated(
            self.builder, total, lost, self.apply("neg", term) if is_call(op, "sub") else term
        )
