"""`Memory`: tensor arguments, constants, and views of them."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch.autograd import forward_ad

from ..elements import byte_span, memory_key
from ..errors import WaveError, user_location
from ..ir.core import Buffer
from ..ir.dtypes import DType, i64, u8
from ..ir.layout import Dim
from ..ir.limits import MOST_CONSTANT_BYTES
from ..ops import leaves
from ..ops.indexed import Indexing, plain_indexing
from ..torch_internals import forward_ad_level, has_storage, without_torch_function
from .session import Session, Table, current, is_tracing
from .size_guard import symbol
from .size_rules import Definition
from .symbols import as_dims, as_dtype, spelled_dims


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
        name = self._name if self._name.isidentifier() else "memory"
        raise WaveError(
            f"`{self._name}` is a Memory, which can only be read and written",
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


class ConstantMemory(Memory):
    """The result of `wave.constant`. It gets a buffer in each kernel that reads it."""

    def __init__(self, tensor: torch.Tensor, dims: tuple[Dim, ...]) -> None:
        super().__init__("constant", as_dtype(tensor.dtype), plain_indexing(dims), self._buffer)
        self._tensor = tensor
        self._buffers: WeakKeyDictionary[Session, Buffer] = WeakKeyDictionary()

    @property
    def dtype(self) -> DType:
        """The element type, which `module.to` may have changed."""
        return as_dtype(self._tensor.dtype)

    def _buffer(self) -> Buffer:
        session = current()
        if session not in self._buffers:
            with without_torch_function():  # this is no read by the kernel's function
                self._buffers[session] = _add_table(session, self._tensor, self._view.dims)
        return self._buffers[session]


def constant(tensor: torch.Tensor, dims: Any) -> Memory:
    """A read-only Memory over `dims`, which holds what the tensor does when the kernel is called."""
    names = as_dims(dims)
    with without_torch_function():
        _check_table(tensor, names)
    memory = ConstantMemory(tensor, names)
    if is_tracing():
        memory._locate()  # from here on, its contents are fixed and its dimensions have sizes
    return memory


def contents_of(tensor: torch.Tensor) -> bytes:
    flat = _copy(tensor, torch.device("cpu")).view(-1)
    return flat.view(u8).numpy().tobytes() if flat.numel() else b""


def check_tables_unchanged(session: Session) -> None:
    """A constant of a tensor from outside is read when the kernel runs, after its function has returned."""
    with without_torch_function():
        for table in session.constants.values():
            if table.stamp is not None and table.stamp != _stamp(table.tensor):
                raise WaveError(
                    "the kernel's function changes this tensor after it has made a constant of it",
                    "Give wave.constant a .clone() of the tensor, or pass it as a Memory argument.",
                    table.location,
                )


def copy_tables_in(tensor: torch.Tensor) -> None:
    """Gives the constants in this GPU tensor's memory their own copies, before an op that may write it.

    To tell afterwards whether it did, as a checksum does on the CPU, would wait for the GPU.
    """
    constants = current().constants
    with without_torch_function():
        for buffer, table in constants.items():
            if table.is_outside and memory_key(table.tensor) == memory_key(tensor):
                copy = _copy(table.tensor, tensor.device)
                constants[buffer] = table._replace(source=copy, tensor=copy)


def _add_table(session: Session, source: torch.Tensor, dims: tuple[Dim, ...]) -> Buffer:
    _check_table(source, dims)
    has_tangent = forward_ad_level() >= 0 and forward_ad.unpack_dual(source).tangent is not None  # type: ignore[no-untyped-call]
    if has_tangent or (source.requires_grad and torch.is_grad_enabled()):
        raise WaveError(
            "this constant's tensor requires grad, and no gradient reaches a constant",
            "Pass it as a Memory argument, or give wave.constant its .detach().",
        )
    is_outside = session.is_outside(source)
    stamp = _stamp(source) if is_outside and source.is_cpu else None
    for buffer, table in session.constants.items():
        is_again = table.source is source and (buffer.dims, table.stamp) == (dims, stamp)
        if is_again and (is_outside or (source.is_cpu and contents_of(source) == contents_of(table.tensor))):
            return buffer
    if not is_outside:
        copies = (table.tensor for table in session.constants.values() if not table.is_outside)
        check_constant_bytes(source.nbytes + sum(copy.nbytes for copy in copies))
    for dim, size in zip(dims, source.shape):
        session.require(Definition(dim, leaves.constant(size, i64), "a constant", user_location()))
    buffer = Buffer(f"constant {len(session.constants)}", dims, as_dtype(source.dtype))
    tensor = source.detach() if is_outside else _copy(source, source.device)
    session.constants[buffer] = Table(source, tensor, is_outside, stamp, user_location())
    if not (source.is_cpu or session.binds_gpu_constants):
        copy_tables_in(source)
    return buffer


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor.detach())


def _stamp(tensor: torch.Tensor) -> int:
    """Changes with a CPU tensor's elements. PyTorch's version counter would miss `.data` and NumPy."""
    length = byte_span(tensor)
    if length > tensor.nbytes or not has_storage(tensor):  # what lies in its gaps may change
        return zlib.crc32(contents_of(tensor))
    return zlib.crc32((ctypes.c_char * length).from_address(tensor.data_ptr())) if length else 0


def _check_table(tensor: object, dims: tuple[Dim, ...]) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        raise WaveError(
            f"wave.constant needs a dense tensor that holds data, not this {type(tensor).__name__}",
            "Make one with torch.tensor.",
        )
    if tensor.is_vulkan:
        raise WaveError(
            "wave.constant cannot take a tensor that is on the Vulkan device",
            "Pass it as a Memory argument, or give wave.constant its .cpu().",
        )
    if tensor.dim() != len(dims):
        raise WaveError(
            f"the constant has shape {list(tensor.shape)}, but its dimensions are [{', '.join(dims)}]",
            "Give one symbol for each of the tensor's axes.",
        )
    end = tensor.storage_offset() * tensor.itemsize + byte_span(tensor)
    if tensor.numel() and has_storage(tensor) and end > tensor.untyped_storage().nbytes():
        raise WaveError(
            "the storage of this constant's tensor has been freed or shrunk",
            "Restore the storage before the call.",
        )


def check_constant_bytes(size: int) -> None:
    """`size` is the total of the constants that Wave copies into a kernel."""
    if size > MOST_CONSTANT_BYTES:
        raise WaveError(
            f"the kernel's constants take {size:,} bytes, and the limit is {MOST_CONSTANT_BYTES >> 20} MiB",
            "Pass a large tensor as a Memory argument.",
        )
