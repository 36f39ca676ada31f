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

from ..analysis.patterns import choices, match_pattern
from ..ir.core import Op, Program, postorder
from ..ir.dtypes import f32, f64
from ..ir.launch import ceil_div
from ..ops.elementwise import Broadcast, broadcast, is_call
from ..ops.loop import GetResult, Reduction, add_loop, add_results
from ..ops.mma import Mma
from ..ops.reduce import Contraction
from ..ops.summation import LONGEST_SUM_CHAIN, add_compensated, is_too_long
from ..schedule.plan import Plan
from .base import PlannedPass


def shorten_long_sums(program: Program, plan: Plan) -> Program:
    return _Shorten(_Unnest(program, plan).run(), plan).run()


class _Sum(NamedTuple):
    """A float iter_arg that each iteration only adds to, rescales or keeps."""

    path: list[Op]
    """The values from its iter_arg to its yield."""

    can_restart: bool
    """Whether it is never rescaled, and nothing off the path uses a value on it."""

    longest: float
    """The most iterations that may add to one accumulator."""


class _SumPass(PlannedPass[Plan]):
    def iterations(self, loop: Reduction) -> int:
        return (
            1
            if loop.runs_at_most_once
            else ceil_div(self.plan.shapes.largest(loop.body.dim or ""), loop.step or 1)
        )

    def long_sums(self, loop: Reduction, iterations: int) -> dict[int, _Sum]:
        """By `res_idx`, the sums for which so many iterations are too many."""
        if not is_too_long(iterations, LONGEST_SUM_CHAIN):
            return {}
        found = (
            (i, self._sum(loop, i))
            for i, iter_arg in enumerate(loop.iter_args)
            if iter_arg.dtype in (f32, f64)
        )
        return {
            i: total for i, total in found if total is not None and is_too_long(iterations, total.longest)
        }

    def _sum(self, loop: Reduction, res_idx: int) -> _Sum | None:
        iter_arg, yields, inside = loop.iter_args[res_idx], [*loop.body.yields], set(loop.body.ops)

        def computing(values: Sequence[Op]) -> list[Op]:
            return postorder(values, lambda x: x not in inside or isinstance(x, Contraction))

        yielded = yields.pop(res_idx)
        if iter_arg in postorder(yields, lambda x: x not in inside):
            return None  # the other iter_arg may be the user's own compensation
        path, terms, factors = [iter_arg], list[Op](), list[Op]()
        for op in postorder([yielded], lambda x: x not in inside):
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
        if not (adds_reductions and all(any(map(_is_softmax_decay, choices(x))) for x in factors)):
            return None
        is_read = sum(self.uses[x] for x in path) > 1 + sum(x in path for op in path for x in op.operands)
        # Beside a product, a rescaled sum need be no more accurate than that.
        sources = inside if factors else computing(terms)
        products = (op for op in sources if isinstance(op, Mma) and loop.body.dim in op.contracted)
        limits = (self.plan.longest_product_sum(op, loop, bool(factors)) for op in products)
        return _Sum(path, not (factors or is_read), min(limits, default=LONGEST_SUM_CHAIN))

    def zeros_like(self, iter_arg: Op) -> Op:
        return self.filled(0, iter_arg.type)


def _is_softmax_decay(factor: Op) -> bool:
    """Whether the factor is like `exp(old_peak - peak)`: exactly 1 in most iterations."""
    # A GPU's `fold_exponents` makes only decays and weights, and a weight's exponent is an fma.
    is_folded = match_pattern(factor, ("native_exp2", lambda x: not is_call(x, "fma")))
    return bool(is_folded) or any(match_pattern(factor, (exp, ("sub", Op, Op))) for exp in ("exp", "exp2"))


class _Unnest(_SumPass):
    """A sum that goes on through an inner loop becomes that loop's own sum from zero, and one addition."""

    def __init__(self, program: Program, plan: Plan) -> None:
        super().__init__(program, plan)
        self.starts: dict[tuple[Op, int], Op] = {}

    def rewrite(self, op: Op) -> Op:
        if isinstance(op, Reduction) and (outer := self.sites[op].loops):
            inits, iterations = (
                [self.new[x] for x in op.init_args],
                math.prod(map(self.iterations, (*outer, op))),
            )
            inside = set(outer[-1].body.ops)
            for i, total in self.long_sums(op, iterations).items():
                sources = postorder([op.init_args[i]], lambda x: x not in inside)
                if total.can_restart and not set(sources).isdisjoint(outer[-1].iter_args):
                    self.starts[op, i], inits[i] = inits[i], self.zeros_like(inits[i])
            return self.copy(op, init_args=inits)
        new = self.copy(op)
        if isinstance(op, GetResult) and (start := self.starts.get((op.source, op.res_idx))):
            return self.apply("add", start, new)
        return new


class _Shorten(_SumPass):
    def __init__(self, program: Program, plan: Plan) -> None:
        super().__init__(program, plan)
        self.paths: set[Op] = set()
        self.lost: dict[Op, Op] = {}
        """For each old value on a compensated path, what its new value lacks."""

    def rewrite(self, op: Op) -> Op:
        if op in self.paths:
            total, lost = self._compensated_step(op)
            total, self.lost[op] = (self.add(broadcast(x, op.dims)) for x in (total, lost))
            return total
        if isinstance(op, Reduction) and (sums := self.long_sums(op, self.iterations(op))):
            # An early exit would leave only its own chunk.
            can_restart = all(total.can_restart for total in sums.values()) and not op.early_exit
            return (self._in_chunks if can_restart else self._compensated)(op, sums)
        return self.copy(op)

    def _in_chunks(self, loop: Reduction, sums: dict[int, _Sum]) -> Op:
        new, count = self.on_new_operands(loop), len(loop.init_args)
        iterations = int(min(total.longest for total in sums.values()))
        length, chunks = iterations * (loop.step or 1), ceil_div(self.iterations(loop), iterations)
        compensated = list(sums) if is_too_long(chunks, LONGEST_SUM_CHAIN) else []

        def chunk(position: Op, *carried: Op) -> list[Op]:
            end = self.apply("add", position, self.constant(length))
            start, stop = self.apply("maximum", new.start, position), self.apply("minimum", new.stop, end)
            starts = [self.zeros_like(x) if i in sums else x for i, x in enumerate(carried[:count])]
            results = add_results(self.builder, self.copy(loop, start=start, stop=stop, init_args=starts))
            lost = dict(zip(compensated, carried[count:]))
            for i in sums:
                if i in lost:
                    results[i], lost[i] = add_compensated(self.builder, carried[i], lost[i], results[i])
                else:
                    results[i] = self.apply("add", carried[i], results[i])
            return [*results, *lost.values()]

        inits = [*new.init_args, *(self.zeros_like(new.init_args[i]) for i in compensated)]
        return add_loop(self.builder, new.controls, length, inits, chunk, loop.body.dim, loop.reverse)

    def _compensated(self, loop: Reduction, sums: dict[int, _Sum]) -> Op:
        count = len(loop.init_args)
        self.paths.update(op for total in sums.values() for op in total.path)

        def body(position: Op, *carried: Op) -> list[Op]:
            self.lost.update(zip((loop.iter_args[i] for i in sums), carried[count:]))
            yields = self.copy_block(loop.body, position, *carried[:count])
            return [*yields, *(self.lost[loop.body.yields[i]] for i in sums)]

        inits = [*self.on_new_operands(loop).init_args, *(self.zeros_like(loop.init_args[i]) for i in sums)]
        return self.copy_region(loop, body, init_args=inits)

    def _compensated_step(self, op: Op) -> tuple[Op, Op]:
        operands = self.on_new_operands(op).operands
        if is_call(op, "where"):
            condition, *branches = op.operands
            losses = (self.lost[x] for x in branches)
            return self.apply("where", *operands), self.apply("where", self.new[condition], *losses)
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
