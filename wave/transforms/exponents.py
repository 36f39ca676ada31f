"""Folds the scalar factors around `exp(product * scale - peak)` into one multiply-add for each element."""

from __future__ import annotations

import math
import struct

import torch

from ..ir.core import Op, Program, tree, uses
from ..ir.dtypes import HALVES, f32, u32
from ..ir.rewrite import Rewriter
from ..ir.shapes import Shapes
from ..ops.elementwise import (
    FUNCTIONS,
    POINTWISE,
    Cast,
    Elementwise,
    bitcast,
    broadcast,
    cast,
    elementwise,
    is_call,
)
from ..ops.leaves import Parameter, constant, constant_value
from ..ops.mma import Mma
from ..ops.reduce import Reduce
from ..schedule.workload import sites

_COARSE = 2.0**24  # from here on, neighbouring floats are at least 2 apart
_LEAST_FACTOR = 2.0**-20  # times the least base, it is still a normal number
_EXPONENT_BITS = 0xFF << 23


def fold_exponents(program: Program, shapes: Shapes) -> Program:
    return _Fold(program, shapes).run()


class _Fold(Rewriter):
    """It rounds `peak * log2(e)`, so it keeps to scores from 16-bit products, which are no more exact."""

    def __init__(self, program: Program, shapes: Shapes) -> None:
        super().__init__(program)
        self.shapes = shapes
        self.sites = {site.op: site for site in sites(program.body)}
        self.users = uses(program.body)
        self.compared = {op.operands[0] for op in self.sites if _is_maximum(op)}
        self.scores: set[Op] = set()
        self.factors: dict[Op, tuple[Op, Op]] = {}
        """Scores as a value and a factor that keeps its order."""

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if _is_maximum(op) and operands[0] in self.factors:
            x, factor = self.factors[operands[0]]
            return self._apply("mul", self.builder.add(op.replace(operands=(x,))), factor)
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
                    new = self._apply("mul", *factors)
                    self.scores.add(new)
                    self.factors[new] = factors
        return new

    def _factors(self, x: Op, factor: Op) -> tuple[Op, Op] | None:
        value = None if factor.dims else _static_value(factor, self.shapes)
        if value is not None and _LEAST_FACTOR < value < _COARSE:
            return self.new[x], self.builder.add(constant(value, f32))
        if not factor.dims and isinstance(x, Mma) and self.users[x] == 1 and (looped := self.sites[x].looped):
            # Its sign comes with the call, and goes to the operand that is the same in every trip.
            steady = next((operand for operand in x.operands if looped[-1] not in operand.dims), None)
            if steady is not None:
                sign, size = self._sign_and_size(self.new[factor])
                signed = self._apply("mul", self.builder.add(cast(self.new[steady], f32)), sign)
                operands = [self.new[operand] for operand in x.operands]
                operands[x.operands.index(steady)] = self.builder.add(cast(signed, steady.dtype))
                return self.builder.add(x.replace(operands=tuple(operands))), size
        return None

    def _sign_and_size(self, factor: Op) -> tuple[Op, Op]:
        """The size is never zero, or a masked score would become NaN. The sign is, in its place."""
        zero, one, minus_one, least = (
            self.builder.add(constant(x, f32)) for x in (0, 1, -1, torch.finfo(f32).tiny)
        )
        size = self._apply("abs", factor)
        vanishes = self._apply("lt", size, least)
        sign = self._apply("where", self._apply("lt", factor, zero), minus_one, one)
        return self._apply("where", vanishes, zero, sign), self._apply("where", vanishes, one, size)

    def _exp(self, score: Op, peak: Op) -> Op:
        x, factor = self.factors.get(score, (score, None))
        is_exact = factor is None or math.frexp(constant_value(factor) or 0)[0] == 0.5
        base = self._base(peak) if is_exact else self._shrinking_base(peak)
        slope = base if factor is None else self._apply("mul", base, factor)
        shift = self._apply("neg", self._apply("mul", peak, base))
        return self._apply("exp2", self._apply("fma", x, slope, shift))

    def _base(self, peak: Op) -> Op:
        """Where the peak is too large to be scaled, a score is equal to it or far away, in either base."""
        one, log2_e, coarse = (self.builder.add(constant(x, f32)) for x in (1, 1 / math.log(2), _COARSE))
        return self._apply("where", self._apply("lt", self._apply("abs", peak), coarse), log2_e, one)

    def _shrinking_base(self, peak: Op) -> Op:
        """log2(e), or the power of two that brings a larger peak down to the binade of `_COARSE`.

        The peak is a rounded product and the multiply-add's is not, so at the peak itself they differ by
        up to half an ulp. Left at full size, that would overflow `exp2`, or make all of a row's weights zero.
        """
        add = self.builder.add
        exponent = self._apply("and", add(bitcast(peak, u32)), add(constant(_EXPONENT_BITS, u32)))
        power = self._apply("sub", add(constant(_bits(_COARSE) + _bits(1), u32)), exponent)
        return add(bitcast(self._apply("minimum", power, add(constant(_bits(1 / math.log(2)), u32))), f32))

    def _apply(self, function: str, *operands: Op) -> Op:
        return self.builder.add(elementwise(function, *operands))


def _bits(x: float) -> int:
    return int.from_bytes(struct.pack("<f", x), "little")


def _is_maximum(op: Op) -> bool:
    return isinstance(op, Reduce) and op.function == "maximum"


def _static_value(scalar: Op, shapes: Shapes) -> float | None:
    """If it follows from constants and static sizes."""
    values: dict[Op, torch.Tensor] = {}
    for op in tree([scalar], lambda op: not isinstance(op, Elementwise | Cast)):
        operands = [values[x] for x in op.operands if x in values]
        is_size = isinstance(op, Parameter) and op.source.kind == "size"
        leaf = (
            shapes.static_size(op.source.name)
            if isinstance(op, Parameter) and is_size
            else constant_value(op)
        )
        if isinstance(op, Elementwise):
            values[op] = FUNCTIONS[op.function].reference(*operands)
        elif isinstance(op, Cast):
            values[op] = operands[0].to(op.dtype)
        elif leaf is None:
            return None
        else:
            values[op] = torch.tensor(leaf, dtype=op.dtype, device="cpu")
    return float(values[scalar])
