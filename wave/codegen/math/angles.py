"""Reduces an angle to a number of quarter turns and a rest of at most pi / 4."""

from __future__ import annotations

import math
from itertools import pairwise

from ...ir.dtypes import f32, f64, i64
from .casts import cast
from .control import State, if_any, map_lanes
from .expr import Expr, fma, overridable, where
from .floats import EXPONENT_BIAS, FRACTION_BITS, bits, rounder, widened

# pi / 2 as a sum, by the angle's dtype and the terms'. All but the last term have 30 bits in f64 and 12 in
# f32, so up to _LARGE their multiples are exact.
_LARGE = {f32: 2.0**12, f64: 2.0**23}
_HALF_PI = {
    (f32, f32): (1.57080078125, -4.453584551811218e-06, -8.706138032721356e-10, 6.223372171896613e-14),
    (f32, f64): (1.5707963276654482, -8.705515695504166e-10),
    (f64, f64): (1.5707963276654482, -8.705515692000731e-10, -3.503434396954818e-19, -1.1351118607522202e-28),
}

# floor(2 / pi * 2^_TABLE_BITS): enough bits for the largest f64.
_TABLE_BITS = 1184
_TWO_OVER_PI = int(
    "A2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163ABDEBBC561B7246E3A42"
    "4DD2E006492EEA09D1921CFE1DEB1CB129A73EE88235F52EBB4484E99C7026B45F7E413991"
    "D639835339F49C845F8BBDF9283B1FF897FFDE05980FEF2F118B5A0A6D1F6D367ECF27CB09"
    "B74F463F669E5FEA2D7527BAC7EBE5F17B3D0739F78A5292EA6BFB5FB11F8D5D0856033046",
    16,
)
# No f64 is within 2^-62 of a whole number of quarter turns, and no f32 within 2^-30. So many words of the
# angle's size cover that and two significands.
_WINDOW_WORDS = 3


def quarter_turns(angle: Expr) -> State:
    """An integer whose last two bits count the turns, and the rest. `angle` is not negative."""
    wide = widened(angle)
    shifted = fma(wide, 2 / math.pi, rounder(wide.dtype))
    count, rest = shifted - rounder(wide.dtype), wide
    for term in _HALF_PI[angle.dtype, wide.dtype]:
        rest = fma(count, -term, rest)
    moderate = bits(shifted), rest
    large = (angle > _LARGE[wide.dtype]) & (angle < math.inf)

    def with_large_lanes() -> State:
        exact = map_lanes(where(large, wide, _LARGE[wide.dtype]), _reduce_large, moderate)
        return [where(large, a, b) for a, b in zip(exact, moderate)]

    turns, rest = if_any(large, with_large_lanes, moderate)
    return cast(turns, bits(angle).dtype), cast(rest, angle.dtype)


def _reduce_large(angle: Expr) -> State:
    """Payne and Hanek's method.

    The significand is multiplied by only those bits of 2 / pi that neither give whole turns nor are too
    small to matter. That leaves a fixed-point number of quarter turns, with two bits before the point.
    """
    dtype, size = angle.dtype, 8 * angle.dtype.itemsize
    fraction_bits, bias, point = FRACTION_BITS[dtype], EXPONENT_BIAS[dtype], size - 2
    significand = bits(angle) & (1 << fraction_bits) - 1 | 1 << fraction_bits
    start_for_one = _TABLE_BITS - (_WINDOW_WORDS * size - 2) + fraction_bits
    start = start_for_one + bias - (bits(angle) >> fraction_bits)
    high, middle = multiply_by_window(significand, start, range(start_for_one - bias, start_for_one))
    # Read as signed, the fraction is the distance to the nearest whole number.
    fraction = cast(high << 2 | middle >> point, dtype), cast(middle & (1 << point) - 1, dtype)
    unit = math.pi / 2 * 2.0**-size
    return (high + (1 << point - 1)) >> point, fma(fraction[0], unit, fraction[1] * (unit * 2.0**-point))


@overridable
def multiply_by_window(factor: Expr, start: Expr, starts: range) -> tuple[Expr, Expr]:
    """The top two words of `factor * (_TWO_OVER_PI >> start)`, wrapped to the window's size.

    `start` is one of `starts`. This spelling takes i64 scalars, and leaves the long integers to LLVM.
    """
    window_bits = _WINDOW_WORDS * 64
    out, table_type, window_type = factor.out, f"i{_TABLE_BITS}", f"i{window_bits}"

    def wide(op: str) -> str:
        name = out.name()
        out.line(f"{name} = {op}")
        return name

    def word(first_bit: int) -> Expr:
        count = wide(f"arith.constant {first_bit} : {window_type}")
        moved = wide(f"arith.shrui {product}, {count} : {window_type}")
        return factor.emit(f"arith.trunci {moved} : {window_type} to i64", i64)

    table = wide(f"arith.constant {_TWO_OVER_PI:#x} : {table_type}")
    count = wide(f"arith.extui {start} : i64 to {table_type}")
    moved = wide(f"arith.shrui {table}, {count} : {table_type}")
    window = wide(f"arith.trunci {moved} : {table_type} to {window_type}")
    multiplier = wide(f"arith.extui {factor} : i64 to {window_type}")
    product = wide(f"arith.muli {window}, {multiplier} : {window_type}")
    return word(window_bits - 64), word(window_bits - 128)


def multiply_by_window_in_words(factor: Expr, start: Expr, starts: range) -> tuple[Expr, Expr]:
    """`multiply_by_window` for a target with no long integers. It keeps no table in memory."""
    size = 8 * factor.dtype.itemsize
    position, shift = start >> size.bit_length() - 1, start & size - 1
    first, last = starts[0] // size, starts[-1] // size
    table = [factor.like(_TWO_OVER_PI >> i * size & (1 << size) - 1) for i in range(last + _WINDOW_WORDS + 1)]
    words = table[last:]
    for i in range(first, last):
        chosen = position.eq(i)
        words = [where(chosen, here, elsewhere) for here, elsewhere in zip(table[i:], words)]
    # Two shifts, because one by a whole word is undefined.
    low, middle, high = (word >> shift | above << 1 << size - 1 - shift for word, above in pairwise(words))
    carried = _upper_product(factor, low)
    total = factor * middle + carried
    carry = cast(total.compare("ult", carried), factor.dtype)
    return factor * high + _upper_product(factor, middle) + carry, total


def _upper_product(a: Expr, b: Expr) -> Expr:
    """The upper word of an unsigned product."""
    half = 4 * a.dtype.itemsize
    mask = (1 << half) - 1
    a_low, a_high, b_low, b_high = a & mask, a >> half, b & mask, b >> half
    inner = a_high * b_low + (a_low * b_low >> half)
    return a_high * b_high + (inner >> half) + (a_low * b_high + (inner & mask) >> half)
