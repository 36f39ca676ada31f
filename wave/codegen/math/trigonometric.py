"""`sin`, `cos` and `tan`, right for any finite angle."""

from __future__ import annotations

from ...ir.dtypes import f32, f64
from .angles import quarter_turns
from .division import divide
from .expr import Expr, fma, where
from .floats import bits, polynomial

# sin(r) = r + r^3 P(r^2) for |r| <= pi / 4. Relative error: 3.8e-9 and 3.6e-18.
_SINE = {
    f32: (-0.16666655, 0.00833216, -0.0001951525),
    f64: (
        -0.1666666666666663, 0.008333333333322113, -0.00019841269829585001, 2.7557313619754028e-06,
        -2.505074749873222e-08, 1.5896214366226984e-10,
    ),
}  # fmt: skip

# cos(r) = 1 + r^2 P(r^2) on the same interval. Relative error: 6.4e-11 and 3.9e-20.
_COSINE = {
    f32: (-0.5, 0.04166662, -0.0013886681, 2.4383524e-05),
    f64: (
        -0.5, 0.04166666666666647, -0.0013888888888861986, 2.480158728408774e-05, -2.75573131154861e-07,
        2.087558189535213e-09, -1.1353269674661969e-11,
    ),
}  # fmt: skip


def sin(x: Expr) -> Expr:
    return _flip_sign(_sine(*quarter_turns(abs(x))), bits(x))


def cos(x: Expr) -> Expr:
    turns, rest = quarter_turns(abs(x))
    return _sine(turns + 1, rest)


def tan(x: Expr) -> Expr:
    turns, rest = quarter_turns(abs(x))
    (sine, cosine), is_even = _near_zero(rest), (turns & 1).eq(0)
    return _flip_sign(divide(where(is_even, sine, -cosine), where(is_even, cosine, sine)), bits(x))


def _near_zero(rest: Expr) -> tuple[Expr, Expr]:
    """The sine and the cosine."""
    square = rest * rest
    sine = fma(rest, square * polynomial(square, _SINE[rest.dtype]), rest)
    return sine, polynomial(square, (1, *_COSINE[rest.dtype]))


def _sine(turns: Expr, rest: Expr) -> Expr:
    sine, cosine = _near_zero(rest)
    return _flip_sign(where((turns & 1).eq(0), sine, cosine), turns << 8 * turns.dtype.itemsize - 2)


def _flip_sign(x: Expr, pattern: Expr) -> Expr:
    """Negates `x` where the top bit of `pattern` is set."""
    return (bits(x) ^ (pattern & bits(x.like(-0.0)))).bitcast(x.dtype)
