"""Float operations whose rounding NumPy does not offer."""

from __future__ import annotations

import numpy as np

from .values import Array

# As LLVM numbers them.
TOWARD_ZERO, TO_NEAREST, UPWARD, DOWNWARD = range(4)


def fma(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` rounded once, by way of rounding to odd (Boldo and Melquiond, 2008)."""
    if a.dtype != np.float64:
        exact_product = np.multiply(a, b, dtype=np.float64)
        return _add_to_odd(exact_product, c.astype(np.float64)).astype(a.dtype)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product_error = (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low
    total, total_error = _two_sum(c, product)
    correction = _add_to_odd(total_error, product_error)
    return np.where(np.isfinite(correction) & (correction != 0), total + correction, total)


def directed_add(a: Array, b: Array, mode: int) -> Array:
    total, error = _two_sum(a, b)
    if mode == TO_NEAREST:
        return total
    goal = {TOWARD_ZERO: 0.0, UPWARD: np.inf, DOWNWARD: -np.inf}[mode]
    went_the_other_way = np.sign(error) * np.sign(goal - total) > 0
    return np.where(went_the_other_way, np.nextafter(total, goal), total)


def flushed(x: Array) -> Array:
    """Subnormals become zeros."""
    return np.where(abs(x) < np.finfo(x.dtype).smallest_normal, x * 0, x)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _add_to_odd(a: Array, b: Array) -> Array:
    total, error = _two_sum(a, b)
    is_inexact = abs(error) > 0
    if not is_inexact.any():
        return total
    overshot = is_inexact & ((error < 0) != (total < 0))
    return np.asarray((total.view(np.int64) - overshot) | is_inexact).view(np.float64)


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high
