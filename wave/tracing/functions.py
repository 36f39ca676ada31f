"""The elementwise functions of the language."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..errors import WaveError
from ..ir.dtypes import NAMES, DType, i1, i8, i64, limits
from ..ops import elementwise as pointwise
from ..ops import leaves
from ..ops.elementwise import broadcast, elementwise
from .promotion import Operand, category, result_dtype, settled
from .register import Register, wrap
from .session import current
from .symbols import as_dim, as_dims, as_dtype
from .values import apply, as_condition, as_operand, as_value, converted, filler


def _unary(name: str, meaning: str) -> Callable[[Any], Register]:
    def function(x: Any) -> Register:
        return Register(apply(name, as_operand(x)))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{meaning}, element by element."
    return function


exp = _unary("exp", "e to the power of x")
exp2 = _unary("exp2", "2 to the power of x")
log = _unary("log", "The natural logarithm")
log2 = _unary("log2", "The logarithm to base 2")
sqrt = _unary("sqrt", "The square root")
rsqrt = _unary("rsqrt", "1 / sqrt(x)")
tanh = _unary("tanh", "The hyperbolic tangent")
erf = _unary("erf", "The error function")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x))")
sin = _unary("sin", "The sine")
cos = _unary("cos", "The cosine")
abs = _unary("abs", "The absolute value")
floor = _unary("floor", "The greatest integer not above x")
ceil = _unary("ceil", "The least integer not below x")
round = _unary("round", "The nearest integer, halves to even")
reciprocal = _unary("reciprocal", "1 / x")


def maximum(a: Any, b: Any) -> Register:
    """The greater of each pair. NaN wins."""
    return Register(apply("maximum", as_operand(a), as_operand(b)))


def minimum(a: Any, b: Any) -> Register:
    """The lesser of each pair. NaN wins."""
    return Register(apply("minimum", as_operand(a), as_operand(b)))


def where(condition: Any, a: Any, b: Any) -> Register:
    """`a` where the condition holds, else `b`."""
    chooser = as_condition(condition, "the condition of wave.where")
    choices = as_operand(a), as_operand(b)
    dtype, weak = result_dtype(choices), all(choice.weak for choice in choices)
    if weak and chooser.dims:
        dtype, weak = settled(dtype), False
    op = elementwise("where", chooser, *(filler(choice, dtype) for choice in choices))
    return Register(Operand(current().add(op), weak))


def cast(x: Any, dtype: DType) -> Register:
    """`x` in another element type."""
    return wrap(converted(as_operand(x).op, as_dtype(dtype)))


def bitcast(x: Any, dtype: DType) -> Register:
    """The bits of `x`, as another element type of the same size."""
    value, dtype = as_value(x), as_dtype(dtype)
    if value.dtype.itemsize != dtype.itemsize or i1 in (value.dtype, dtype):
        raise WaveError(
            f"{NAMES[value.dtype]} and {NAMES[dtype]} do not have the same number of bits",
            "To convert the value, use x.to(dtype). To unpack narrower fields, use shifts and masks.",
        )
    return wrap(current().add(pointwise.bitcast(value, dtype)))


def rescale(x: Any, multiplier: Any, shift: Any, zero_point: Any = 0, dtype: DType = i8) -> Register:
    """Requantizes integers: `x * multiplier / 2**shift`, halves up, plus `zero_point`, clamped to `dtype`."""
    given = {"x": x, "multiplier": multiplier, "shift": shift, "zero_point": zero_point}
    dtypes = {name: as_operand(value).op.dtype for name, value in given.items()} | {"dtype": as_dtype(dtype)}
    for name in (name for name in dtypes if category(dtypes[name]) != 1):
        raise WaveError(
            f"rescale works on integers, but its `{name}` is {NAMES[dtypes[name]]}",
            "Write a real scale as multiplier / 2**shift.",
        )
    if not 0 <= (leaves.constant_value(as_operand(shift).op) or 0) <= 62:
        raise WaveError(f"rescale cannot shift by {shift}", "Use a shift from 0 to 62.")
    x, multiplier, shift, zero_point = (cast(value, i64) for value in given.values())
    scaled = ((x * multiplier + ((1 << shift) >> 1)) >> shift) + zero_point
    least, greatest = limits(dtype)
    return cast(minimum(maximum(scaled, least), greatest), dtype)


def permute(x: Any, dims: Sequence[Any]) -> Register:
    """`x` with its dimensions in the given order, which a returned tensor then has."""
    value, order = as_value(x), as_dims(dims)
    if set(order) != set(value.dims):
        raise WaveError(
            f"[{', '.join(order)}] is no reordering of the value's dimensions [{', '.join(value.dims)}]",
            "Name each of them once.",
        )
    return wrap(current().add(broadcast(value, order)))


def index(dim: Any) -> Register:
    """The position along the whole of `dim`, as i64."""
    return wrap(current().add(leaves.index(as_dim(dim))))
