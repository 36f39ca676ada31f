"""The steps that x86 spells its own way, by the extensions that it has."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch

from ....codegen.math import casts, exponential
from ....codegen.math.control import if_any
from ....codegen.math.expr import Expr, where
from ....codegen.math.floats import EXPONENT_BIAS, FRACTION_BITS, at_most, bits
from ....codegen.mlir import Overrides
from ....ir.dtypes import DType, f16, f32, i16, i32

_AVX512_BYTES = 64
_CURRENT_ROUNDING = 4


def overrides(features: Collection[str]) -> Overrides:
    steps: dict[Any, Callable[..., Expr]] = {}
    if "avx512_f" in features:
        steps[exponential.exp] = steps[exponential.exp_of_nonpositive] = _exp_by_scalef
    if "avx512_bf16" in features:
        steps[casts.round_to_bf16] = _round_to_bf16
    if "x86_64" in features and "f16c" not in features:
        steps[casts.resize_float] = _resize_float_without_f16c
    return steps


def _exp_by_scalef(x: Expr) -> Expr:
    """One instruction scales by any power of two. Its mask spares a masked score the slow underflow."""
    if x.width * x.dtype.itemsize != _AVX512_BYTES:
        default: Expr = inspect.unwrap(exponential.exp)(x)
        return default
    bias, lanes = EXPONENT_BIAS[x.dtype], f"i{x.width}"
    _, n, r = exponential.reduce_by_ln2(at_most(x, bias * 2), 0)
    is_nonzero = x.compare("ugt", -(bias + FRACTION_BITS[x.dtype] + 1) / exponential.LOG2_E)
    mask = x.emit(f"llvm.bitcast {is_nonzero} : {is_nonzero.type} to {lanes}")
    operands = exponential.exp_near_zero(r), n, x.like(0), mask, x.out.constant(_CURRENT_ROUNDING, i32)
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.dtype == f32 else 'pd'}.512"
    signature = f"({x.type}, {x.type}, {x.type}, {lanes}, i32) -> {x.type}"
    return x.emit(f'llvm.call_intrinsic "{name}"({", ".join(map(str, operands))}) : {signature}')


def _round_to_bf16(x: Expr) -> Expr:
    """The instruction takes a subnormal for zero, so a vector that has one is rounded by its bits."""
    is_subnormal = (abs(x) < torch.finfo(f32).tiny) & x.ne(0)
    by_bits = inspect.unwrap(casts.round_to_bf16)
    return if_any(is_subnormal, lambda: [by_bits(x)], [casts.round_to_bf16_natively(x)])[0]


def _resize_float_without_f16c(x: Expr, dtype: DType) -> Expr:
    """IREE's stand-in for the missing instruction rounds every subnormal f16 to zero."""
    if dtype != f16:
        default: Expr = inspect.unwrap(casts.resize_float)(x, dtype)
        return default
    size, dropped, rebias = (
        bits(abs(x)),
        FRACTION_BITS[f32] - 10,
        EXPONENT_BIAS[f32] - 15 << FRACTION_BITS[f32],
    )
    normal = (size + ((1 << dropped - 1) - 1 - rebias) + (size >> dropped & 1)) >> dropped
    # The last place of 0.5 is the least subnormal f16, so adding it does the rounding.
    subnormal = bits(abs(x) + 0.5) & 0x7FF
    infinity, nan, sign = 0x7C00, 0x7E00, bits(x) >> 16 & 0x8000
    rounded = where(abs(x) < torch.finfo(f16).tiny, subnormal, normal.apply("arith.minui", infinity))
    return (where(x.is_nan(), nan, rounded) | sign).convert("arith.trunci", i16).bitcast(f16)
