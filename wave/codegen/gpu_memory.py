"""Loads and stores on flat memrefs. A GPU has no masked vector access, so edges go element by element."""

from __future__ import annotations

from typing import NamedTuple

from ..ir.dtypes import DType, i64
from ..ir.launch import ALIGNMENT
from . import elementwise
from .emit import Access
from .mlir import ELEMENT_TYPES, Value, Writer, stored_dtype, type_of

_UNBOUNDED = (1 << 31) - 1  # never read: it only has to fit Vulkan's 32-bit index


class Memref(NamedTuple):
    name: str
    type: str


def bind(out: Writer, binding: str, dtype: DType) -> Memref:
    memref = Memref(out.name(), f"memref<?x{ELEMENT_TYPES[stored_dtype(dtype)]}>")
    zero, length = (out.op(f"arith.constant {n} : index", i64, 1) for n in (0, _UNBOUNDED))
    types = f"!stream.binding -> {memref.type}{{{length}}}"
    out.line(f"{memref.name} = stream.binding.subspan {binding}[{zero}] : {types}")
    return memref


def allocate_shared(out: Writer, dtype: DType, elements: int) -> Memref:
    element = ELEMENT_TYPES[stored_dtype(dtype)]
    memref = Memref(out.name(), f"memref<{elements}x{element}, #gpu.address_space<workgroup>>")
    out.line(f"{memref.name} = memref.alloc() alignment = {ALIGNMENT} : {memref.type}")
    return memref


def load(out: Writer, memref: Memref, access: Access) -> Value:
    dtype, width = stored_dtype(access.dtype), access.width
    if _is_whole_vector(access):
        at = _element(out, memref, access.offset)
        value = out.op(
            f"vector.load {at} {_alignment(access)} : {memref.type}, {type_of(dtype, width)}", dtype, width
        )
    else:
        elements = []
        for offset, live in _elements(out, access):
            # The first element always exists, and reading it instead takes no branch.
            safe = (
                offset
                if live is None
                else elementwise.lower(out, "where", [live, offset, out.constant(0, i64)])
            )
            elements.append(out.op(f"memref.load {_element(out, memref, safe)} : {memref.type}", dtype, 1))
        value = out.vector_of(elements)
    return value if dtype == access.dtype else elementwise.cast(out, value, access.dtype)


def store(out: Writer, memref: Memref, access: Access, value: Value) -> None:
    if stored_dtype(access.dtype) != access.dtype:
        value = elementwise.cast(out, value, stored_dtype(access.dtype))
    if _is_whole_vector(access):
        at = _element(out, memref, access.offset)
        out.line(f"vector.store {value}, {at} {_alignment(access)} : {memref.type}, {value.type}")
        return
    for i, (offset, live) in enumerate(_elements(out, access)):
        with out.only_if(live):
            out.line(f"memref.store {out.element(value, i)}, {_element(out, memref, offset)} : {memref.type}")


def _is_whole_vector(access: Access) -> bool:
    return access.width > 1 and access.stride == 1 and access.mask is None


def _alignment(access: Access) -> str:
    return f"alignment = {min(access.multiple * access.dtype.itemsize, ALIGNMENT)}"


def _elements(out: Writer, access: Access) -> list[tuple[Value, Value | None]]:
    """Each element's offset, and whether it is live."""
    _, width, offset, stride, mask, _ = access
    if isinstance(stride, Value) and stride.width > 1:
        offsets = [elementwise.lower(out, "add", [offset, out.element(stride, i)]) for i in range(width)]
    else:
        offsets = [offset]
        for _ in range(1, width):
            step = out.constant(stride, i64) if isinstance(stride, int) else stride
            offsets.append(elementwise.lower(out, "add", [offsets[-1], step]))
    return [(offset, mask and out.element(mask, i)) for i, offset in enumerate(offsets)]


def _element(out: Writer, memref: Memref, offset: Value) -> str:
    return f"{memref.name}[{out.op(f'arith.index_cast {offset} : i64 to index', i64, 1)}]"
