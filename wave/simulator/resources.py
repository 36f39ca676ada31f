"""AMD's raw buffer instructions, which reach memory through a resource and check a range in hardware.

A resource is held as a vector of its base address and its number of bytes, so it can flow like any value.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from .batch import Batch
from .fault import Fault, unknown
from .intrinsics import stem
from .ir import Instruction, Type
from .meter import Access
from .values import BYTE, Array, Operation, bitcast, joined

_DWORD = 4
_WIDEST = 16


def operation(call: Instruction) -> Operation | None:
    """How to run `call` on a batch and its operands, or None if it is no buffer instruction."""
    match stem(call.opcode):
        case "amdgcn.make.buffer.rsrc":
            if ".p7" in call.opcode:
                raise unknown("buffer fat pointers")
            return _resource
        case "amdgcn.raw.ptr.buffer.load":
            return partial(_load, _supported(call.type))
        case "amdgcn.raw.ptr.buffer.store":
            return partial(_store, _supported(call.operands[0].type))
    return None


def _supported(type: Type) -> Type:
    if type.stored_bytes not in (1, 2, *range(_DWORD, _WIDEST + 1, _DWORD)):
        raise unknown(f"a buffer access of {type.stored_bytes} bytes")
    return type


def _resource(batch: Batch, base: Array, stride: Array, records: Array, flags: Array) -> Array:
    if (batch.active & (stride != 0)).any():
        raise unknown("buffer resources with a stride")
    # CDNA takes a resource without a data format as unbound. RDNA, which has the narrower waves,
    # checks the range of a raw buffer only in the last of the four modes of OOB_SELECT.
    is_raw = flags >> 15 & 15 != 0 if batch.wave_size == 64 else flags >> 28 & 3 == 3
    if (batch.active & ~is_raw).any():
        raise Fault(
            f"the flags {flags.item(0):#x} of a buffer resource do not make it a range-checked raw buffer",
            "CDNA needs a data format in bits 15 to 18, and RDNA needs bits 28 and 29. "
            "Please report this kernel.",
        )
    return joined([base, records.astype(np.uint32).astype(np.uint64)])


def _reach(batch: Batch, size: int, resource: Array, voffset: Array, soffset: Array) -> tuple[Array, Array]:
    """The addresses, and how many bytes from there are in range. `soffset` takes no part in the check."""
    lengths = (resource[-1:].view(np.int64) - voffset).clip(0, size)
    if (batch.active & (lengths % min(size, _DWORD) != 0)).any():
        raise Fault(
            "a buffer's range ends inside one dword or element of an access",
            "Chips differ on whether that is in range. Please report this kernel.",
        )
    return resource[:1] + voffset + soffset, lengths


def _alignment(type: Type) -> int:
    return min(type.element.stored_bytes, _DWORD)


def _load(type: Type, batch: Batch, resource: Array, voffset: Array, soffset: Array, _: Array) -> Array:
    size = type.stored_bytes
    pointers, lengths = _reach(batch, size, resource, voffset, soffset)
    batch.count(Access("loads", pointers, size, batch.active, lengths=lengths))
    if (lengths == size).all():
        return batch.memory.load(pointers, type, _alignment(type), batch.active)
    data = batch.memory.load_leading(pointers, size, lengths, _alignment(type), batch.active)
    return bitcast(data, BYTE._replace(length=size), type)


def _store(
    type: Type, batch: Batch, value: Array, resource: Array, voffset: Array, soffset: Array, _: Array
) -> None:
    size = type.stored_bytes
    pointers, lengths = _reach(batch, size, resource, voffset, soffset)
    batch.count(Access("stores", pointers, size, batch.active, lengths=lengths))
    data = bitcast(value, type, BYTE._replace(length=size))
    batch.memory.store_leading(pointers, data, lengths, _alignment(type), batch.active)
