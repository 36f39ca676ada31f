"""Folds the scalar factors around `exp(product * scale - peak)` into one multiply-add for each element.

It becomes `native_exp2(fma(product, scale * log2(e), -peak * log2(e)))`, and the maximum that gives the peak
is taken before the scaling.
"""

from __future__ import annotations

import math
import struct
from functools import cached_property, partial, reduce

import torch

from ....analysis.patterns import match_pattern
from ....ir.core import Op, Program, RegionOp
from ....ir.dtypes import HALVES, STORAGE_ONLY, f32, u32
from ....ir.shapes import Shapes
from ....ops.elementwise import POINTWISE, bitcast, broadcast, cast, is_call
from ....ops.loop import GetResult
from ....ops.mma import Mma
from ....ops.reduce import Reduce
from ....passes.base import Pass
from ....passes.canonicalize import remove_dead_code
from ....passes.specialize import static_value

_COARSE = 2.0**24  # from here on, neighbouring floats are at least 2 apart
_LEAST_FACTOR = 2.0**-20  # times the least base, it is still a normal number
_EXPONENT_BITS = 0xFF << 23
_EXP_OF_DIFFERENCE = "exp", ("sub", Op, Op)


def fold_exponents(program: Program, shapes: Shapes) -> Program:
    return remove_dead_code(_Fold(program, shapes).run())


class _Fold(Pass):
    """The pass rounds `peak * log2(e)`, so it keeps to scores from 16-bit products, which are no more exact.

    That scales a row's weights alike. So that the error cancels, whatever else is measured from the peak
    rounds it the same way: the factor that rescales earlier tiles, and the weights of a backward pass.
    """

    def __init__(self, program: Program, shapes: Shapes) -> None:
        super().__init__(program)
        self.shapes = shapes
        scores = from_narrow_products(program)
        self.compared = {x for op in self.sites if _is_maximum(op) for x in op.operands}
        """The values of which a maximum is taken."""
        pairs = filter(None, (match_pattern(op, _EXP_OF_DIFFERENCE) for op in self.sites))
        self.weighed = [(x, peak) for x, peak in pairs if x in scores and set(peak.dims) < set(x.dims)]
        """Scores, each with the peak that is taken from it before `exp`."""
        wanted = scores & (self.compared | {score for score, _ in self.weighed})
        self.scaled = {op for op in wanted if is_call(op, "mul") and self._can_factor(op)}
        self.factors: dict[Op, tuple[Op, Op]] = {}
        """For each of `scaled`, a new value and its factor. If it is compared, that is positive."""

    def rewrite(self, op: Op) -> Op:
        if op in self.scaled:
            self.factors[op] = self._factors(op)
            return self.apply("mul", *self.factors[op])
        if isinstance(op, Reduce) and _is_maximum(op) and op.source in self.scaled:
            x, factor = self.factors[op.source]
            return self.apply("mul", self.copy(op, source=x), factor)
        if found := match_pattern(op, _EXP_OF_DIFFERENCE):
            x, peak = found
            if (x, peak) in self.weighed:
                return self.add(broadcast(self._weight(x, peak), op.dims))
            score = next((score for score, its_peak in self.weighed if its_peak is peak), None)
            if score is not None and x in self.carried:
                return self.add(broadcast(self._decay(x, score, peak), op.dims))
        return self.copy(op)

    @cached_property
    def carried(self) -> set[Op]:
        return {x for loop in self.sites if isinstance(loop, RegionOp) for x in loop.iter_args}

    def _can_factor(self, score: Op) -> bool:
        x, factor = _widest_first(score)
        if self._static_factor(score) is not None:
            return True
        return not factor.dims and (score not in self.compared or self._steady_operand(x) is not None)

    def _static_factor(self, score: Op) -> float | None:
        value = static_value(_widest_first(score)[1], self.shapes)
        return value if value is not None and _LEAST_FACTOR < value < _COARSE else None

    def _steady_operand(self, x: Op) -> Op | None:
        """The factor of `x` that is the same in every iteration, if `x` is a product with one use."""
        if not (isinstance(x, Mma) and self.uses[x] == 1):
            return None
        innermost = set(self.sites[x].looped[-1:])
        return next((operand for operand in x.operands if innermost.isdisjoint(operand.dims)), None)

    def _factors(self, score: Op) -> tuple[Op, Op]:
        x, factor = _widest_first(score)
        if (value := self._static_factor(score)) is not None:
            return self.new[x], self.constant(value, f32)
        if score not in self.compared or (steady := self._steady_operand(x)) is None:
            return self.new[x], self.new[factor]
        # Its sign comes with the call, and goes to the steady operand.
        sign, size = self._sign_and_size(self.new[factor])
        signed = self.apply("mul", self.add(cast(self.new[steady], f32)), sign)
        operands = [self.new[operand] for operand in x.operands]
        operands[x.operands.index(steady)] = self.add(cast(signed, steady.dtype))
        return self.add(x.replace(operands=tuple(operands))), size

    def _sign_and_size(self, factor: Op) -> tuple[Op, Op]:
        """The size is never zero, or a masked score would become NaN. The sign is, in its place."""
        zero, one, minus_one, least = (self.constant(x, f32) for x in (0, 1, -1, torch.finfo(f32).tiny))
        size = self.apply("abs", factor)
        vanishes = self.apply("lt", size, least)
        sign = self.apply("where", self.apply("lt", factor, zero), minus_one, one)
        return self.apply("where", vanishes, zero, sign), self.apply("where", vanishes, one, size)

    def _weight(self, score: Op, peak: Op) -> Op:
        x, factor = self.factors.get(score) or (self.new[score], self.constant(1, f32))
        multiplier, shift = (self._times_base(score, peak, y) for y in (factor, self.new[peak]))
        return self.apply("native_exp2", self.apply("fma", x, multiplier, self.apply("neg", shift)))

    def _decay(self, earlier_peak: Op, score: Op, peak: Op) -> Op:
        return self.apply(
            "native_exp2", self._times_base(score, peak, self.new[earlier_peak], self.new[peak])
        )

    def _times_base(self, score: Op, peak: Op, *terms: Op) -> Op:
        """The first term less the others, each rounded after it is multiplied by the base for this peak."""

        def difference(base: Op | None) -> Op:
            scaled = (x if base is None else self.apply("mul", x, base) for x in terms)
            return reduce(partial(self.apply, "sub"), scaled)

        if score in self.scaled and math.frexp(self._static_factor(score) or 0)[0] != 0.5:
            return difference(self._shrinking_base(self.new[peak]))
        # Where the peak is too large to be scaled, a score is equal to it or far away, in either base.
        log2_e, coarse = (self.constant(value, f32) for value in (1 / math.log(2), _COARSE))
        is_fine = self.apply("lt", self.apply("abs", self.new[peak]), coarse)
        return self.apply("where", is_fine, difference(log2_e), difference(None))

    def _shrinking_base(self, peak: Op) -> Op:
        """log2(e), or the power of two that brings a larger peak down to the binade of `_COARSE`.

        The peak is a rounded product and the multiply-add's is not, so at the peak itself they differ by
        up to half an ulp. Left at full size, that would overflow `exp2`, or make all of a row's weights zero.
        """
        add = self.add
        exponent = self.apply("and", add(bitcast(peak, u32)), self.constant(_EXPONENT_BITS, u32))
        power = self.apply("sub", self.constant(_bits(_COARSE) + _bits(1), u32), exponent)
        return add(bitcast(self.apply("minimum", power, self.constant(_bits(1 / math.log(2)), u32)), f32))


def from_narrow_products(program: Program, through_loops: bool = False) -> set[Op]:
    """The results of 8- and 16-bit float products, and what follows from them element by element."""
    scores: set[Op] = set()
    for op in program.body.walk():
        is_product = isinstance(op, Mma) and all(x.dtype in (*HALVES, *STORAGE_ONLY) for x in op.operands)
        if through_loops and isinstance(op, GetResult):
            is_product = op.source.body.yields[op.res_idx] in scores
        if (is_product or (isinstance(op, POINTWISE) and scores & {*op.operands})) and op.dtype == f32:
            scores.add(op)
    return scores


def _widest_first(product: Op) -> list[Op]:
    return sorted(product.operands, key=lambda x: -len(x.dims))


def _bits(x: float) -> int:
    return int.from_bytes(struct.pack("<f", x), "little")


def _is_maximum(op: Op) -> bool:
    return isinstance(op, Reduce) and op.function == "maximum"
