"""AMD's buffer instructions: a base in scalar registers, and a 32-bit offset in each lane.

An offset past the buffer's length drops a store, so edges take no branch.
"""

from __future__ import annotations

from typing import NamedTuple

from ....codegen import elementwise
from ....codegen.emit import Access
from ....codegen.mlir import Value, Writer, type_of
from ....ir.dtypes import DType, i16, i32, i64
from ....ir.launch import ALIGNMENT
from ..codegen.memory import Memref, Pointer, alignment

_LENGTH = (1 << 31) - ALIGNMENT
_OUTSIDE = -(1 << 31)
_RESOURCE = "!llvm.ptr<8>"

# The resource's last word, for a raw buffer. RDNA is also told to check offsets against the length alone.
CDNA_FLAGS, RDNA_FLAGS = 0x27000, 0x31027000


class BufferResource(NamedTuple):
    """For a tensor of less than 2 GiB. Scalars go by `memref`, so that uniform ones can stay so."""

    memref: Memref
    name: str

    @staticmethod
    def of(out: Writer, memref: Memref, start: Pointer, flags: int) -> BufferResource:
        facts = f"{out.constant(0, i16)}, {out.constant(_LENGTH, i64)}, {out.constant(flags, i32)}"
        call = f'llvm.call_intrinsic "llvm.amdgcn.make.buffer.rsrc"({start.name}, {facts})'
        return BufferResource(
            memref, out.op(f"{call} : ({start.type}, i16, i64, i32) -> {_RESOURCE}", i64, 1).name
        )

    def read(self, out: Writer, offset: Value, dtype: DType) -> Value:
        return self.memref.read(out, offset, dtype)

    def write(self, out: Writer, offset: Value, x: Value) -> None:
        self.memref.write(out, offset, x)

    def load(self, out: Writer, access: Access) -> Value:
        if access.width == 1 or not _is_one_instruction(access):
            return self.memref.load(out, access)
        operands, bits = self._address(out, access), _bits(access)
        call = 'llvm.call_intrinsic "llvm.amdgcn.raw.ptr.buffer.load"'
        loaded = out.op(f"{call}({operands}) : ({_RESOURCE}, i32, i32, i32) -> {bits}", i32, 1)
        type = type_of(access.dtype, access.width)
        return out.op(f"llvm.bitcast {loaded} : {bits} to {type}", access.dtype, access.width)

    def store(self, out: Writer, access: Access, x: Value) -> None:
        if not _is_one_instruction(access):
            return self.memref.store(out, access, x)
        operands, bits = self._address(out, access), _bits(access)
        data = out.op(f"llvm.bitcast {x} : {x.type} to {bits}", i32, 1)
        call = 'llvm.call_intrinsic "llvm.amdgcn.raw.ptr.buffer.store"'
        return out.line(f"{call}({data}, {operands}) : ({bits}, {_RESOURCE}, i32, i32, i32) -> ()")

    def _address(self, out: Writer, access: Access) -> str:
        """Only some chips count the scalar offset against the length, so a guarded store has none."""
        zero, itemsize = out.constant(0, i32), out.constant(access.dtype.itemsize, i32)
        parts = access.parts if access.parts and access.guard is None else (zero, access.offset)
        base, own = (elementwise.lower(out, "mul", [elementwise.cast(out, x, i32), itemsize]) for x in parts)
        if access.guard is not None:
            own = elementwise.lower(out, "where", [access.guard, own, out.constant(_OUTSIDE, i32)])
        return f"{self.name}, {own}, {base}, {zero}"


def _is_one_instruction(access: Access) -> bool:
    size = access.width * access.dtype.itemsize
    return size <= ALIGNMENT and alignment(access) >= min(size, 4)


def _bits(access: Access) -> str:
    size = access.width * access.dtype.itemsize
    return f"i{8 * size}" if size < 4 else type_of(i32, size // 4)
