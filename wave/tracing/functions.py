"""The elementwise functions of the language."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import WaveError
from ..ir.dtypes import NAMES, DType, i1, i8, i64, limits
from ..ops import elementwise as pointwise, leaves
from ..ops.elementwise import FUNCTIONS, Function, broadcast, elementwise
from .promotion import Operand, is_integer, result_dtype, settled
from .register import Register, wrap
from .session import current
from .symbols import as_dim, as_dims, as_dtype
from .values import apply, as_condition, as_operand, as_value, converted, fitted, require

__all__ = [
    "abs", "bitcast", "cast", "ceil", "cos", "erf", "exp", "exp2", "floor", "fma", "index", "log", "log2",
    "maximum", "minimum", "permute", "reciprocal", "rescale", "round", "rsqrt", "sigmoid", "sin", "sqrt",
    "tanh", "where",
]  # fmt: skip


def _unary(name: str, meaning: str, definition: Function) -> Callable[[Any], Register]:
    def function(x: Any) -> Register:
        return Register(apply(name, as_operand(x)))

    FUNCTIONS[name] = definition
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{meaning}, element by element."
    return function


def _sqrt(x: torch.Tensor) -> torch.Tensor:
    """On some CPUs, `torch.sqrt` is off by one in the last place."""
    return x.double().sqrt().to(x.dtype)


exp = _unary("exp", "e to the power of x", Function(torch.exp, "float", 13))
exp2 = _unary("exp2", "2 to the power of x", Function(torch.exp2, "float", 13))
log = _unary("log", "The natural logarithm", Function(torch.log, "float", 25))
log2 = _unary("log2", "The logarithm to base 2", Function(torch.log2, "float", 25))
sqrt = _unary("sqrt", "The square root", Function(_sqrt, "float", 8))
rsqrt = _unary("rsqrt", "1 / sqrt(x)", Function(torch.rsqrt, "float", 14))
tanh = _unary("tanh", "The hyperbolic tangent", Function(torch.tanh, "float", 25))
erf = _unary("erf", "The error function", Function(torch.erf, "float", 30))
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x))", Function(torch.sigmoid, "float", 20))
sin = _unary("sin", "The sine", Function(torch.sin, "float", 40))
cos = _unary("cos", "The cosine", Function(torch.cos, "float", 40))
abs = _unary("abs", "The absolute value", Function(torch.abs, "number"))
floor = _unary("floor", "The greatest integer not above x", Function(torch.floor, "number"))
ceil = _unary("ceil", "The least integer not below x", Function(torch.ceil, "number"))
round = _unary("round", "The nearest integer, halves to even", Function(torch.round, "number"))
reciprocal = _unary("reciprocal", "1 / x", Function(torch.reciprocal, "float", 6))


def maximum(a: Any, b: Any) -> Register:
    """The greater of each pair. NaN wins."""
    return Register(apply("maximum", as_operand(a), as_operand(b)))


def minimum(a: Any, b: Any) -> Register:
    """The lesser of each pair. NaN wins."""
    return Register(apply("minimum", as_operand(a), as_operand(b)))


def fma(a: Any, b: Any, c: Any) -> Register:
    """`a * b + c`, rounded only once where the processor can do that."""
    return Register(apply("fma", *map(as_operand, (a, b, c))))


def where(condition: Any, a: Any, b: Any) -> Register:
    """`a` where the condition holds, else `b`."""
    chooser = as_condition(condition, "the condition of wave.where")
    choices = as_operand(a), as_operand(b)
    dtype, weak = result_dtype(choices), all(choice.weak for choice in choices)
    if weak and chooser.dims:
        dtype, weak = settled(dtype), False
    convert = converted if dtype.is_floating_point else fitted  # as in PyTorch, -1e9 is -inf in f16
    op = elementwise("where", chooser, *(convert(choice.op, dtype) for choice in choices))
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
    inputs = {"x": x, "multiplier": multiplier, "shift": shift, "zero_point": zero_point}
    dtypes = {name: as_operand(value).op.dtype for name, value in inputs.items()} | {"dtype": as_dtype(dtype)}
    if name := next((name for name in dtypes if not is_integer(dtypes[name])), None):
        raise WaveError(
            f"rescale works on integers, but its `{name}` is {NAMES[dtypes[name]]}",
            "Write a real scale as multiplier / 2**shift.",
        )
    require(as_operand(shift).op, "shift")
    x, multiplier, shift, zero_point = (cast(value, i64) for value in inputs.values())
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
