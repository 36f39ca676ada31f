"""`log` and `log2`."""

from __future__ import annotations

import math

from ...ir.dtypes import f32, f64
from .exponential import LN2, LOG2_E
from .expr import Expr, fma, where
from .floats import EXPONENT_BIAS, FRACTION_BITS, bits, normalized, polynomial

# 2 atanh(s) = 2 s + s^3 P(s^2) for |s| <= 3 - sqrt(8). Relative error: 8.1e-10 and 1.2e-18.
_ATANH = {
    f32: (0.66666776, 0.39977536, 0.2987186),
    f64: (
        0.6666666666666734, 0.39999999999414326, 0.28571428742474436, 0.22222198563503381,
        0.181835648666754, 0.1531403581497837, 0.1479610583077724,
    ),
}  # fmt: skip


def log(x: Expr) -> Expr:
    f, exponent = decompose(x)
    high, low = LN2[x.dtype]
    return with_special_logarithms(x, fma(exponent, high, fma(exponent, low, _log1p(f))))


def log2(x: Expr) -> Expr:
    f, exponent = decompose(x)
    return with_special_logarithms(x, fma(_log1p(f), LOG2_E, exponent))


def decompose(x: Expr) -> tuple[Expr, Expr]:
    """`f` and a whole `n` with `x = (1 + f) 2**n`, and `1 + f` within a factor sqrt(2) of 1."""
    fraction_bits, (x, was_subnormal) = FRACTION_BITS[x.dtype], normalized(x)
    least = bits(x.like(math.sqrt(0.5)))
    moved = bits(x) + (bits(x.like(1)) - least)
    significand = ((moved & (1 << fraction_bits) - 1) + least).bitcast(x.dtype)
    # Placing the field under a fixed exponent converts it; AVX2 has no conversion from 64-bit integers.
    carrier = 1 << fraction_bits
    carried = ((moved >> fraction_bits) | bits(x.like(carrier))).bitcast(x.dtype)
    bias = carrier + EXPONENT_BIAS[x.dtype]
    return significand - 1, carried - where(was_subnormal, bias + fraction_bits, x.like(bias))


def with_special_logarithms(x: Expr, logarithm: Expr) -> Expr:
    """Corrects `logarithm` where `x` is not positive and finite."""
    x, _ = normalized(x)  # zero, if a GPU flushes it
    at_or_below_zero = where(x < 0, math.nan, x.like(-math.inf))
    return where(x <= 0, at_or_below_zero, where(x < math.inf, logarithm, x))


def _log1p(f: Expr) -> Expr:
    """`2 atanh(s)` for `s = f / (2 + f)`. Writing `2 s` as `f - s f` keeps the leading term exact."""
    s = f / (f + 2)
    square = s * s
    return fma(s, fma(square, polynomial(square, _ATANH[f.dtype]), -f), f)
