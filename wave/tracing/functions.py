"""The elementwise functions of the language."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..errors import WaveError
from ..ir.dtypes import DType
from ..ops import leaves
from ..ops.elementwise import broadcast, elementwise
from .promotion import Operand, result_dtype, settled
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
