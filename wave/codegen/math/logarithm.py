"""The logarithms."""

from __future__ import annotations

import math

from ...ir.dtypes import f32, f64
from .exponential import LN2, LOG2_E
from .expr import Expr, fma, where
from .floats import EXPONENT_BIAS, FRACTION_BITS, bits, leading, normalized, polynomial

# 2 atanh(s) = 2 s + s^3 P(s^2) for |s| <= 3 - sqrt(8). Relative error: 8.1e-10 and 1.2e-18.
_ATANH = {
    f32: (0.66666776, 0.39977536, 0.2987186),
    f64: (
        0.6666666666666734, 0.39999999999414326, 0.28571428742474436, 0.22222198563503381,
        0.181835648666754, 0.1531403581497837, 0.1479610583077724,
    ),
}  # fmt: skip

# log10(2) and log10(e) as sums. Each first term is short enough that its products in `log10` are exact.
_LOG10_2 = {f32: (0.301025390625, 4.605038981195214e-06), f64: (0.3010299956658855, -1.9043128467164274e-12)}
_LOG10_E = {
    f32: (0.434326171875, -3.168997174817235e-05),
    f64: (0.4342944845557213, -2.6524694553078553e-09),
}


def log(x: Expr) -> Expr:
    f, exponent = decompose(x)
    high, low = LN2[x.dtype]
    return with_special_logarithms(x, fma(exponent, high, fma(exponent, low, _log1p(f))))


def log2(x: Expr) -> Expr:
    f, exponent = decompose(x)
    return with_special_logarithms(x, fma(_log1p(f), LOG2_E, exponent))


def log10(x: Expr) -> Expr:
    """Only the last addition rounds much, so a power of ten gives a whole number."""
    f, exponent = decompose(x)
    (two_high, two_low), (e_high, e_low) = _LOG10_2[x.dtype], _LOG10_E[x.dtype]
    head, (s, tail) = leading(f, (FRACTION_BITS[x.dtype] + 1) // 2), _log1p_parts(f)
    large, middle = exponent * two_high, head * e_high
    total = large + middle
    small = fma(fma(s, tail, f - head), 1 / math.log(10), fma(head, e_low, exponent * two_low))
    return with_special_logarithms(x, total + (small + (large - total + middle)))


def log1p(x: Expr) -> Expr:
    """The logarithm of `1 + x` as rounded, corrected to first order for that rounding."""
    rounded = x + 1
    f, exponent = decompose(rounded)
    (high, low), lost = LN2[x.dtype], (x - (rounded - 1)) / rounded
    s, tail = _log1p_parts(f)
    logarithm = fma(exponent, high, fma(s, tail, fma(exponent, low, lost)) + f)
    return where(rounded.eq(1), x, with_special_logarithms(rounded, logarithm))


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
    return fma(*_log1p_parts(f), f)


def _log1p_parts(f: Expr) -> tuple[Expr, Expr]:
    """Two factors of `log(1 + f) - f`.

    The logarithm is `2 atanh(s)` for `s = f / (2 + f)`. Writing `2 s` as `f - s f`
    keeps the leading term exact.
    """
    s = f / (f + 2)
    square = s * s
    return s, fma(square, polynomial(square, _ATANH[f.dtype]), -f)
