"""The elementwise functions of the language."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import WaveError
from ..ir.dtypes import NAMES, DType, i1, i8, i64, limits
from ..ops import elementwise as pointwise, leaves
from ..ops.elementwise import FUNCTIONS, Clamp, Detach, Function, broadcast, elementwise
from .promotion import Operand, is_integer, result_dtype, settled
from .randomness import rand, randn
from .register import Register, wrap
from .session import current
from .symbols import as_dim, as_dims, as_dtype
from .values import apply, as_condition, as_operand, as_value, converted, fitted, require

__all__ = [
    "abs", "acos", "asin", "atan", "atan2", "bitcast", "cast", "ceil", "clamp", "cos", "cosh", "detach",
    "erf", "exp", "exp2", "expm1", "floor", "fma", "index", "isinf", "isnan", "log", "log1p", "log2", "log10",
    "maximum", "minimum", "permute", "rand", "randn", "reciprocal", "rescale", "round", "rsqrt", "sigmoid",
    "sign", "sin", "sinh", "sqrt", "tan", "tanh", "trunc", "where",
]  # fmt: skip


def _unary(name: str, meaning: str, definition: Function) -> Callable[[Any], Register]:
    def function(x: Any) -> Register:
        return Register(apply(name, as_operand(x)))

    FUNCTIONS[name] = definition
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{meaning}, element by element."
    return function


def _in_f64(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """On some CPUs, `torch.sqrt` is off by one in the last place, and `sinh` and `cosh` overflow early."""
    return lambda x: function(x.double()).to(x.dtype)


def _smooth(reference: Callable[..., torch.Tensor], cost: int, slope: Callable[[Any, Any], Any]) -> Function:
    """`slope` gives the derivative from the operand and the result."""
    return Function(reference, "float", cost, lambda g, y, x: g * slope(x, y))


def _inverse(reference: Callable[..., torch.Tensor], cost: int, slope: Callable[[Any, Any], Any]) -> Function:
    """`slope` gives the derivative's reciprocal."""
    return Function(reference, "float", cost, lambda g, y, x: g / slope(x, y))


_LN_2, _LN_10, _ERF_SLOPE = math.log(2), math.log(10), 2 / math.sqrt(math.pi)

exp = _unary("exp", "e to the power of x", _smooth(torch.exp, 13, lambda x, y: y))
exp2 = _unary("exp2", "2 to the power of x", _smooth(torch.exp2, 13, lambda x, y: y * _LN_2))
expm1 = _unary("expm1", "exp(x) - 1, accurate near 0", _smooth(torch.expm1, 18, lambda x, y: y + 1))
log = _unary("log", "The natural logarithm", _inverse(torch.log, 25, lambda x, y: x))
log2 = _unary("log2", "The logarithm to base 2", _inverse(torch.log2, 25, lambda x, y: x * _LN_2))
log10 = _unary("log10", "The logarithm to base 10", _inverse(torch.log10, 32, lambda x, y: x * _LN_10))
log1p = _unary("log1p", "log(1 + x), accurate near 0", _inverse(torch.log1p, 35, lambda x, y: x + 1))
sqrt = _unary("sqrt", "The square root", _inverse(_in_f64(torch.sqrt), 8, lambda x, y: y * 2))
rsqrt = _unary(
    "rsqrt", "1 / sqrt(x)", Function(torch.rsqrt, "float", 14, lambda g, y, x: g * y * y * y * -0.5)
)
sinh = _unary("sinh", "The hyperbolic sine", _smooth(_in_f64(torch.sinh), 30, lambda x, y: x.call("cosh")))
cosh = _unary("cosh", "The hyperbolic cosine", _smooth(_in_f64(torch.cosh), 30, lambda x, y: x.call("sinh")))
tanh = _unary("tanh", "The hyperbolic tangent", _smooth(torch.tanh, 25, lambda x, y: 1 - y * y))
erf = _unary(
    "erf", "The error function", _smooth(torch.erf, 30, lambda x, y: (-x * x).call("exp") * _ERF_SLOPE)
)
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x))", _smooth(torch.sigmoid, 20, lambda x, y: y * (1 - y)))
sin = _unary("sin", "The sine", _smooth(torch.sin, 40, lambda x, y: x.call("cos")))
cos = _unary("cos", "The cosine", _smooth(torch.cos, 40, lambda x, y: -x.call("sin")))
tan = _unary("tan", "The tangent", _smooth(torch.tan, 45, lambda x, y: y * y + 1))
asin = _unary("asin", "The inverse sine", _smooth(torch.asin, 25, lambda x, y: (1 - x * x).call("rsqrt")))
acos = _unary("acos", "The inverse cosine", _smooth(torch.acos, 28, lambda x, y: -(1 - x * x).call("rsqrt")))
atan = _unary("atan", "The inverse tangent", _inverse(torch.atan, 28, lambda x, y: x * x + 1))
abs = _unary(
    "abs",
    "The absolute value",
    Function(torch.abs, "number", 1, lambda g, y, x: (x > 0).where(g, (x < 0).where(-g, 0))),
)
floor = _unary("floor", "The greatest integer not above x", Function(torch.floor, "number"))
ceil = _unary("ceil", "The least integer not below x", Function(torch.ceil, "number"))
trunc = _unary("trunc", "The nearest integer toward 0", Function(torch.trunc, "number", 3))
round = _unary("round", "The nearest integer, halves to even", Function(torch.round, "number"))
reciprocal = _unary("reciprocal", "1 / x", Function(torch.reciprocal, "float", 6, lambda g, y, x: -g * y * y))


def atan2(y: Any, x: Any) -> Register:
    """The angle of the point (x, y), from -pi to pi."""
    return Register(apply("atan2", as_operand(y), as_operand(x)))


def sign(x: Any) -> Register:
    """1 where `x` is positive, -1 where it is negative, and otherwise 0, also for NaN."""
    value = Register(operand := as_operand(x))
    signs = where(value > 0, 1, where(value < 0, -1, 0)) if value.dtype.is_signed else value > 0
    return Register(Operand(converted(as_operand(signs).op, value.dtype), operand.weak))


def isnan(x: Any) -> Register:
    """Whether each element is NaN."""
    return Register(apply("ne", as_operand(x), as_operand(x)))


def isinf(x: Any) -> Register:
    """Whether each element is an infinity, of either sign."""
    value = Register(as_operand(x))
    return abs(value if value.dtype.is_floating_point else value * 1.0) == math.inf


def clamp(x: Any, min: Any = None, max: Any = None) -> Register:
    """`x`, but at least `min` and at most `max`, which wins if they cross. NaN in any of them wins."""
    if min is None and max is None:
        raise WaveError("wave.clamp has neither `min` nor `max`", "Give it at least one of them.")
    for function, limit in ("maximum", min), ("minimum", max):
        x = x if limit is None else Register(apply(function, as_operand(x), as_operand(limit), kind=Clamp))
    return Register(as_operand(x))


def detach(x: Any) -> Register:
    """`x`, through which no gradient flows."""
    op, weak = as_operand(x)
    return Register(
        Operand(current().add(Detach(op.type, (op,))) if op.dtype.is_floating_point else op, weak)
    )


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
