"""`Memory`: tensor arguments, constants, and views of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch

from ..errors import WaveError, user_location
from ..ir.core import Buffer
from ..ir.dtypes import DType, i64, u8
from ..ir.layout import Dim
from ..ir.limits import MOST_CONSTANT_BYTES
from ..ops import leaves
from ..ops.indexed import Indexing, plain_indexing
from .session import Session, current, is_tracing
from .size_rules import Definition
from .symbols import as_dims, as_dtype, spelled_dims, symbol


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

    def __or__(self, other: None) -> MemoryType:
        """`Memory[N] | None` is for the reader. The default of None is what makes it optional."""
        return self if other is None else NotImplemented


class Memory:
    """A tensor argument: `Memory[M, N]`, `Memory[..., N, f16]` or `Memory[M, N, SHARED, f16]`."""

    def __init__(self, name: str, dtype: DType, view: Indexing, locate: Callable[[], Buffer]) -> None:
        """A constant made outside any kernel has a buffer in each, which is why `locate` is a function."""
        self._name, self._dtype, self._view, self._locate = name, dtype, view, locate

    def __class_getitem__(cls, spelling: Any) -> MemoryType:
        parts = list(spelling) if isinstance(spelling, tuple) else [spelling]
        dtype = as_dtype(parts.pop()) if parts and isinstance(parts[-1], DType) else None
        address_space = parts.pop() if parts and isinstance(parts[-1], AddressSpace) else None
        return MemoryType(spelled_dims(parts), dtype, address_space)

    @property
    def dims(self) -> tuple[Any, ...]:
        """The dimensions, as symbols."""
        return tuple(symbol(dim) for dim in self._view.dims)

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._dtype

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
        return f"Memory({self._name}[{', '.join(self._view.dims)}])"


def memory_of(name: str, buffer: Buffer) -> Memory:
    """Arguments that are the same tensor share one buffer."""
    return Memory(name, buffer.dtype, plain_indexing(buffer.dims), lambda: buffer)


def constant(tensor: torch.Tensor, dims: Any) -> Memory:
    """A read-only Memory over `dims`, whose contents are compiled into the kernel."""
    names = as_dims(dims)
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        raise WaveError(
            f"wave.constant needs a dense tensor that holds data, not this {type(tensor).__name__}",
            "Make one with torch.tensor.",
        )
    if tensor.dim() != len(names):
        raise WaveError(
            f"the constant has shape {list(tensor.shape)}, but its dimensions are [{', '.join(names)}]",
            "Give one symbol for each of the tensor's axes.",
        )
    _check_constant_bytes(tensor.numel() * tensor.itemsize)
    buffers: WeakKeyDictionary[Session, Buffer] = WeakKeyDictionary()

    def locate() -> Buffer:
        session = current()
        if session not in buffers:
            buffers[session] = _baked(tensor, names)
        return buffers[session]

    memory = Memory("constant", as_dtype(tensor.dtype), plain_indexing(names), locate)
    if is_tracing():
        locate()  # from here on, its contents are fixed and its dimensions have sizes
    return memory


def contents_of(tensor: torch.Tensor) -> bytes:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(u8).numpy().tobytes() if flat.numel() else b""


def _baked(tensor: torch.Tensor, dims: tuple[Dim, ...]) -> Buffer:
    session, contents = current(), contents_of(tensor)
    for buffer, known in session.constants.items():
        if known is tensor and (buffer.dims, buffer.contents) == (dims, contents):
            return buffer
    _check_constant_bytes(len(contents) + sum(len(buffer.contents or b"") for buffer in session.constants))
    for dim, size in zip(dims, tensor.shape):
        session.require(Definition(dim, leaves.constant(size, i64), "a constant", user_location()))
    buffer = Buffer(f"constant {len(session.constants)}", dims, tensor.dtype, contents=contents)
    session.constants[buffer] = tensor
    return buffer


def _check_constant_bytes(size: int) -> None:
    if size > MOST_CONSTANT_BYTES:
        raise WaveError(
            f"the kernel's constants take {size:,} bytes, and the limit is {MOST_CONSTANT_BYTES >> 20} MiB",
            "Pass a large tensor as a Memory argument.",
        )
