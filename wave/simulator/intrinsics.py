"""The intrinsics whose result depends only on a thread's own operands.

Where hardware approximates a function, the simulator gives the nearest float to the true value.
"""

from __future__ import annotations

import operator
import re
from functools import partial, reduce

import numpy as np

from . import packing
from .arithmetic import binary, on_floats, on_signed, on_unsigned
from .fault import unknown
from .ir import Instruction, Type
from .rounding import directed_add, flushed, fma
from .values import (
    Array,
    Operation,
    Value,
    bitcast,
    joined,
    real,
    reinterpreted,
    rounded,
    signed,
    unsigned,
    wrapped,
)

_TYPE_SUFFIXES = re.compile(r"(\.(v\d+)?([ifp]\d+|bf16))+$")
_NVVM_MODIFIERS = re.compile(r"\.(approx|full|ftz|rn|f|d|b?f16x2)\b")


def stem(callee: str) -> str:
    """An intrinsic's name without `@llvm.` and the types it is overloaded on."""
    return _TYPE_SUFFIXES.sub("", callee.removeprefix("@llvm."))


def _precisely(function: Operation) -> Operation:
    return lambda *xs: function(*(x.astype(np.float64) for x in xs)).astype(xs[0].dtype)


def _ordering_zeros(extreme: Operation, signs: Operation) -> Operation:
    """`extreme` with -0 below +0, which NumPy leaves open. `signs` combines the bits of equal operands."""

    def choose(a: Array, b: Array) -> Value:
        bits = f"u{a.itemsize}"
        return np.where(a == b, signs(a.view(bits), b.view(bits)).view(a.dtype), extreme(a, b))

    return choose


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _median(a: Array, b: Array, c: Array) -> Value:
    """AMD's `fmed3`, which gives the least number if there is a NaN."""
    least, most = _FLOAT["minnum"], _FLOAT["maxnum"]
    has_nan = np.isnan(a) | np.isnan(b) | np.isnan(c)
    return np.where(has_nan, least(least(a, b), c), most(least(a, b), least(most(a, b), c)))


_FLOAT: dict[str, Operation] = {
    "fabs": np.abs,
    "copysign": np.copysign,
    "canonicalize": np.positive,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": _round_half_away,
    **dict.fromkeys(("roundeven", "rint", "nearbyint"), np.rint),
    **dict.fromkeys(("fma", "fmuladd"), fma),
    **dict.fromkeys(("maxnum", "maximumnum"), _ordering_zeros(np.fmax, operator.and_)),
    **dict.fromkeys(("minnum", "minimumnum"), _ordering_zeros(np.fmin, operator.or_)),
    "maximum": _ordering_zeros(np.maximum, operator.and_),
    "minimum": _ordering_zeros(np.minimum, operator.or_),
    **{name: _precisely(getattr(np, name)) for name in ("exp", "exp2", "log", "log2", "log10", "sin", "cos")},
    "pow": _precisely(np.power),
}
_HARDWARE: dict[str, Operation] = {
    **{name: _FLOAT[name] for name in ("fabs", "sqrt", "floor", "ceil", "trunc", "fma")},
    **dict.fromkeys(("exp2", "ex2"), _FLOAT["exp2"]),
    **dict.fromkeys(("log", "lg2"), _FLOAT["log2"]),
    **dict.fromkeys(("rsq", "rsqrt"), _precisely(lambda x: 1 / np.sqrt(x))),
    "rcp": np.reciprocal,
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "fmax": _FLOAT["maxnum"],
    "fmin": _FLOAT["minnum"],
    "fmax.nan": _FLOAT["maximum"],
    "fmin.nan": _FLOAT["minimum"],
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
}


def operation(call: Instruction) -> Operation:
    name = stem(call.opcode)
    if call.operands:
        source = call.operands[0].type
        for family in _float, _integer, _reduction, _hardware:
            if function := family(name, source, call.type):
                return function
        if function := packing.operation(name, call.type):
            return function
    raise unknown(f"the intrinsic `{call.opcode[1:]}`")


def _float(name: str, source: Type, result: Type) -> Operation | None:
    match name:
        case "ldexp":
            return lambda x, n: rounded(np.ldexp(real(x, source), n.view(f"i{n.itemsize}")), result)
        case "frexp":
            return partial(_frexp, source, result)
        case "is.fpclass" | "amdgcn.class":
            return lambda x, classes: classes >> _float_class(x, source) & 1 != 0
        case "fptosi.sat" | "fptoui.sat":
            return lambda x: _saturated_integer(real(x, source), result, is_signed=name == "fptosi.sat")
    return on_floats(_FLOAT[name], source) if name in _FLOAT else None


def _frexp(source: Type, result: Type, x: Array) -> tuple[Array, Array]:
    fraction, exponent = np.frexp(real(x, source))
    return rounded(fraction, source), wrapped(exponent, result.members[1])


def _float_class(x: Array, type: Type) -> Value:
    """0 and 1 are the signalling and quiet NaNs; 2 to 9 run from -inf to +inf."""
    x = real(x, type)
    info, size = np.finfo(x.dtype), abs(x)
    rank = (size > 0).astype(np.uint32) + (size >= info.smallest_normal) + np.isinf(x)
    is_quiet = x.view(f"u{x.itemsize}") >> info.nmant - 1 & 1
    return np.where(np.isnan(x), is_quiet, np.where(np.signbit(x), 5 - rank, 6 + rank)).astype(np.uint32)


def _saturated_integer(x: Array, type: Type, is_signed: bool) -> Array:
    least, most = _range(type, is_signed)
    x = np.nan_to_num(x.astype(np.float64))
    inside = np.maximum(x, least).astype(np.int64 if is_signed else np.uint64)
    return wrapped(np.where(x >= most, most, inside), type)


def _range(type: Type, is_signed: bool) -> tuple[int, int]:
    least = -(1 << type.bits - 1) if is_signed else 0
    return least, least + (1 << type.bits) - 1


def _integer(name: str, source: Type, result: Type) -> Operation | None:
    bits = source.bits
    if checked := re.fullmatch(r"([su])(add|sub|mul)\.(sat|with\.overflow)", name):
        sign, function, kind = checked.groups()
        return partial(_checked, getattr(operator, function), source, sign == "s", kind == "sat")
    match name:
        case "smax" | "smin":
            return on_signed(np.maximum if name == "smax" else np.minimum, source)
        case "umax" | "umin":
            return np.maximum if name == "umax" else np.minimum
        case "abs":
            return lambda x, _: wrapped(abs(signed(x, source)), source)
        case "scmp":
            return lambda a, b: _three_way(signed(a, source), signed(b, source), result)
        case "ucmp":
            return lambda a, b: _three_way(a, b, result)
        case "fshl":
            return on_unsigned(lambda a, b, n: a << n % bits | b >> bits - n % bits, source)
        case "fshr":
            return on_unsigned(lambda a, b, n: a << bits - n % bits | b >> n % bits, source)
        case "ctpop":
            return lambda x: wrapped(np.bitwise_count(x), source)
        case "cttz":
            return lambda x, _: wrapped(np.bitwise_count(wrapped(~x & x - 1, source)), source)
        case "ctlz":
            return lambda x, _: wrapped(np.add.reduce([x >> bit == 0 for bit in range(bits)]), source)
        case "bswap":
            return lambda x: x.byteswap() >> 8 * x.itemsize - bits
        case "bitreverse":
            return lambda x: reduce(operator.or_, ((x >> i & 1) << bits - 1 - i for i in range(bits)))
        case "expect":
            return lambda x, _: x
    return None


def _three_way(a: Array, b: Array, type: Type) -> Array:
    return wrapped((a > b).astype(np.int8) - (a < b), type)


def _checked(
    function: Operation, type: Type, is_signed: bool, saturates: bool, *operands: Array
) -> Array | tuple[Array, Array]:
    exact = function(*((signed(x, type) if is_signed else unsigned(x)).astype(object) for x in operands))
    clamped = np.clip(exact, *_range(type, is_signed))
    return wrapped(clamped, type) if saturates else (wrapped(exact, type), exact != clamped)


def _reduction(name: str, source: Type, result: Type) -> Operation | None:
    prefix, _, kind = name.rpartition(".")
    if prefix != "vector.reduce":
        return None
    kind = {"fmax": "maxnum", "fmin": "minnum", "fmaximum": "maximum", "fminimum": "minimum"}.get(kind, kind)
    combine = binary(kind, result) or _float(kind, result, result) or _integer(kind, result, result)
    if combine is None:
        return None
    # `fadd` and `fmul` take a starting value before the vector.
    return lambda *operands: reduce(combine, joined(operands)[:, None])


def _hardware(name: str, source: Type, result: Type) -> Operation | None:
    match name:
        case "amdgcn.fmed3":
            return _median
        case "nvvm.fadd":
            return lambda a, b, mode: directed_add(a, b, mode.item())
        case "nvvm.d2i.lo" | "nvvm.d2i.hi":
            return lambda x: reinterpreted(x, np.uint32)[int(name.endswith("hi")), None]
        case "nvvm.lohi.i2d":
            return lambda low, high: bitcast(joined([low, high]), source, result)
    vendor, _, name = name.partition(".")
    function = _HARDWARE.get(_NVVM_MODIFIERS.sub("", name))
    if function is None or vendor not in ("amdgcn", "nvvm"):
        return None
    # AMD's approximations in f32 flush subnormals whatever the float mode.
    if ".ftz" in name or (vendor == "amdgcn" and source.bits == 32):
        return on_floats(lambda *xs: flushed(function(*map(flushed, xs))), source)
    return on_floats(function, source)
