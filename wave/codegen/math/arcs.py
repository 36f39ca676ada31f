"""The inverses of `sin`, `cos` and `tan`."""

from __future__ import annotations

import math

from ...ir.dtypes import f32, f64
from .division import divide
from .expr import Expr, fma, where
from .floats import bits, copysign, polynomial, sqrt

# atan(t) = t + t^3 P(t^2) for |t| <= 1. Relative error: 1.7e-8 and 4.6e-18.
_ATAN = {
    f32: (
        -0.33333153, 0.19993773, -0.14211056, 0.10666006, -0.07552218, 0.043211896, -0.016367948,
        0.0029206967,
    ),
    f64: (
        -0.3333333333333307, 0.19999999999951462, -0.14285714282575182, 0.1111111100702743,
        -0.09090907003001654, 0.07692279839296848, -0.06666404056858996, 0.058805278068868545,
        -0.052535185067714096, 0.047223220302043116, -0.04219178406858833, 0.03664189881310033,
        -0.029903838213478966, 0.021984827473542683, -0.01390053512132398, 0.007196485266473809,
        -0.0028849091799715075, 0.0008313185737478332, -0.00015216015980798928, 1.322500548847604e-05,
    ),
}  # fmt: skip

# asin(s) = s + s^3 P(s^2) for |s| <= 1 / 2. Relative error: 4.8e-9 and 1.5e-17.
_ASIN = {
    f32: (0.16666752, 0.074952975, 0.045470376, 0.02417952, 0.0421663),
    f64: (
        0.16666666666665408, 0.07500000000337008, 0.044642856828334854, 0.030381959136681295,
        0.02237175805754487, 0.017359704652863062, 0.013885236589922963, 0.01216920405293115,
        0.00652800878022086, 0.019528172398985733, -0.01622410659513927, 0.031912169831359416,
    ),
}  # fmt: skip

_REST_OF_HALF_PI = {f32: -4.3711390001862426e-08, f64: 6.123233995736766e-17}  # beyond its nearest float


def asin(x: Expr) -> Expr:
    is_steep, angle = _arcsine_parts(abs(x))
    return copysign(where(is_steep, _before_quarter_turns(1, angle * 2), angle), x)


def acos(x: Expr) -> Expr:
    is_steep, angle = _arcsine_parts(abs(x))
    steep = where(x < 0, _before_quarter_turns(2, angle * 2), angle * 2)
    return where(is_steep, steep, _before_quarter_turns(1, copysign(angle, x)))


def atan(x: Expr) -> Expr:
    return atan2(x, x.like(1))


def atan2(y: Expr, x: Expr) -> Expr:
    height, width = abs(y), abs(x)
    is_steep = height > width
    slope = divide(where(is_steep, width, height), where(is_steep, height, width))
    square = slope * slope
    angle = fma(slope, square * polynomial(square, _ATAN[y.dtype]), slope)
    # Neither two zeros nor two infinities have a quotient.
    angle = where(height.eq(width), where(y.eq(0), 0, y.like(math.pi / 4)), angle)
    shallow = where(bits(x) < 0, _before_quarter_turns(2, angle), angle)
    return copysign(where(is_steep, _before_quarter_turns(1, copysign(angle, x)), shallow), y)


def _arcsine_parts(size: Expr) -> tuple[Expr, Expr]:
    """Whether `size` is above a half; and then half of its `acos`, but otherwise its `asin`."""
    is_steep = size > 0.5
    square = where(is_steep, (1 - size) * 0.5, size * size)
    sine = where(is_steep, sqrt(square), size)
    return is_steep, fma(sine, square * polynomial(square, _ASIN[size.dtype]), sine)


def _before_quarter_turns(count: int, angle: Expr) -> Expr:
    """`count * pi / 2 - angle`."""
    return (count * _REST_OF_HALF_PI[angle.dtype] - angle) + count * math.pi / 2
