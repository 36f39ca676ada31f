"""`exp` and the functions made from it."""

from __future__ import annotations

import math

from ...ir.dtypes import f32, f64
from .expr import Expr, fma, overridable, where
from .floats import (
    EXPONENT_BIAS,
    FRACTION_BITS,
    at_least,
    at_most,
    clamp,
    copysign,
    floor,
    low_bits_as_exponent,
    polynomial,
    rounder,
    times_power_of_two,
)

LOG2_E = 1 / math.log(2)

# ln 2 as a sum. The first term is short enough that its product with any exponent is exact.
LN2 = {f32: (0.693359375, -2.1219444005469058e-4), f64: (0.6931471805601177, -1.7239444525614835e-13)}

# exp(r) = 1 + r + r^2 P(r) for |r| <= ln(2) / 2. Relative error of exp(r) - 1: 1.3e-8 and 2.6e-19.
EXPM1 = {
    f32: (0.49999997, 0.16666543, 0.0416672, 0.0083665205, 0.0013882527),
    f64: (
        0.5, 0.16666666666666677, 0.04166666666666651, 0.008333333333321691, 0.0013888888888962331,
        0.0001984126988596756, 2.48015871726239e-05, 2.7557244372478937e-06, 2.7557402567599986e-07,
        2.5108979484466605e-08, 2.08753533510402e-09,
    ),
}  # fmt: skip

# exp(r) = 1 + r P(r) on the same interval, a degree shorter for softmax's sake. Relative error: 9.2e-8.
_SHORT_EXP = (0.9999997, 0.4999915, 0.16667637, 0.041897975, 0.008290304)

# 2^r = 1 + r P(r) for 0 <= r <= 1. Relative error: 2.0e-9 and 3.2e-18.
_EXP2 = {
    f32: (0.69314706, 0.24022931, 0.055485282, 0.009675452, 0.0012467845, 0.0002161292),
    f64: (
        0.693147180559946, 0.2402265069590633, 0.055504108665602195, 0.009618129099551224,
        0.001333355862954755, 0.0001540351231016595, 1.5253175045885394e-05, 1.3208367401162292e-06,
        1.0253211626188727e-07, 6.559532629404537e-09, 6.263460299790254e-10,
    ),
}  # fmt: skip

_TANH_SATURATES = 20  # from here on tanh rounds to 1, even in f64
_EXPM1_SATURATES = -40  # from here down expm1 rounds to -1, even in f64
_LINEAR = 2.0**-60  # below this, expm1(x) and sinh(x) round to x


@overridable
def exp(x: Expr) -> Expr:
    bias = EXPONENT_BIAS[x.dtype]
    # At the lower clamp the scale is zero, so a masked score takes no slow path through the subnormals.
    shifted, _, r = reduce_by_ln2(clamp(x, -2 * bias / LOG2_E, 2 * bias / LOG2_E), 2 * bias)
    return times_power_of_two(exp_near_zero(r), shifted)


@overridable
def exp_of_nonpositive(x: Expr) -> Expr:
    """`exp` for x <= 0. One power of two suffices: it is raised to stay normal, the polynomial lowered."""
    lift = FRACTION_BITS[x.dtype] + 1
    offset = EXPONENT_BIAS[x.dtype] + lift
    shifted, _, r = reduce_by_ln2(at_least(x, -offset / LOG2_E), offset)
    return exp_near_zero(r, 2.0**-lift) * low_bits_as_exponent(shifted)


@overridable
def exp2(x: Expr) -> Expr:
    bias = EXPONENT_BIAS[x.dtype]
    x = clamp(x, -2 * bias, 2 * bias)
    n = floor(x)
    return times_power_of_two(polynomial(x - n, (1, *_EXP2[x.dtype])), n + (rounder(x.dtype) + 2 * bias))


@overridable
def native_exp2(x: Expr) -> Expr:
    """A back end may put its own instruction here, which need have no subnormal results."""
    return exp2(x)


def sigmoid(x: Expr) -> Expr:
    """`1 / (1 + exp(-x))`. A subnormal exponential is lost in the sum, so one power of two scales it."""
    # The largest results need a scale one past the largest power of two, so the scale is halved and the
    # polynomial doubled. At the lower clamp the scale is zero; at the upper one the product overflows.
    bias = EXPONENT_BIAS[x.dtype]
    shifted, _, r = reduce_by_ln2(clamp(-x, (1 - bias) / LOG2_E, (bias + 1.25) / LOG2_E), bias - 1)
    doubled = polynomial(r, [2 * c for c in (1, 1, *EXPM1[x.dtype])])
    return fraction_of_one(fma(doubled, low_bits_as_exponent(shifted), 1))


def tanh(x: Expr) -> Expr:
    """`e / (e + 2)` with `e = exp(2|x|) - 1`, which is formed without cancellation near zero."""
    shifted, _, r = reduce_by_ln2(at_most(abs(x), _TANH_SATURATES) * 2, EXPONENT_BIAS[x.dtype])
    scale = low_bits_as_exponent(shifted)
    e = fma(_expm1_near_zero(r), scale, scale - 1)
    return copysign(moderate_quotient(e, e + 2), x)


@overridable
def fraction_of_one(divisor: Expr) -> Expr:
    """`1 / divisor` within an ulp, for a divisor of at least 1."""
    return 1 / divisor


@overridable
def moderate_quotient(dividend: Expr, divisor: Expr) -> Expr:
    """Of finite numbers, where the divisor is far from both ends of the range."""
    return dividend / divisor


def expm1(x: Expr) -> Expr:
    return where(abs(x) < _LINEAR, x, _quarter_of_expm1(at_least(x, _EXPM1_SATURATES)) * 4)


def sinh(x: Expr) -> Expr:
    """`(e + e / (e + 1)) / 2` with `e = exp(|x|) - 1`, in which nothing cancels."""
    quarter, ratio = _hyperbolic_parts(x)
    return where(abs(x) < _LINEAR, x, copysign(fma(quarter, 2, ratio * 0.5), x))


def cosh(x: Expr) -> Expr:
    """`1 + e * e / (e + 1) / 2` with `e = exp(|x|) - 1`, which is never below 1."""
    quarter, ratio = _hyperbolic_parts(x)
    return fma(quarter, ratio * 2, 1)


def _hyperbolic_parts(x: Expr) -> tuple[Expr, Expr]:
    """`e / 4` and `e / (e + 1)`, for `e = exp(|x|) - 1`."""
    quarter = _quarter_of_expm1(abs(x))
    bounded = at_most(quarter, 1 / _LINEAR)  # Vulkan need not divide by the largest numbers
    return quarter, bounded / (bounded + 0.25)


def _quarter_of_expm1(x: Expr) -> Expr:
    """`(exp(x) - 1) / 4`. It is finite a little beyond where `sinh` overflows, and stays at that value."""
    bias = EXPONENT_BIAS[x.dtype]
    shifted, _, r = reduce_by_ln2(at_most(x, (bias + 2.25) / LOG2_E), bias - 2)
    scale = low_bits_as_exponent(shifted)
    return fma(_expm1_near_zero(r), scale, scale - 0.25)


def _expm1_near_zero(r: Expr) -> Expr:
    return fma(r * r, polynomial(r, EXPM1[r.dtype]), r)


def exp_near_zero(r: Expr, factor: float = 1) -> Expr:
    """`factor * exp(r)`."""
    coefficients = _SHORT_EXP if r.dtype == f32 else (1, *EXPM1[r.dtype])
    return polynomial(r, [factor * c for c in (1, *coefficients)])


def reduce_by_ln2(x: Expr, offset: int) -> tuple[Expr, Expr, Expr]:
    """`n + rounder + offset`, `n` and `r`, where `x = r + n ln 2` and `n` is the nearest integer."""
    shift = rounder(x.dtype) + offset
    shifted = fma(x, LOG2_E, shift)
    n = shifted - shift
    high, low = LN2[x.dtype]
    return shifted, n, fma(n, -low, fma(n, -high, x))
