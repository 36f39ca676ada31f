"""`x ** y`."""

from __future__ import annotations

import math

from ...ir.dtypes import f32, f64
from .casts import cast
from .control import State, repeat
from .exponential import EXPM1, LN2, LOG2_E, exp
from .expr import Expr, fma, where
from .floats import clamp, copysign, floor, leading, polynomial, power_of_two, rounder, widened
from .logarithm import decompose, log, with_special_logarithms

# 3 atanh(s) = 3 s + s^3 + s^5 P(s^2) for |s| <= 3 - sqrt(8). Relative error: 1.1e-20.
_ATANH_TAIL = (
    0.6000000000000338, 0.4285714285514884, 0.33333333779973356, 0.27272676543242, 0.23080136325605272,
    0.19885219246292912, 0.19794559271376916,
)  # fmt: skip

# Two floats of so many bits multiply exactly, or three.
_HALF_WORD = {f32: 12, f64: 26}
_THIRD_OF_A_WORD = {f32: 8, f64: 17}

# 2 / 3 as a sum, the first term of half a word.
_TWO_THIRDS = {dtype: (((2 << n) // 3) / 2**n, ((2 << n) % 3) / 3 / 2**n) for dtype, n in _HALF_WORD.items()}

# Past these, every power of a base other than 1, and every exponential, is zero or infinite.
_EXPONENT_SATURATES = 2.0**70
_EXP_SATURATES = {f32: 110, f64: 750}


def power(x: Expr, y: Expr) -> Expr:
    return _float_power(x, y) if x.dtype.is_floating_point else _integer_power(x, y)


def _integer_power(x: Expr, y: Expr) -> Expr:
    def step(result: Expr, base: Expr, exponent: Expr) -> tuple[Expr, State]:
        left = exponent >> 1
        return left.ne(0), [where((exponent & 1).eq(0), result, result * base), base * base, left]

    # To a negative power, 1 and -1 depend only on its parity, and all else truncates to zero.
    inverse = y < 0
    result, _, _ = repeat(step, [x.like(1), x, where(inverse, y & 1, y)])
    return where(inverse & abs(x).ne(1), 0, result)


def _float_power(x: Expr, y: Expr) -> Expr:
    """The exponential magnifies the logarithm's error by up to 700, so that needs extra precision."""
    bounded = clamp(y, -_EXPONENT_SATURATES, _EXPONENT_SATURATES)
    base = widened(abs(x))
    if base.dtype != x.dtype:
        size = cast(exp(log(base) * widened(bounded)), x.dtype)
    else:
        head, tail = _extended_log(base)
        y_head = leading(bounded, _HALF_WORD[x.dtype])
        size = _extended_exp(y_head * head, fma(bounded - y_head, head, bounded * tail))
    whole = floor(y).eq(y)
    odd = whole & floor(y * 0.5).ne(y * 0.5)
    signed = where(odd, copysign(size, x), size)
    return where(y.eq(0) | x.eq(1), 1, where((x < 0) & (x > -math.inf) & ~whole, math.nan, signed))


def _extended_log(x: Expr) -> tuple[Expr, Expr]:
    """`log(x)` with a sixth more bits than `x`, as a half-word head and a tail.

    With `x = (1 + f) 2^n`, `log(1 + f) = 2 atanh(s) + 2 atanh(d)`, where `s` is `f / (2 + f)` cut so short
    that its cube is exact, and the tiny `d` makes up for the cut.
    """
    f, n = decompose(x)
    ln2, two_thirds = LN2[x.dtype], _TWO_THIRDS[x.dtype]
    s = leading(f / (f + 2), _THIRD_OF_A_WORD[x.dtype])
    f_head = leading(f, _HALF_WORD[x.dtype])
    d = fma(-s, f - f_head, fma(-s, f_head, fma(s, -2, f))) / fma(-s, f, f + 2)
    square = s * s
    cube = square * s
    small_terms = fma(cube * square, polynomial(square, _ATANH_TAIL), d * fma(d, d, 3))
    head, tail = _extended_sum(s * 3, cube, small_terms)
    low = fma(n, ln2[1], fma(tail, 2 / 3, head * two_thirds[1]))
    head, tail = _extended_sum(n * ln2[0], head * two_thirds[0], low)
    return with_special_logarithms(x, head), tail


def _extended_sum(large: Expr, medium: Expr, small: Expr) -> tuple[Expr, Expr]:
    head = leading(large + medium + small, _HALF_WORD[large.dtype])
    return head, large - head + medium + small


def _extended_exp(head: Expr, tail: Expr) -> Expr:
    """`exp(head + tail)`. Only the last addition rounds noticeably, so `10.0 ** 2.0` is exact."""
    limit, ln2 = _EXP_SATURATES[head.dtype], LN2[head.dtype]
    tail = where(abs(head) < limit, tail, 0)
    head = clamp(head, -limit, limit)
    n = fma(head, LOG2_E, rounder(head.dtype)) - rounder(head.dtype)
    r_head, r_tail = fma(n, -ln2[0], head), fma(n, -ln2[1], tail)
    r, linear = r_head + r_tail, r_head + 1
    # An f32 tail can take `r` well outside the interval that the shorter polynomial fits.
    rest = fma(r * r, polynomial(r, EXPM1[f64]), 1 - linear + r_head + r_tail)
    half = floor(n * 0.5)
    return (linear + rest) * power_of_two(half) * power_of_two(n - half)
