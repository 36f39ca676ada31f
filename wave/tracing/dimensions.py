"""New dimensions, and factoring one into others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from ..errors import WaveError, user_location
from ..ir.core import Op, Type, union, without
from ..ir.dtypes import NAMES, i64
from ..ir.layout import Dim
from ..ops.indexed import Reshape
from .memory import Memory
from .promotion import is_integer
from .register import Register, wrap
from .scalar_expressions import is_computable
from .session import current
from .size_guard import symbol
from .size_rules import Definition, Factoring
from .symbols import LEADING, as_dim, as_dims
from .values import as_operand, as_value, converted


def dim(name: str, size: Any) -> Any:
    """A new dimension. Its size is an integer, an expression in sizes, or one in `int` arguments."""
    if not isinstance(name, str) or not name or name.startswith(LEADING):
        raise WaveError(f"{name!r} is no name for a dimension", 'Write wave.dim("G", size).')
    op = as_operand(size).op
    if not is_integer(op.dtype):
        raise WaveError(
            f"the size of {name} must be an integer, not {NAMES[op.dtype]}", "Divide sizes with //."
        )
    if not is_computable(op):
        raise WaveError(
            f"the size of {name} depends on what the kernel reads, but is needed before it runs",
            "Compute it from sizes and int arguments. To limit a loop by data, give it stop=.",
        )
    current().require(Definition(name, converted(op, i64), "wave.dim", user_location()))
    return symbol(name)


@overload
def split(x: Memory, whole: Any, parts: Sequence[Any], /) -> Memory: ...


@overload
def split(x: Register, whole: Any, parts: Sequence[Any], /) -> Register: ...


def split(x: Any, whole: Any, parts: Sequence[Any], /) -> Any:
    """A memory or a register with `whole` factored into `parts`, of which the last varies fastest."""
    name, factors = as_dim(whole), as_dims(parts)
    if not isinstance(x, Memory):
        value = as_value(x)
        return _reshaped(value, _replaced(value.dims, (name,), factors), name, factors)
    x._locate()
    _replaced(x._view.dims, (name,), factors)
    _require_factoring(name, factors)
    axes = tuple(_replaced(axis, (name,), factors) if name in axis else axis for axis in x._view.axes)
    return Memory(x._name, x.dtype, x._view._replace(axes=axes), x._locate)


def merge(x: Any, parts: Sequence[Any], whole: Any, /) -> Register:
    """A register with `parts` joined into `whole`, which stands where the first of them stood."""
    value, name, factors = as_value(x), as_dim(whole), as_dims(parts)
    return _reshaped(value, _replaced(value.dims, factors, (name,)), name, factors)


def _reshaped(value: Op, dims: tuple[Dim, ...], whole: Dim, parts: tuple[Dim, ...]) -> Register:
    session, removed = current(), without(value.dims, dims)
    _require_factoring(whole, parts)
    if looped := next(filter(session.loop_over, removed), None):
        raise WaveError(
            f"inside the loop over {looped}, a register has only a tile of it, "
            "which cannot be split or merged",
            "Split the memory instead, and loop over one of the factors.",
        )
    if row := next((row for row in session.bound_dims(value.dims) if row in removed), None):
        raise WaveError(
            f"cannot split or merge {row} inside a loop whose bounds vary along it: padding would enter",
            "Split the memory before the loop, and give the bounds the factors as their dimensions.",
        )
    return wrap(session.add(Reshape(Type(dims, value.dtype), (value,), whole, parts)))


def _replaced(dims: Sequence[Dim], old: Sequence[Dim], new: Sequence[Dim]) -> tuple[Dim, ...]:
    if not old or not new:
        raise WaveError("a dimension needs at least one factor", "Name its factors, as in (A, B).")
    if missing := without(old, dims):
        raise WaveError(
            f"there is no dimension {missing[0]} in [{', '.join(dims)}]", "Name one of those dimensions."
        )
    if repeated := [dim for dim in new if dim in dims]:
        raise WaveError(
            f"[{', '.join(dims)}] already has dimension {repeated[0]}", "Make a new one with wave.dim."
        )
    return union(*(new if dim in old else (dim,) for dim in dims))


def _require_factoring(whole: Dim, parts: tuple[Dim, ...]) -> None:
    for name in (whole, *parts):
        current().check_sized(name)
    current().require(Factoring(whole, parts, user_location()))
