"""Lowers elementwise functions, casts and reductions across lanes to MLIR."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from ..ir.dtypes import DType, i1
from .math import (
    arcs,
    arithmetic,
    casts,
    division,
    erf,
    exponential,
    floats,
    logarithm,
    philox,
    power,
    trigonometric,
)
from .math.expr import Expr, fma, where
from .mlir import Value, Writer

_LOWERINGS: dict[str, Callable[..., Expr]] = {
    "add": arithmetic.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "fma": fma,
    "neg": operator.neg,
    "abs": operator.abs,
    "maximum": arithmetic.maximum,
    "minimum": arithmetic.minimum,
    "floordiv": division.floordiv,
    "mod": division.mod,
    "pow": power.power,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": Expr.eq,
    "ne": Expr.ne,
    "where": where,
    # Integers only.
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "invert": operator.invert,
    "shl": arithmetic.shift_left,
    "shr": arithmetic.shift_right,
    "philox": philox.philox,
    # Addresses only: nothing is negative and the divisor is not zero.
    "quotient": lambda a, b: division.of_addresses(a, "arith.divui", b),
    "remainder": lambda a, b: division.of_addresses(a, "arith.remui", b),
    # Floats only.
    "fmax": lambda a, b: a.call("llvm.intr.maxnum", b),
    "div": division.divide,
    "reciprocal": lambda x: division.divide(x.like(1), x),
    "sqrt": floats.sqrt,
    "rsqrt": lambda x: 1 / floats.sqrt(x),
    "floor": floats.floor,
    "ceil": lambda x: x.apply("math.ceil"),
    "trunc": lambda x: floats.copysign(floats.floor(abs(x)), x),
    "round": floats.round_to_even,
    "exp": exponential.exp,
    "exp_of_nonpositive": exponential.exp_of_nonpositive,
    "exp2": exponential.exp2,
    "native_exp2": exponential.native_exp2,
    "expm1": exponential.expm1,
    "sigmoid": exponential.sigmoid,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "erf": erf.erf,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": arcs.asin,
    "acos": arcs.acos,
    "atan": arcs.atan,
    "atan2": arcs.atan2,
}


def lower(out: Writer, function: str, operands: Sequence[Value]) -> Value:
    """The operands share one width and, but for `where`'s condition, one dtype.

    Of the functions here only `where` takes 8- and 16-bit floats.
    """
    return _LOWERINGS[function](*(Expr(out, x) for x in operands)).value


def cast(out: Writer, x: Value, dtype: DType) -> Value:
    """A float that `dtype` cannot hold becomes an unspecified integer, never poison."""
    return casts.cast(Expr(out, x), dtype).value


def reduce_lanes(out: Writer, function: str, x: Value) -> Value:
    """Combines the lanes of `x`, whose width is a power of two, by add, mul, maximum or minimum."""
    if x.dtype == i1 and x.width > 1:
        kind = "or" if function in ("add", "maximum") else "and"
        return out.op(f"vector.reduction <{kind}>, {x} : {x.type} into i1", i1, 1)
    while x.width > 1:
        half = x.width // 2
        x = lower(out, function, [_lanes(out, x, start, half) for start in (0, half)])
    return x


def _lanes(out: Writer, x: Value, start: int, count: int) -> Value:
    return out.element(x, start) if count == 1 else out.shuffle(x, x, range(start, start + count))
