"""Conversion between any two dtypes, as `torch.Tensor.to` does it."""

from __future__ import annotations

from ...ir.dtypes import HALVES, STORAGE_ONLY, DType, bf16, f32, i1, i32, u32
from ..mlir import native_type_of, type_of
from . import fp8
from .expr import Expr, narrowed, overridable, where
from .floats import bits

_BF16_NAN = 0x7FC0


def cast(x: Expr, dtype: DType) -> Expr:
    if x.dtype == dtype:
        return x
    if x.dtype in STORAGE_ONLY:
        return cast(fp8.widen(x), dtype)
    if dtype in STORAGE_ONLY:
        return fp8.narrow(cast(x, f32), dtype)
    if x.dtype in HALVES:
        return cast(_widen_half(x), dtype)
    if dtype in HALVES:
        single = cast(x, f32)
        return round_to_bf16(single) if dtype == bf16 else resize_float(single, dtype)
    if dtype == i1:
        return x.ne(0)
    if x.dtype.is_floating_point:
        if dtype.is_floating_point:
            return resize_float(x, dtype)
        return _float_to_integer(x, dtype)
    if dtype.is_floating_point:
        return x.convert("arith.sitofp" if x.dtype.is_signed else "arith.uitofp", dtype)
    return _resize_integer(x, dtype)


@overridable
def resize_float(x: Expr, dtype: DType) -> Expr:
    return x.convert("arith.truncf" if dtype.itemsize < x.dtype.itemsize else "arith.extf", dtype)


def _widen_half(x: Expr) -> Expr:
    if x.dtype == bf16:
        return (x.convert("arith.extui", i32) << 16).bitcast(f32)
    return resize_float(x, f32)


@overridable
def round_to_bf16(x: Expr) -> Expr:
    pattern = bits(x)
    nearest_even = (pattern + 0x7FFF + ((pattern >> 16) & 1)) >> 16
    return where(x.is_nan(), _BF16_NAN, nearest_even).convert("arith.trunci", bf16)


def round_to_bf16_natively(x: Expr) -> Expr:
    """`round_to_bf16` for a target that has such an instruction."""
    narrow = native_type_of(bf16, x.width)
    rounded = x.emit(f"llvm.fptrunc {x} : {x.type} to {narrow}")
    return x.emit(f"llvm.bitcast {rounded} : {narrow} to {type_of(bf16, x.width)}", bf16)


def _float_to_integer(x: Expr, dtype: DType) -> Expr:
    if dtype.itemsize < i32.itemsize:
        return _resize_integer(_float_to_integer(x, i32), dtype)
    return freeze(x.convert("arith.fptoui" if dtype == u32 else "arith.fptosi", dtype))


@overridable
def freeze(x: Expr) -> Expr:
    """Out of range a conversion gives poison; this makes that some integer, at no cost."""
    return x.apply("llvm.freeze")


def _resize_integer(x: Expr, dtype: DType) -> Expr:
    if x.dtype == i1 or x.dtype.itemsize < dtype.itemsize:
        return x.convert("arith.extsi" if x.dtype.is_signed else "arith.extui", dtype)
    if x.dtype.itemsize > dtype.itemsize:
        return narrowed(x.convert("arith.trunci", dtype))
    return x.bitcast(dtype)
