"""Reading and writing memory: plainly, at computed positions, and atomically. `take` reads a register."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from ..errors import WaveError
from ..ir.core import NO_VALUE, Buffer, Op, Type, union, without
from ..ir.dtypes import NAMES, STORAGE_ONLY, i1, i64
from ..ir.layout import Dim
from ..ir.tile_sizes import tile_size
from ..ops import leaves, memory
from ..ops.atomics import BITWISE
from ..ops.elementwise import broadcast, elementwise
from ..ops.indexed import Gather, Indexing, Previous, Scatter, plain_indexing
from .dimensions import check_whole, taken
from .memory import Memory
from .promotion import is_integer
from .register import Register, wrap
from .session import current
from .symbols import as_dim
from .values import as_condition, as_operand, as_value, converted, fitted


def read(
    m: Memory, at: Any = None, mask: Any = None, fill: Any = 0, elements_per_thread: Any = None
) -> Register:
    """The current tile of `m`, or with `at={D: positions}` its elements at those positions along `D`.

    What is out of range or masked reads as `fill`. `elements_per_thread` shortens a GPU's vectors.
    """
    current()  # outside a kernel, that is the mistake
    buffer = _buffer_of(m, "wave.read(memory)")
    indexing, positions = _indexing(m, at)
    conditions = [] if mask is None else [as_condition(mask, "a mask")]
    if indexing == plain_indexing(buffer.dims):
        value = _add_access(memory.read(buffer), elements_per_thread)
    else:
        in_range = _all(checks := _range_checks(indexing, positions))
        type = Type(indexing.reach(dict(zip(indexing.at, positions))), buffer.dtype)
        value = _add_access(Gather(type, (in_range, *positions), buffer, indexing), elements_per_thread)
        conditions += [in_range] if checks else []
    return _filled_unless(conditions, value, fill)


def take(x: Any, at: Any, fill: Any = 0) -> Register:
    """A register's elements at the positions that `at={D: positions}` gives, or `fill` out of range."""
    value = as_value(x)
    positions = _positions(at, value.dims, "the register")
    check_whole(value, [*positions], "take along", "Read the memory with at= instead.")
    checks = _range_checks(plain_indexing(value.dims, [*positions]), [*positions.values()])
    return _filled_unless(checks, taken(value, positions, _all(checks)), fill)


def _filled_unless(conditions: Sequence[Op], value: Op, fill: Any) -> Register:
    if not conditions:
        return wrap(value)
    add, otherwise = current().add, fitted(as_operand(fill).op, value.dtype)
    chosen = add(elementwise("where", _all(conditions), value, otherwise))
    return wrap(add(broadcast(chosen, union(value.dims, chosen.dims))))


def write(x: Any, m: Memory, at: Any = None, mask: Any = None, elements_per_thread: Any = None) -> None:
    """Writes `x`, cast and broadcast to fit. What is out of range or masked is dropped."""
    _write("write", x, m, at, mask, elements_per_thread)


def _atomic(name: str, function: str, meaning: str) -> Callable[..., Register]:
    def atomic(
        x: Any, m: Memory, at: Any = None, mask: Any = None, elements_per_thread: Any = None
    ) -> Register:
        return _previous(_write(name, x, m, at, mask, elements_per_thread, function))

    atomic.__name__ = atomic.__qualname__ = name
    atomic.__doc__ = f"""{meaning}

    It takes `write`'s arguments, and repeated positions all count. For each value it gives what the element
    held just before, or 0 if the value is masked or out of range.
    """
    return atomic


atomic_add = _atomic("atomic_add", "add", "Adds `x` to what `m` holds.")
atomic_max = _atomic("atomic_max", "maximum", "Leaves in `m` the greater of what it holds and `x`. NaN wins.")
atomic_min = _atomic("atomic_min", "minimum", "Leaves in `m` the lesser of what it holds and `x`. NaN wins.")
atomic_and = _atomic("atomic_and", "and", "Clears in `m` the bits that are clear in `x`.")
atomic_or = _atomic("atomic_or", "or", "Sets in `m` the bits that are set in `x`.")
atomic_xor = _atomic("atomic_xor", "xor", "Flips in `m` the bits that are set in `x`.")
atomic_exchange = _atomic("atomic_exchange", "exchange", "Replaces what `m` holds by `x`.")


def atomic_compare_exchange(
    expected: Any, x: Any, m: Memory, at: Any = None, mask: Any = None, elements_per_thread: Any = None
) -> Register:
    """An `atomic_exchange` that replaces only an element with the bits of `expected`."""
    call, function = "atomic_compare_exchange", "compare_exchange"
    return _previous(_write(call, x, m, at, mask, elements_per_thread, function, [expected]))


def _previous(update: Op) -> Register:
    assert isinstance(update, Scatter)
    session, buffer = current(), update.buffer
    type = Type(union(update.space, session.rows()), buffer.dtype)
    return wrap(session.add(Previous(type, (update,), buffer)))


def _add_access(op: Op, elements_per_thread: Any) -> Op:
    if elements_per_thread is not None:
        op = op.replace(
            elements_per_thread=tile_size(elements_per_thread, current().subs, "elements_per_thread")
        )
    return current().add(op)


def _write(
    call: str,
    x: Any,
    m: Memory,
    at: Any,
    mask: Any,
    width: Any,
    atomic: str | None = None,
    expected: Sequence[Any] = (),
) -> Op:
    session = current()
    buffer = _buffer_of(m, f"wave.{call}({'expected, ' * len(expected)}value, memory)")
    if buffer in session.constants:
        raise WaveError("a constant cannot be written", "Pass the tensor as a Memory argument.")
    if atomic in BITWISE and not is_integer(buffer.dtype):
        raise WaveError(f"{call} is not defined on {NAMES[buffer.dtype]}", "Use a memory of integers.")
    if atomic and buffer.dtype in (i1, *STORAGE_ONLY):
        raise WaveError(f"{call} is not defined on {NAMES[buffer.dtype]}", "Use a memory of i32 or f32.")
    indexing, positions = _indexing(m, at)
    value, *expected = (fitted(as_operand(each).op, buffer.dtype) for each in (x, *expected))
    condition = as_condition(True if mask is None else mask, "a mask")
    reach = indexing.reach(dict(zip(indexing.at, positions)))
    for role, op in ("value", value), ("mask", condition):
        if not atomic and (extra := without(op.dims, reach + session.rows())):
            raise WaveError(
                f"the {role} has dimension {extra[0]}, which `{buffer.name}` [{', '.join(reach)}] lacks",
                f"Reduce over {extra[0]} first, or write to a memory that has it.",
            )
    condition = _all([condition, *(scope.unfinished for scope in session.scopes if scope.unfinished)])
    session.written_arguments.add(m._name)
    if not atomic and indexing == plain_indexing(buffer.dims):
        return _add_access(memory.write(value, condition, buffer), width)
    operands = value, _all([condition, *_range_checks(indexing, positions)]), *positions, *expected
    return _add_access(Scatter(NO_VALUE, operands, buffer, indexing, atomic), width)


def _indexing(m: Memory, at: object) -> tuple[Indexing, list[Op]]:
    given = _positions(at, m._view.dims, f"`{m._name}`")
    given |= {dim: x for dim, x in current().positions().items() if dim in without(m._view.dims, [*given])}
    return m._view._replace(at=tuple(given)), [*given.values()]


def _positions(at: object, dims: Sequence[Dim], owner: str) -> dict[Dim, Op]:
    if not isinstance(at, Mapping | None):
        raise WaveError(f"at= must be a dict, not a {type(at).__name__}", "Write at={N: positions}.")
    by_dim = {as_dim(dim): as_operand(positions).op for dim, positions in (at or {}).items()}
    for dim, positions in by_dim.items():
        if dim not in dims:
            raise WaveError(
                f"at= names {dim}, which {owner} [{', '.join(dims)}] lacks",
                "Its keys are among those dimensions.",
            )
        if not is_integer(positions.dtype):
            raise WaveError(
                f"the positions along {dim} must be integers, not {NAMES[positions.dtype]}",
                "Divide with //, and cast registers with .to(wave.i64).",
            )
    return {dim: converted(op, i64) for dim, op in by_dim.items()}


def _range_checks(indexing: Indexing, positions: Sequence[Op]) -> list[Op]:
    """A loop's own position needs none."""
    add, own, checks = current().add, current().positions(), []
    for dim, position in zip(indexing.at, positions):
        if position is own.get(dim):
            continue
        above = add(elementwise("ge", position, add(leaves.constant(0, i64))))
        checks.append(_all([above, add(elementwise("lt", position, add(leaves.size(dim))))]))
    return checks


def _all(conditions: Sequence[Op]) -> Op:
    add = current().add
    if not conditions:
        return add(leaves.constant(True, i1))
    return reduce(lambda a, b: add(elementwise("and", a, b)), conditions)


def _buffer_of(m: object, usage: str) -> Buffer:
    if not isinstance(m, Memory):
        raise WaveError(
            f"expected a Memory argument of the kernel, got a {type(m).__name__}",
            f"Write {usage}, where memory is a parameter annotated Memory[...].",
        )
    return m._locate()
