"""New dimensions, factoring one into others, and renaming."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, overload

from ..errors import WaveError, user_location
from ..ir.core import Op, Type, union, without
from ..ir.dtypes import NAMES, i1, i64
from ..ir.layout import Dim
from ..ops.indexed import Reshape, Take, plain_indexing
from ..ops.leaves import constant, index
from ..ops.memory import Stage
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


@overload
def rename(x: Memory, names: Mapping[Any, Any], /) -> Memory: ...


@overload
def rename(x: Register, names: Mapping[Any, Any], /) -> Register: ...


def rename(x: Any, names: Mapping[Any, Any], /) -> Any:
    """A memory or a register under other names, of the same sizes. `{A: B, B: A}` swaps."""
    if isinstance(x, Memory):
        x._locate()
        new = _renaming(x._view.dims, names)
        axes = tuple(tuple(new.get(dim, dim) for dim in axis) for axis in x._view.axes)
        return Memory(x._name, x.dtype, x._view._replace(axes=axes), x._locate)
    session, value = current(), as_value(x)
    new = _renaming(value.dims, names)
    check_whole(value, [*new], "rename", "Rename the memory instead, or split it and loop over a factor.")
    positions = {old: session.add(index(dim)) for old, dim in new.items()}
    return wrap(taken(value, positions, session.add(constant(True, i1))))


def taken(value: Op, positions: Mapping[Dim, Op], in_range: Op) -> Op:
    """The value's elements at these positions. Those that are not `in_range` mean nothing."""
    if not positions:
        return value
    add, indexing = current().add, plain_indexing(value.dims, [*positions])
    source = value if isinstance(value, Stage) else add(Stage(value.type, (value,)))
    return add(
        Take(Type(indexing.reach(positions), value.dtype), (source, in_range, *positions.values()), indexing)
    )


def check_whole(value: Op, dims: Sequence[Dim], verb: str, way_out: str) -> None:
    """To move a register's elements along `dims` takes all of them, and no padding."""
    session = current()
    if looped := next(filter(session.loop_over, dims), None):
        raise WaveError(
            f"cannot {verb} {looped} inside the loop over it, where a register has only a tile of it", way_out
        )
    if row := next((row for row in session.bound_dims(value.dims) if row in dims), None):
        raise WaveError(
            f"cannot {verb} {row} inside a loop whose bounds vary along it: padding would enter",
            "Do that before the loop or after it, or loop without those bounds and mask with wave.where.",
        )


def _renaming(dims: Sequence[Dim], names: object) -> dict[Dim, Dim]:
    if not isinstance(names, Mapping):
        raise WaveError(
            f"wave.rename takes a dict, not a {type(names).__name__}", "Write wave.rename(x, {OLD: NEW})."
        )
    new = {as_dim(old): as_dim(dim) for old, dim in names.items()}
    _check_has(dims, [*new])
    renamed = [new.get(dim, dim) for dim in dims]
    if twice := next((dim for dim in renamed if renamed.count(dim) > 1), None):
        raise WaveError(
            f"[{', '.join(dims)}] would have dimension {twice} twice",
            f"Rename {twice} too, or make a new dimension with wave.dim.",
        )
    new = {old: dim for old, dim in new.items() if old != dim}
    for old, dim in new.items():
        _require_factoring(old, (dim,))
    return new


def _reshaped(value: Op, dims: tuple[Dim, ...], whole: Dim, parts: tuple[Dim, ...]) -> Register:
    _require_factoring(whole, parts)
    way_out = "Split the memory instead, and loop over one of the factors."
    check_whole(value, without(value.dims, dims), "split or merge", way_out)
    return wrap(current().add(Reshape(Type(dims, value.dtype), (value,), whole, parts)))


def _check_has(dims: Sequence[Dim], named: Sequence[Dim]) -> None:
    if missing := without(named, dims):
        raise WaveError(
            f"there is no dimension {missing[0]} in [{', '.join(dims)}]", "Name one of those dimensions."
        )


def _replaced(dims: Sequence[Dim], old: Sequence[Dim], new: Sequence[Dim]) -> tuple[Dim, ...]:
    if not old or not new:
        raise WaveError("a dimension needs at least one factor", "Name its factors, as in (A, B).")
    _check_has(dims, old)
    if repeated := [dim for dim in new if dim in dims]:
        raise WaveError(
            f"[{', '.join(dims)}] already has dimension {repeated[0]}", "Make a new one with wave.dim."
        )
    return union(*(new if dim in old else (dim,) for dim in dims))


def _require_factoring(whole: Dim, parts: tuple[Dim, ...]) -> None:
    for name in (whole, *parts):
        current().check_sized(name)
    current().require(Factoring(whole, parts, user_location()))
