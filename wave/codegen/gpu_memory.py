"""Loads and stores on flat memrefs. A GPU has no masked vector access, so edges go element by element."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from ..ir.dtypes import DType, i64
from ..ir.launch import ALIGNMENT
from . import elementwise
from .emit import Access
from .mlir import ELEMENT_TYPES, Value, Writer, stored_dtype, type_of

_UNBOUNDED = (1 << 31) - 1  # never read: it only has to fit Vulkan's 32-bit index


class Array(Protocol):
    """Memory that is reached one element at a time."""

    def read(self, out: Writer, offset: Value, dtype: DType) -> Value: ...

    def write(self, out: Writer, offset: Value, x: Value) -> None: ...


class Memref(NamedTuple):
    name: str
    type: str

    def read(self, out: Writer, offset: Value, dtype: DType) -> Value:
        return out.op(f"memref.load {_element(out, self, offset)} : {self.type}", dtype, 1)

    def write(self, out: Writer, offset: Value, x: Value) -> None:
        out.line(f"memref.store {x}, {_element(out, self, offset)} : {self.type}")


def bind(out: Writer, binding: int, dtype: DType) -> Memref:
    memref = Memref(out.name(), f"memref<?x{ELEMENT_TYPES[stored_dtype(dtype)]}>")
    zero, length = (out.op(f"arith.constant {n} : index", i64, 1) for n in (0, _UNBOUNDED))
    types = f"!stream.binding -> {memref.type}{{{length}}}"
    out.line(f"{memref.name} = stream.binding.subspan %binding{binding}[{zero}] : {types}")
    return memref


def allocate_shared(out: Writer, dtype: DType, elements: int) -> Memref:
    element = ELEMENT_TYPES[stored_dtype(dtype)]
    memref = Memref(out.name(), f"memref<{elements}x{element}, #gpu.address_space<workgroup>>")
    out.line(f"{memref.name} = memref.alloc() alignment = {ALIGNMENT} : {memref.type}")
    return memref


def load(out: Writer, array: Array, access: Access) -> Value:
    dtype, width = stored_dtype(access.dtype), access.width
    if isinstance(array, Memref) and _is_whole_vector(access):
        at = _element(out, array, access.offset)
        value = out.op(
            f"vector.load {at} {_alignment(access)} : {array.type}, {type_of(dtype, width)}", dtype, width
        )
    else:
        elements = []
        for offset, live in access.elements(out):
            # The first element always exists, and reading it instead takes no branch.
            safe = (
                offset
                if live is None
                else elementwise.lower(out, "where", [live, offset, out.constant(0, i64)])
            )
            elements.append(array.read(out, safe, dtype))
        value = out.vector_of(elements)
    return value if dtype == access.dtype else elementwise.cast(out, value, access.dtype)


def store(out: Writer, array: Array, access: Access, value: Value) -> None:
    if stored_dtype(access.dtype) != access.dtype:
        value = elementwise.cast(out, value, stored_dtype(access.dtype))
    if isinstance(array, Memref) and _is_whole_vector(access):
        at = _element(out, array, access.offset)
        out.line(f"vector.store {value}, {at} {_alignment(access)} : {array.type}, {value.type}")
        return
    for i, (offset, live) in enumerate(access.elements(out)):
        with out.only_if(live):
            array.write(out, offset, out.element(value, i))


def _is_whole_vector(access: Access) -> bool:
    return access.width > 1 and access.stride == 1 and access.mask is None


def _alignment(access: Access) -> str:
    return f"alignment = {min(access.multiple * access.dtype.itemsize, ALIGNMENT)}"


def _element(out: Writer, memref: Memref, offset: Value) -> str:
    return f"{memref.name}[{out.op(f'arith.index_cast {offset} : i64 to index', i64, 1)}]"
