"""`exp` and `exp2` from a GPU's own instruction, which is quick but has no subnormal results."""

from __future__ import annotations

import math

import numpy

from ....codegen.math import exponential
from ....codegen.math.exponential import native_exp2
from ....codegen.math.expr import Expr, fma, where
from ....codegen.math.floats import EXPONENT_BIAS, low_bits_as_exponent, rounder
from ....codegen.mlir import Overrides
from ....ir.dtypes import f32

_BIAS = EXPONENT_BIAS[f32]

# log2(e) as a sum. Both terms are positive, so an infinite argument stays infinite.
_LOG2_E_HEAD = float(numpy.float32(math.log2(math.e)))
_LOG2_E_TAIL = math.log2(math.e) - _LOG2_E_HEAD


def exp(x: Expr) -> Expr:
    """`2**n * 2**r`, where `x log2(e) = n + r`. It needs fused multiply-adds, to keep all of `r`'s digits."""
    shift = rounder(f32) + _BIAS
    shifted = fma(x, _LOG2_E_HEAD, shift)
    # Only `n` is clamped. What it lacks stays in `r`, which then overflows or vanishes.
    shifted = shifted.call("llvm.intr.maxnum", x.like(shift + 1 - _BIAS))
    shifted = shifted.call("llvm.intr.minnum", x.like(shift + _BIAS))
    r = fma(x, _LOG2_E_TAIL, fma(x, _LOG2_E_HEAD, shift - shifted))
    return native_exp2(r) * low_bits_as_exponent(shifted)


def exp2(x: Expr) -> Expr:
    is_subnormal, lift = x < 1 - _BIAS, 64
    return native_exp2(where(is_subnormal, x + lift, x)) * where(is_subnormal, x.like(2.0**-lift), 1)


OVERRIDES: Overrides = {(exponential.exp, f32): exp, (exponential.exp2, f32): exp2}
