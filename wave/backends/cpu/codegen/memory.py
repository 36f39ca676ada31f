"""Loads and stores through plain pointers, which is all that a thread team can hand to its workers."""

from __future__ import annotations

from ....codegen import elementwise
from ....codegen.atomics import combined
from ....codegen.emit import Access
from ....codegen.math.expr import Expr
from ....codegen.mlir import ELEMENT_TYPES, Value, Writer, stored_dtype, type_of
from ....ir.dtypes import DType, i1, i64

_SHORT_STRIDES = 2, 3, 4  # a masked load of as many vectors, and shuffles, are faster than a gather


def load(out: Writer, base: str, access: Access) -> Value:
    if access.width > 1 and isinstance(stride := access.stride, int) and stride in _SHORT_STRIDES:
        run = load(out, base, _as_run(out, access, stride))
        return out.shuffle(run, run, range(0, run.width, stride))
    dtype, width = stored_dtype(access.dtype), access.width
    vector, alignment = type_of(dtype, width), dtype.itemsize
    pointer, pointer_type, mask = _pointers(out, base, access)
    if mask is None:
        text = f"llvm.load {pointer} <alignment = {alignment}> : !llvm.ptr -> {vector}"
    else:
        name, zero = "load" if access.stride == 1 else "gather", out.constant(0, dtype, width)
        types = f"({pointer_type}, {mask.type}, {vector}) -> {vector}"
        text = f"llvm.intr.masked.{name}({pointer}, {mask}, {zero}), alignment({alignment}) : {types}"
    value = out.op(text, dtype, width)
    return value if dtype == access.dtype else elementwise.cast(out, value, access.dtype)


def store(out: Writer, base: str, access: Access, value: Value) -> None:
    dtype = stored_dtype(access.dtype)
    if dtype != access.dtype:
        value = elementwise.cast(out, value, dtype)
    alignment = dtype.itemsize
    pointer, pointer_type, mask = _pointers(out, base, access)
    if mask is None:
        out.line(f"llvm.store {value}, {pointer} <alignment = {alignment}> : {value.type}, !llvm.ptr")
    else:
        name = "store" if access.stride == 1 else "scatter"
        types = f"{value.type}, {mask.type} into {pointer_type}"
        out.line(f"llvm.intr.masked.{name}({value}, {pointer}, {mask}), alignment({alignment}) : {types}")


def update(out: Writer, base: str, function: str, access: Access, value: Value) -> None:
    """Joins the value to what is there. Elements that may share an address go one at a time."""
    if access.width == 1 or access.stride == 1:
        old = load(out, base, access)
        store(out, base, access, combined(function, Expr(out, old), Expr(out, value)).value)
        return
    for i, (offset, live) in enumerate(access.elements(out)):
        with out.only_if(live):
            update(out, base, function, Access(access.dtype, 1, offset, 1, None), out.element(value, i))


def prefetch(out: Writer, base: str, dtype: DType, into_l1: bool, offset: Value) -> None:
    for_reading = f"<{{rw = 0 : i32, hint = {3 if into_l1 else 2} : i32, cache = 1 : i32}}>"
    out.line(f'"llvm.intr.prefetch"({element(out, base, dtype, offset)}) {for_reading} : (!llvm.ptr) -> ()')


def element(out: Writer, base: str, dtype: DType, offset: Value) -> str:
    """A pointer to one element, or a vector of pointers."""
    name, types = out.name(), f"(!llvm.ptr, {offset.type}) -> {_pointer_type(offset.width)}"
    out.line(f"{name} = llvm.getelementptr {base}[{offset}] : {types}, {ELEMENT_TYPES[stored_dtype(dtype)]}")
    return name


def _as_run(out: Writer, access: Access, stride: int) -> Access:
    """The elements between those of the access are masked."""
    width, none = access.width, out.constant(False, i1, access.width)
    picks = [width if i % stride else i // stride for i in range(width * stride)]
    mask = out.shuffle(access.mask or out.constant(True, i1, width), none, picks)
    return access._replace(width=width * stride, stride=1, mask=mask)


def _pointers(out: Writer, base: str, access: Access) -> tuple[str, str, Value | None]:
    dtype, width, offset, stride, mask = access[:5]
    first = element(out, base, dtype, offset)
    if width == 1 or stride == 1:
        return first, _pointer_type(1), mask
    if isinstance(stride, Value) and stride.width > 1:
        offsets = stride
    else:
        strides = out.constant(stride, i64, width) if isinstance(stride, int) else out.splat(stride, width)
        offsets = elementwise.lower(out, "mul", [out.positions(i64, width), strides])
    return element(out, first, dtype, offsets), _pointer_type(width), mask or out.constant(True, i1, width)


def _pointer_type(width: int) -> str:
    return "!llvm.ptr" if width == 1 else f"vector<{width}x!llvm.ptr>"
