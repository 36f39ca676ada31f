"""`Memory`: tensor arguments, and reading and writing them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any, NoReturn

from ..errors import WaveError
from ..ir.core import Buffer, Op, without
from ..ir.dtypes import DType
from ..ir.layout import Dim
from ..ops import memory
from ..ops.elementwise import broadcast, elementwise
from .register import Register, wrap
from .session import current
from .symbols import as_dims, as_dtype, symbol
from .values import as_condition, as_operand, converted, filler


class AddressSpace(Enum):
    """Overrides whether an `mma` operand is staged through on-chip memory."""

    GLOBAL = "global"
    SHARED = "shared"


GLOBAL = AddressSpace.GLOBAL
SHARED = AddressSpace.SHARED


@dataclass(frozen=True)
class MemoryType:
    dims: tuple[Dim, ...]
    dtype: DType | None
    address_space: AddressSpace | None


class Memory:
    """A tensor argument: `Memory[M, N]`, `Memory[M, N, f16]` or `Memory[M, N, SHARED, f16]`."""

    def __init__(self, name: str, buffer: Buffer) -> None:
        """Arguments that are the same tensor share one buffer."""
        self._name, self._buffer = name, buffer

    def __class_getitem__(cls, spelling: Any) -> MemoryType:
        parts = list(spelling) if isinstance(spelling, tuple) else [spelling]
        if any(part is Ellipsis for part in parts):
            raise WaveError(
                "Memory[...] with any leading dimensions is not supported",
                "Name each dimension, or flatten the tensor.",
            )
        dtype = as_dtype(parts.pop()) if parts and isinstance(parts[-1], DType) else None
        address_space = parts.pop() if parts and isinstance(parts[-1], AddressSpace) else None
        return MemoryType(as_dims(parts), dtype, address_space)

    @property
    def dims(self) -> tuple[Any, ...]:
        """The dimensions, as symbols."""
        return tuple(symbol(dim) for dim in self._buffer.dims)

    @property
    def dtype(self) -> DType:
        return self._buffer.dtype

    def _refuse(self, *_: object) -> NoReturn:
        name = self._name
        raise WaveError(
            f"`{name}` is a Memory, which can only be read and written",
            f"Use wave.read({name}) and wave.write(value, {name}).",
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __pow__ = __matmul__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = __setitem__ = _refuse
    __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Memory({self._name}[{', '.join(self._buffer.dims)}])"


def read(m: Memory, *, mask: Any = None, fill: Any = 0, elements_per_thread: Any = None) -> Register:
    """The current tile of `m`. Where `mask` is false it holds `fill`. `elements_per_thread` is a hint."""
    session, buffer = current(), _buffer_of(m, "wave.read(memory)")
    value = session.add(memory.read(buffer))
    if mask is None:
        return wrap(value)
    otherwise = filler(as_operand(fill), buffer.dtype)
    chosen = session.add(elementwise("where", as_condition(mask, "a mask"), value, otherwise))
    return wrap(session.add(broadcast(chosen, buffer.dims + without(chosen.dims, buffer.dims))))


def write(x: Any, m: Memory, *, mask: Any = None, elements_per_thread: Any = None) -> None:
    """Writes `x` where `mask` is true, cast and broadcast to fit. `elements_per_thread` is a hint."""
    buffer = _buffer_of(m, "wave.write(value, memory)")
    value = converted(as_operand(x).op, buffer.dtype)
    condition = as_condition(True if mask is None else mask, "a mask")
    _check_fits(value, "value", buffer)
    _check_fits(condition, "mask", buffer)
    current().add(memory.write(value, condition, buffer))
    current().written_arguments.add(m._name)


def _check_fits(op: Op, role: str, buffer: Buffer) -> None:
    for dim in without(op.dims, buffer.dims + current().bound_dims()):
        raise WaveError(
            f"the {role} has dimension {dim}, which `{buffer.name}` [{', '.join(buffer.dims)}] lacks",
            f"Reduce over {dim} first, or write to a memory that has it.",
        )


def _buffer_of(m: object, usage: str) -> Buffer:
    if not isinstance(m, Memory):
        raise WaveError(
            f"expected a Memory argument of the kernel, got a {type(m).__name__}",
            f"Write {usage}, where memory is a parameter annotated Memory[...].",
        )
    return m._buffer
