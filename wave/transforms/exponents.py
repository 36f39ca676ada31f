"""Folds the scalar factors around `exp(product * scale - peak)` into one multiply-add for each element."""

from __future__ import annotations

import math
import struct

import torch

from ..ir.core import Op, Program, tree
from ..ir.dtypes import HALVES, f32, u32
from ..ir.shapes import Shapes
from ..ops.elementwise import (
    POINTWISE,
    bitcast,
    broadcast,
    cast,
    is_call,
)
from ..ops.leaves import Parameter, constant_value
from ..ops.mma import Mma
from ..ops.reduce import Reduce
from ..tracing.size_rules import evaluate, is_computable
from .base import Pass

_COARSE = 2.0**24  # from here on, neighbouring floats are at least 2 apart
_LEAST_FACTOR = 2.0**-20  # times the least base, it is still a normal number
_EXPONENT_BITS = 0xFF << 23


def fold_exponents(program: Program, shapes: Shapes) -> Program:
    return _Fold(program, shapes).run()


class _Fold(Pass):
    """It rounds `peak * log2(e)`, so it keeps to scores from 16-bit products, which are no more exact."""

    def __init__(self, program: Program, shapes: Shapes) -> None:
        super().__init__(program)
        self.shapes = shapes
        self.compared = {op.operands[0] for op in self.sites if _is_maximum(op)}
        self.scores: set[Op] = set()
        self.factors: dict[Op, tuple[Op, Op]] = {}
        """Scores as a value and a factor that keeps its order."""

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if _is_maximum(op) and operands[0] in self.factors:
            x, factor = self.factors[operands[0]]
            return self.apply("mul", self.builder.add(op.replace(operands=(x,))), factor)
        if is_call(op, "exp") and is_call(operands[0], "sub"):
            score, peak = operands[0].operands
            if score in self.scores and set(peak.dims) < set(score.dims):
                return self.builder.add(broadcast(self._exp(score, peak), op.dims))
        new = super().rewrite(op, operands)
        is_product = isinstance(op, Mma) and all(x.dtype in HALVES for x in op.operands)
        if new.dtype == f32 and (is_product or (isinstance(op, POINTWISE) and self.scores & {*operands})):
            self.scores.add(new)
            if is_call(op, "mul") and op in self.compared:
                factors = self._factors(*sorted(op.operands, key=lambda x: -len(x.dims)))
                if factors is not None:
                    new = self.apply("mul", *factors)
                    self.scores.add(new)
                    self.factors[new] = factors
        return new

    def _factors(self, x: Op, factor: Op) -> tuple[Op, Op] | None:
        value = _static_value(factor, self.shapes)
        if value is not None and _LEAST_FACTOR < value < _COARSE:
            return self.new[x], self.constant(value, f32)
        if not factor.dims and isinstance(x, Mma) and self.uses[x] == 1 and (looped := self.sites[x].looped):
            # Its sign comes with the call, and goes to the operand that is the same in every trip.
            steady = next((operand for operand in x.operands if looped[-1] not in operand.dims), None)
            if steady is not None:
                sign, size = self._sign_and_size(self.new[factor])
                signed = self.apply("mul", self.builder.add(cast(self.new[steady], f32)), sign)
                operands = [self.new[operand] for operand in x.operands]
                operands[x.operands.index(steady)] = self.builder.add(cast(signed, steady.dtype))
                return self.builder.add(x.replace(operands=tuple(operands))), size
        return None

    def _sign_and_size(self, factor: Op) -> tuple[Op, Op]:
        """The size is never zero, or a masked score would become NaN. The sign is, in its place."""
        zero, one, minus_one, least = (self.constant(x, f32) for x in (0, 1, -1, torch.finfo(f32).tiny))
        size = self.apply("abs", factor)
        vanishes = self.apply("lt", size, least)
        sign = self.apply("where", self.apply("lt", factor, zero), minus_one, one)
        return self.apply("where", vanishes, zero, sign), self.apply("where", vanishes, one, size)

    def _exp(self, score: Op, peak: Op) -> Op:
        x, factor = self.factors.get(score, (score, None))
        is_exact = factor is None or math.frexp(constant_value(factor) or 0)[0] == 0.5
        base = self._base(peak) if is_exact else self._shrinking_base(peak)
        slope = base if factor is None else self.apply("mul", base, factor)
        shift = self.apply("neg", self.apply("mul", peak, base))
        return self.apply("exp2", self.apply("fma", x, slope, shift))

    def _base(self, peak: Op) -> Op:
        """Where the peak is too large to be scaled, a score is equal to it or far away, in either base."""
        one, log2_e, coarse = (self.constant(x, f32) for x in (1, 1 / math.log(2), _COARSE))
        return self.apply("where", self.apply("lt", self.apply("abs", peak), coarse), log2_e, one)

    def _shrinking_base(self, peak: Op) -> Op:
        """log2(e), or the power of two that brings a larger peak down to the binade of `_COARSE`.

        The peak is a rounded product and the multiply-add's is not, so at the peak itself they differ by
        up to half an ulp. Left at full size, that would overflow `exp2`, or make all of a row's weights zero.
        """
        add = self.builder.add
        exponent = self.apply("and", add(bitcast(peak, u32)), self.constant(_EXPONENT_BITS, u32))
        power = self.apply("sub", self.constant(_bits(_COARSE) + _bits(1), u32), exponent)
        return add(bitcast(self.apply("minimum", power, self.constant(_bits(1 / math.log(2)), u32)), f32))


def _bits(x: float) -> int:
    return int.from_bytes(struct.pack("<f", x), "little")


def _is_maximum(op: Op) -> bool:
    return isinstance(op, Reduce) and op.function == "maximum"


def _static_value(scalar: Op, shapes: Shapes) -> float | None:
    """If it follows from constants and static sizes."""
    if not is_computable(scalar):
        return None
    sources = (op.source for op in tree([scalar], lambda _: False) if isinstance(op, Parameter))
    if any(source.kind != "size" or source.name in shapes.dynamic for source in sources):
        return None
    return float(evaluate(scalar, shapes.sizes, {}))
