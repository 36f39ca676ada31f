"""Arithmetic that takes a few instructions, with PyTorch's meaning for each kind of dtype."""

from __future__ import annotations

from ...ir.dtypes import i1
from .expr import Expr, overridable, where
from .floats import at_least, at_most, bits


def add(a: Expr, b: Expr) -> Expr:
    return a | b if a.dtype == i1 else a + b


def maximum(a: Expr, b: Expr) -> Expr:
    if a.dtype.is_floating_point:
        return float_maximum(a, b)
    return a.apply("arith.maxsi" if a.dtype.is_signed else "arith.maxui", b)


def minimum(a: Expr, b: Expr) -> Expr:
    if a.dtype.is_floating_point:
        return float_minimum(a, b)
    return a.apply("arith.minsi" if a.dtype.is_signed else "arith.minui", b)


@overridable
def float_maximum(a: Expr, b: Expr) -> Expr:
    return _with_nans_of(b, at_least(a, b))


@overridable
def float_minimum(a: Expr, b: Expr) -> Expr:
    return _with_nans_of(b, at_most(a, b))


def _with_nans_of(source: Expr, x: Expr) -> Expr:
    """All ones is a NaN. This is cheaper than `arith.maximumf`, which also orders the two zeros."""
    pattern = bits(x)
    return (pattern | source.is_nan().convert("arith.extsi", pattern.dtype)).bitcast(x.dtype)


def shift_left(x: Expr, count: Expr) -> Expr:
    return where(count.compare("ult", 8 * x.dtype.itemsize), x << count, 0)


def shift_right(x: Expr, count: Expr) -> Expr:
    size = 8 * x.dtype.itemsize
    if x.dtype.is_signed:
        return x.apply("arith.shrsi", count.apply("arith.minui", size - 1))
    return where(count < size, x >> count, 0)
