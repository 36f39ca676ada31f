"""`/`, and `//` and `%`, which round toward minus infinity as in Python."""

from __future__ import annotations

import math

from ...ir.dtypes import f32, f64, i64
from .casts import cast
from .control import State, repeat
from .expr import Expr, fma, overridable, where
from .floats import FRACTION_BITS, at_most, bits, copysign, floor, leading, normalized, rounder


@overridable
def divide(a: Expr, b: Expr) -> Expr:
    return a / b


def refined(quotient: Expr, a: Expr, b: Expr) -> Expr:
    """Corrects an f32 quotient that is a few units off, by its remainder. Halves multiply exactly."""
    heads = [leading(x, 12) for x in (quotient, b)]
    tails = [x - head for x, head in zip((quotient, b), heads)]
    rest = a
    for left, right in (heads, (heads[0], tails[1]), (tails[0], heads[1]), tails):
        rest = fma(-left, right, rest)
    corrected = quotient + rest / b
    # Near the ends of the range the remainder would be flushed, or a product overflow.
    is_in_range = (abs(a) > 2.0**-75) & (abs(b) > 2.0**-100) & (abs(corrected) < math.inf)
    return where(is_in_range, corrected, quotient)


def floordiv(a: Expr, b: Expr) -> Expr:
    if a.dtype.is_floating_point:
        return _float_floordiv(a, b)
    return vector_floordiv(a, b) if a.width > 1 and a.dtype != i64 else integer_floordiv(a, b)


def integer_floordiv(a: Expr, b: Expr) -> Expr:
    if not a.dtype.is_signed:
        return a.apply("arith.divui", where(b.eq(0), 1, b))
    # Dividing by 0 traps, and so does the least integer by -1. Multiplying suits both, and 1 too.
    trivial = (b + 1).compare("ule", 2)
    divisor = where(trivial, 1, b)
    truncated = a.apply("arith.divsi", divisor)
    rounded_up = _signs_differ(a - truncated * divisor, divisor)
    return where(trivial, a * b, truncated - cast(rounded_up, a.dtype))


def mod(a: Expr, b: Expr) -> Expr:
    if not a.dtype.is_floating_point:
        return a - floordiv(a, b) * b
    rest = _fmod(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def _signs_differ(rest: Expr, divisor: Expr) -> Expr:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


@overridable
def vector_floordiv(a: Expr, b: Expr) -> Expr:
    """A CPU's vector units cannot divide integers. A float with bits to spare gives the same floor."""
    wide = f32 if a.dtype.itemsize <= 2 else f64
    return cast(bits(floor(cast(a, wide) / cast(b, wide)) + rounder(wide)), a.dtype)


def _float_floordiv(a: Expr, b: Expr) -> Expr:
    """`floor(a / b)` would be one too high wherever the division rounds up to an integer."""
    rest, ratio = _fmod(a, b), a / b
    nearly_whole = (a - rest) / b - cast(_signs_differ(rest, b), a.dtype)
    below = floor(nearly_whole)
    whole = where(nearly_whole - below > 0.5, below + 1, below)
    return where(b.eq(0), ratio, copysign(whole, ratio))


def _fmod(a: Expr, b: Expr) -> Expr:
    """C's `fmod`, which is exact: long division of the significands, half a word at a time."""
    fraction_bits = FRACTION_BITS[a.dtype]
    half = (fraction_bits + 1) // 2
    dividend, dividend_exponent, _ = _factored(a)
    divisor, divisor_exponent, divisor_scale = _factored(b)
    divisor_head = leading(divisor, half)
    divisor_tail = divisor - divisor_head

    def step(rest: Expr, exponent_gap: Expr) -> tuple[Expr, State]:
        # The digit has at most `half` bits, so that its products with both parts are exact.
        shift = at_most(exponent_gap, half - 1)
        rest = rest * ((shift << fraction_bits) + bits(a.like(1))).bitcast(a.dtype)
        negated_digit = -floor(quotient_estimate(rest, divisor))
        rest = fma(negated_digit, divisor_tail, fma(negated_digit, divisor_head, rest))
        return exponent_gap > shift, [where(rest < 0, rest + divisor, rest), exponent_gap - shift]

    defined = (abs(a) < math.inf) & (abs(b) > 0)
    divides = defined & (abs(a) >= abs(b))
    rest, _ = repeat(step, [dividend, where(divides, dividend_exponent - divisor_exponent, 0)])
    return where(divides, copysign(rest * divisor_scale, a), where(defined, a, math.nan))


@overridable
def quotient_estimate(a: Expr, b: Expr) -> Expr:
    """About `a / b`, for positive numbers. Its floor may be one too high, but never too low."""
    return a / b


def _factored(x: Expr) -> tuple[Expr, Expr, Expr]:
    """`abs(x)` as a number in [1, 2) times a power of two: that number, a biased exponent, and that power."""
    fraction_bits, (size, was_subnormal) = FRACTION_BITS[x.dtype], normalized(abs(x))
    significand = (bits(size) & (1 << fraction_bits) - 1 | bits(x.like(1))).bitcast(x.dtype)
    field, power = bits(size) >> fraction_bits, (bits(size) & bits(x.like(math.inf))).bitcast(x.dtype)
    exponent = where(was_subnormal, field - fraction_bits, field)
    return significand, exponent, power * where(was_subnormal, 2.0**-fraction_bits, x.like(1))


@overridable
def of_addresses(a: Expr, op: str, b: Expr) -> Expr:
    """An unsigned division or remainder in address arithmetic."""
    return a.apply(op, b)
