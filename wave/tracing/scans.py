"""`scan` and `cumsum`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..errors import WaveError
from ..ir.core import Argument, Block, Op, Type, union
from ..ir.dtypes import NAMES, computed_in, i1, i64
from ..ir.layout import Dim
from ..ops.elementwise import broadcast, broadcast_dims, elementwise
from ..ops.leaves import constant, constant_value, index
from ..ops.scan import Scan
from . import reductions
from .dimensions import taken
from .loops import SeveralResults
from .promotion import check_computable
from .register import Register, wrap
from .session import current
from .size_guard import symbol
from .symbols import as_dim
from .values import as_flag, as_operand, as_value, converted, fitted

Combine = Callable[[Sequence[Op], Sequence[Op]], list[Op]]


def scan(combine: Callable[[Any, Any], Any], values: Any, *, dim: Any, reverse: bool = False) -> Any:
    """At each position along `dim`, all `values` up to it, joined by an associative `combine(left, right)`.

    `values` is a tuple of registers or a single one. `combine` and the result follow suit. `reverse`
    scans from the last position to the first, so that `left` is what lies at the later positions.
    """
    session, name = current(), as_dim(dim)
    several = isinstance(values, tuple | list | SeveralResults)
    ops = [as_value(value) for value in (values if several else [values])]
    _check_dim(ops, name)

    def on_ops(left: Sequence[Op], right: Sequence[Op]) -> list[Op]:
        sides = [tuple(map(wrap, side)) if several else wrap(side[0]) for side in (left, right)]
        return _fitted(combine(*sides), ops)

    flipped = _flipping(name) if as_flag(reverse, "reverse") else lambda x: x
    loop, ops = session.loop_over(name), [*map(flipped, ops)]
    if loop is None or constant_value(loop.bounds[0]) == 0:
        results = _scan(on_ops, ops, name)
    else:
        started = session.add(elementwise("ge", session.add(index(name)), loop.bounds[0]))
        results = _scan(_skipping_padding(on_ops), [*ops, started], name)[:-1]
    registers = tuple(wrap(flipped(result)) for result in results)
    return registers if several else registers[0]


def cumsum(x: Any, *, dim: Any, reverse: bool = False) -> Register:
    """The running sum along `dim`, or with `reverse` from its end. Integers give i64."""
    value = as_value(x)
    check_computable(value.dtype)
    dtype = value.dtype if value.dtype.is_floating_point else i64
    total: Register = scan(
        lambda a, b: a + b, wrap(converted(value, computed_in(dtype))), dim=dim, reverse=reverse
    )
    return total.to(dtype)


def _flipping(dim: Dim) -> Callable[[Op], Op]:
    """A function that reverses a value along `dim`: in a loop, each row's part of the tile."""
    session, name = current(), symbol(dim)
    here = wrap(session.add(index(dim)))
    if session.loop_over(dim):
        first, last = reductions.min(here, dim=name), reductions.max(here, dim=name)
        mirrored, exists = first + last - here, as_value((first <= here) & (here <= last))
    else:
        mirrored, exists = name - 1 - here, session.add(constant(True, i1))

    def flipped(x: Op) -> Op:
        moved = taken(x, {dim: as_value(mirrored)} if dim in x.dims else {}, exists)
        return session.add(broadcast(moved, union(x.dims, moved.dims)))

    return flipped


def _scan(combine: Combine, values: Sequence[Op], dim: Dim) -> list[Op]:
    session, dims = current(), broadcast_dims(values)
    left, right = ([Argument(Type(dims, value.dtype), ()) for value in values] for _ in range(2))
    with session.recording([*left, *right]) as recorded:
        yields = combine(left, right)
    ops = tuple(recorded)[2 * len(values) :]
    used = (*(operand for op in ops for operand in op.operands), *yields)
    captured = list(dict.fromkeys(value for value in used if value not in recorded))
    if any(dim in value.dims for value in captured):
        raise WaveError(
            f"the function that combines a scan's values uses another register that varies along {dim}",
            "Make that register one of the scanned values.",
        )
    combiner = Block(ops, (*left, *right, *captured), tuple(yields))
    dims = union(dims, *(value.dims for value in captured))
    values = [session.add(broadcast(value, dims)) for value in values]
    return [session.add(Scan(x.type, (*values, *captured), dim, combiner, i)) for i, x in enumerate(values)]


def _skipping_padding(combine: Combine) -> Combine:
    """`combine` with one more value, true from the loop's start on. Positions before that are left out."""

    def skipping(left: Sequence[Op], right: Sequence[Op]) -> list[Op]:
        pairs = zip(combine(left[:-1], right[:-1]), right)
        return [*(current().add(elementwise("where", left[-1], *pair)) for pair in pairs), right[-1]]

    return skipping


def _fitted(returned: Any, values: Sequence[Op]) -> list[Op]:
    results = returned if isinstance(returned, tuple | list) else [returned]
    if len(results) != len(values):
        raise WaveError(
            f"the scan has {len(values)} value(s), but its function returns {len(results)}",
            "Return one for each.",
        )
    ops = []
    for i, (value, (op, weak)) in enumerate(zip(values, map(as_operand, results))):
        if op.dtype != value.dtype and not weak:
            raise WaveError(
                f"the scan's value {i} is {NAMES[value.dtype]}, but its function returns {NAMES[op.dtype]}",
                "Cast the value before the scan, or the result in the function.",
            )
        ops.append(fitted(op, value.dtype))
    return ops


def _check_dim(values: Sequence[Op], dim: Dim) -> None:
    current().check_not_sliced([dim])
    dims = union(*(value.dims for value in values))
    if dim not in dims:
        raise WaveError(
            f"cannot scan along {dim}: the values have dimensions [{', '.join(dims)}]",
            "Name one of their own dimensions in dim=.",
        )
    if dim in current().bound_dims(dims):
        raise WaveError(
            f"cannot scan along {dim} inside a loop whose bounds vary along it: padding would enter",
            "Loop without those bounds, and mask the values with wave.where.",
        )
