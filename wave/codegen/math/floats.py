"""The layout of f32 and f64, and the small steps that the math functions share."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.dtypes import DType, f32, f64, i32, i64
from .expr import Expr, Operand, fma, overridable, where

FRACTION_BITS = {f32: 23, f64: 52}
EXPONENT_BIAS = {f32: 127, f64: 1023}
_SAME_SIZED_INTEGER = {f32: i32, f64: i64}


def bits(x: Expr) -> Expr:
    return x.bitcast(_SAME_SIZED_INTEGER[x.dtype])


def floor(x: Expr) -> Expr:
    return x.apply("math.floor")


@overridable
def round_to_even(x: Expr) -> Expr:
    return x.apply("math.roundeven")


@overridable
def sqrt(x: Expr) -> Expr:
    return x.apply("math.sqrt")


@overridable
def widened(x: Expr) -> Expr:
    """`x` in f64, for a formula that needs extra digits. Where f64 is costly, a target leaves `x` as is."""
    return x if x.dtype == f64 else x.convert("arith.extf", f64)


def copysign(magnitude: Expr, sign: Expr) -> Expr:
    return magnitude.apply("math.copysign", sign)


def at_most(x: Expr, bound: Operand) -> Expr:
    """Keeps a NaN in `x`. In this operand order it is exactly x86's `min`."""
    return where(x > bound, bound, x)


def at_least(x: Expr, bound: Operand) -> Expr:
    """Keeps a NaN in `x`. In this operand order it is exactly x86's `max`."""
    return where(x < bound, bound, x)


def clamp(x: Expr, low: float, high: float) -> Expr:
    return at_least(at_most(x, high), low)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule; the constant term comes first.

    Every table of coefficients in this package is a minimax fit, found by Remez exchange in 50-digit
    arithmetic and then rounded. Each gives its form, its interval and the error before that rounding.
    """
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def rounder(dtype: DType) -> float:
    """Adding this rounds a float to an integer, which then sits in the low bits of the sum."""
    return 1.5 * (1 << FRACTION_BITS[dtype])


def low_bits_as_exponent(x: Expr) -> Expr:
    """The power of two whose exponent field is the integer that `rounder` left in `x`."""
    return (bits(x) << FRACTION_BITS[x.dtype]).bitcast(x.dtype)


def power_of_two(n: Expr) -> Expr:
    """`2**n` for a whole float. One step outside the normal range gives zero or infinity."""
    return low_bits_as_exponent(n + (rounder(n.dtype) + EXPONENT_BIAS[n.dtype]))


def times_power_of_two(x: Expr, shifted: Expr) -> Expr:
    """`x * 2**n`, where `shifted` is `n + rounder + 2 * bias` and `x` is near 1.

    It takes two factors, so the result can be subnormal or infinite. At `n = -2 * bias` both are zero.
    """
    half = bits(shifted) >> 1
    fields = half, bits(shifted) - half
    first, second = ((field << FRACTION_BITS[x.dtype]).bitcast(x.dtype) for field in fields)
    return x * first * second


def normalized(x: Expr) -> tuple[Expr, Expr]:
    """`x`, times `2**FRACTION_BITS` if it is subnormal or less; and whether it is."""
    is_small = x < 2.0 ** (1 - EXPONENT_BIAS[x.dtype])
    return where(is_small, x * (1 << FRACTION_BITS[x.dtype]), x), is_small


def leading(x: Expr, count: int) -> Expr:
    """`x` cut to `count` significant bits, so that products with it can be exact without an FMA."""
    return (bits(x) & -(1 << FRACTION_BITS[x.dtype] + 1 - count)).bitcast(x.dtype)
