"""Reduces an angle to a number of quarter turns and a rest of at most pi / 4."""

from __future__ import annotations

import math

from ...ir.dtypes import f32, f64, i64
from .casts import cast
from .control import State, if_any, map_lanes
from .expr import Expr, fma, where
from .floats import EXPONENT_BIAS, FRACTION_BITS, bits, rounder

# pi / 2 as a sum of f64 terms. All but the last have 30 bits, so up to _LARGE their multiples are exact.
_LARGE = 2.0**23
_HALF_PI = {
    f32: (1.5707963276654482, -8.705515695504166e-10),
    f64: (1.5707963276654482, -8.705515692000731e-10, -3.503434396954818e-19, -1.1351118607522202e-28),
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
# No f64 is within 2^-62 of a whole number of quarter turns; this covers that and two significands.
_WINDOW_BITS = 192


def quarter_turns(angle: Expr) -> State:
    """An integer whose last two bits count the turns, and the rest. `angle` is not negative."""
    wide = cast(angle, f64)
    shifted = fma(wide, 2 / math.pi, rounder(f64))
    count, rest = shifted - rounder(f64), wide
    for term in _HALF_PI[angle.dtype]:
        rest = fma(count, -term, rest)
    moderate = bits(shifted), rest
    large = (angle > _LARGE) & (angle < math.inf)

    def with_large_lanes() -> State:
        exact = map_lanes(_reduce_large, where(large, wide, _LARGE), moderate)
        return [where(large, a, b) for a, b in zip(exact, moderate)]

    turns, rest = if_any(large, with_large_lanes, moderate)
    return cast(turns, bits(angle).dtype), cast(rest, angle.dtype)


def _reduce_large(angle: Expr) -> State:
    """Payne and Hanek's method, on one f64.

    The significand is multiplied by only those bits of 2 / pi that neither give whole turns nor are too
    small to matter. That leaves a fixed-point number of quarter turns, with two bits before the point.
    """
    fraction_bits = FRACTION_BITS[f64]
    significand = bits(angle) & (1 << fraction_bits) - 1 | 1 << fraction_bits
    last_place = (bits(angle) >> fraction_bits) - (EXPONENT_BIAS[f64] + fraction_bits)
    high, middle = _multiply_by_window(significand, _TABLE_BITS - (_WINDOW_BITS - 2) - last_place)
    # Read as signed, the fraction is the distance to the nearest whole number.
    fraction = cast(high << 2 | middle >> 62, f64), cast(middle & (1 << 62) - 1, f64)
    unit = math.pi / 2 * 2.0**-64
    return (high + (1 << 61)) >> 62, fma(fraction[0], unit, fraction[1] * (unit * 2.0**-62))


def _multiply_by_window(factor: Expr, start: Expr) -> tuple[Expr, Expr]:
    """The top two words of `factor * (_TWO_OVER_PI >> start)`, wrapped to the window's size."""
    out, table_type, window_type = factor.out, f"i{_TABLE_BITS}", f"i{_WINDOW_BITS}"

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
    return word(_WINDOW_BITS - 64), word(_WINDOW_BITS - 128)
