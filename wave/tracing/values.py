"""Turns what users pass around (numbers, size expressions) into ops, and applies functions."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy
import sympy
import torch

from ..errors import WaveError, user_location
from ..ir.core import Op
from ..ir.dtypes import NAMES, DType, computed_in, f32, f64, i1, i64, limits
from ..ops import leaves
from ..ops.elementwise import FUNCTIONS, Elementwise, cast, elementwise
from .promotion import (
    BOOL,
    FLOAT,
    Operand,
    Traced,
    category,
    check_computable,
    is_integer,
    result_dtype,
    settled,
)
from .requirements import Requirement
from .scalar_expressions import is_computable, sources
from .session import current
from .size_guard import SameDimension, Symbolic, as_sympy

_SYMPY_FUNCTIONS = {
    sympy.Add: "add", sympy.Mul: "mul", sympy.Max: "maximum", sympy.Min: "minimum", sympy.Mod: "mod",
    sympy.Abs: "abs", sympy.log: "log", sympy.exp: "exp", sympy.And: "and", sympy.Or: "or",
    sympy.Lt: "lt", sympy.Le: "le", sympy.Gt: "gt", sympy.Ge: "ge", sympy.Eq: "eq", sympy.Ne: "ne",
    sympy.Not: "invert", sympy.Xor: "xor",
}  # fmt: skip

_REFUSED_CATEGORIES = {"number": (BOOL,), "integer": (BOOL, FLOAT), "bits": (FLOAT,)}
_MODULAR = ("add", "sub", "mul", "fma", "and", "or", "xor")
"""These functions give the same wrapped result whether or not an operand is wrapped first."""


def as_operand(value: object) -> Operand:
    if isinstance(value, Traced):
        current().check_visible(value._operand.op)
        return value._operand
    if isinstance(value, sympy.Basic | Symbolic):
        return _size_expression(as_sympy(value), {})
    if isinstance(value, SameDimension):
        value.refuse()
    if isinstance(value, bool | numpy.bool_):
        return _literal(bool(value), i1)
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise WaveError(f"{value} does not fit in 64 bits", "Write it as a float.")
        return _literal(int(value), i64)
    if isinstance(value, numbers.Real):
        return _literal(float(value), f64)
    current()  # outside a kernel, that is the mistake
    kind = "loop's results" if type(value).__name__ == "SeveralResults" else type(value).__name__
    way_out = {
        "Memory": "Read it first: wave.read(x).",
        "Tensor": "Pass the tensor to the kernel as a Memory argument, and read it.",
        "ndarray": "Pass the array to the kernel as a Memory argument, and read it.",
        "function": "Call it. A Register takes its value as in Register[M, f32](0).",
        "loop's results": "Take one of the loop's results, by indexing or unpacking.",
    }
    raise WaveError(
        f"expected a register or a number, got a {kind}",
        way_out.get(kind, "Use a register, a Python number or an expression in symbols."),
    )


def as_value(value: object) -> Op:
    """`value` as an op with a definite dtype: a weak float becomes f32."""
    op, weak = as_operand(value)
    return converted(op, settled(op.dtype)) if weak else op


def as_condition(value: object, role: str) -> Op:
    op = as_operand(value).op
    if op.dtype != i1:
        raise WaveError(f"{role} must be i1, not {NAMES[op.dtype]}", "Use a comparison, such as x != 0.")
    return op


def as_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | numpy.bool_):
        raise WaveError(
            f"{name}= must be True or False when the kernel is traced",
            "Pass it as a wave.constexpr argument.",
        )
    return bool(value)


def converted(op: Op, dtype: DType) -> Op:
    return op if op.dtype == dtype else current().add(cast(op, dtype))


def fitted(op: Op, dtype: DType) -> Op:
    """Converts where the user wrote no cast. A scalar must survive that: it may round, but not wrap."""
    if op.dtype != dtype and not _always_fits(op.dtype, dtype):
        require(op, NAMES[dtype])
    return converted(op, dtype)


def require(op: Op, condition: str) -> None:
    """Has the host check a `Requirement` of the value, unless it is one that only the kernel knows."""
    if is_computable(op):
        requirement = Requirement(op, condition, user_location())
        if sources(op):
            current().require(requirement)
        else:
            requirement.apply({}, {})


def _always_fits(source: DType, dtype: DType) -> bool:
    if dtype.is_floating_point:
        greatest = torch.finfo(source).max if source.is_floating_point else limits(source)[1]
        return greatest <= torch.finfo(dtype).max
    (low, high), (least, most) = limits(source), limits(dtype)
    return least <= low and high <= most


def apply(function: str, *operands: Operand, kind: type[Elementwise] = Elementwise) -> Operand:
    """An elementwise function, with PyTorch's promotion."""
    check_computable(*(operand.op.dtype for operand in operands))
    domain = FUNCTIONS[function].domain
    weak = all(operand.weak for operand in operands)
    dtype = result_dtype(operands)
    if domain == "float" and not dtype.is_floating_point:
        dtype = f64 if weak else f32
    if category(dtype) in _REFUSED_CATEGORIES.get(domain, ()):
        raise WaveError(
            f"`{function}` is not defined on {NAMES[dtype]}",
            "Cast the operands first, as in x.to(wave.i32).",
        )
    ops, working = [operand.op for operand in operands], computed_in(dtype)
    if domain == "compare":
        working = computed_in(dtype := _comparison_dtype(dtype, operands))
    elif is_integer(dtype):
        working = _integer_dtype(function, dtype, ops)
    # Only a scalar skips the rounding to 16 bits on its way to f32, and not into a comparison.
    ops = [converted(op, dtype) if op.dims or domain == "compare" else op for op in ops]
    call = elementwise(function, *(converted(op, working) for op in ops))
    result = current().add(kind(call.type, call.operands, function))
    return Operand(result if domain == "compare" else converted(result, dtype), weak)


def _integer_dtype(function: str, dtype: DType, operands: Sequence[Op]) -> DType:
    """What a function with a result of `dtype` computes in, so that no scalar wraps on its way in."""
    last = operands[-1]
    if function == "pow":
        require(last, "exponent")
    # A size may well be 0, where nothing is left to divide.
    if function in ("floordiv", "mod") and {x.kind for x in sources(last)} != {"size"}:
        require(last, "divisor")
    if function == "and" and not dtype.is_signed:
        return dtype  # the bits of a mask such as ~1 that do not fit meet zeros
    wider = [op for op in operands if not op.dims and not _always_fits(op.dtype, dtype)]
    for op in wider:
        require(op, NAMES[dtype])
    return dtype if function in _MODULAR or all(map(is_computable, wider)) else i64


def _comparison_dtype(dtype: DType, operands: Sequence[Operand]) -> DType:
    """An integer that may not fit the register's dtype must not wrap before it is compared."""
    if dtype.is_floating_point:
        return dtype
    least, greatest = limits(dtype)
    for op, _ in operands:
        known = leaves.constant_value(op)
        low, high = limits(op.dtype) if known is None else (known, known)
        if low < least or high > greatest:
            return i64
    return dtype


def _literal(value: bool | int | float, dtype: DType) -> Operand:
    return Operand(current().add(leaves.constant(value, dtype)), weak=True)


def _size_expression(expression: Any, done: dict[Any, Operand]) -> Operand:
    """Turns a sympy expression into ops. `done` caches its subexpressions, which may repeat many times."""
    if (key := (type(expression), expression)) not in done:
        done[key] = _size_operation(expression, done)
    return done[key]


def _size_operation(expression: Any, done: dict[Any, Operand]) -> Operand:
    session = current()
    if expression.is_Symbol:
        if expression.name in session.subs and expression.name not in session.sizes:
            return as_operand(session.subs[expression.name])
        session.check_sized(expression.name)
        return Operand(session.add(leaves.size(expression.name)), weak=True)
    if expression is sympy.zoo:
        raise WaveError("a size is divided by zero", "Divide it by a number other than 0.")
    if expression in (sympy.true, sympy.false):
        return as_operand(bool(expression))
    if expression.is_number and expression.is_extended_real:
        return as_operand(int(expression) if expression.is_Integer else float(expression))
    if expression.func in (sympy.floor, sympy.ceiling):
        return _rounded(expression, done)
    operands = [_size_expression(argument, done) for argument in expression.args]
    if expression.is_Pow:
        exact = expression.exp.is_Integer and expression.exp >= 0
        base = operands[0] if exact else Operand(converted(operands[0].op, f64), weak=True)
        return apply("pow", base, operands[1])
    if expression.func not in _SYMPY_FUNCTIONS:
        raise WaveError(
            f"cannot compute the size expression {expression}",
            "Use arithmetic, comparisons, Min, Max, floor, ceiling, sqrt, log or exp.",
        )
    function = _SYMPY_FUNCTIONS[expression.func]
    if len(operands) == 1:
        return apply(function, *operands)
    return reduce(lambda left, right: apply(function, left, right), operands)


def _rounded(expression: Any, done: dict[Any, Operand]) -> Operand:
    """sympy spells `N // 3` as floor(N/3); dividing the integers keeps it exact."""
    top, bottom = (
        _size_expression(part, done) for part in sympy.together(expression.args[0]).as_numer_denom()
    )
    if expression.func is sympy.floor:
        result = apply("floordiv", top, bottom)
    else:
        result = apply("neg", apply("floordiv", apply("neg", top), bottom))
    return Operand(converted(result.op, i64), weak=True)
