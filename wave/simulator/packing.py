"""The intrinsics that build one register from parts of two."""

from __future__ import annotations

import numpy as np

from .ir import Type
from .values import Array, Operation, joined, rounded, uniform


def operation(name: str, result: Type) -> Operation | None:
    match name:
        case "amdgcn.perm":
            return _perm
        case "nvvm.prmt":
            return _prmt
        case "amdgcn.cvt.pkrtz":
            return lambda low, high: _half_toward_zero(joined([low, high]))
        case "nvvm.ff2bf16x2.rn" | "nvvm.ff2f16x2.rn":
            return lambda high, low, *_: rounded(joined([low, high]), result)
    return None


def _byte(low: Array, high: Array, index: Array) -> Array:
    return np.asarray(np.where(index & 4, high, low) >> 8 * (index & 3) & 0xFF)


def _sign(byte: Array) -> Array:
    return np.asarray((byte >> 7) * 0xFF)


def _perm(high: Array, low: Array, selectors: Array) -> Array:
    """A byte selects each byte: 0 to 7 copy, 8 to 11 spread a half's sign, 12 is 0x00 and the rest 0xFF."""
    result = uniform(0, np.uint32)
    for shift in range(0, 32, 8):
        selector = selectors >> shift & 0xFF
        constant = (selector > 12) * np.uint32(0xFF)
        filler = np.where(selector < 12, _sign(_byte(low, high, 2 * selector + 1)), constant)
        result = result | np.where(selector < 8, _byte(low, high, selector), filler) << shift
    return result


def _prmt(low: Array, high: Array, selectors: Array) -> Array:
    """Four bits select each byte, and the highest of them asks for its sign."""
    result = uniform(0, np.uint32)
    for position in range(4):
        selector = selectors >> 4 * position
        byte = _byte(low, high, selector)
        result = result | np.where(selector & 8, _sign(byte), byte) << 8 * position
    return result


def _half_toward_zero(x: Array) -> Array:
    nearest = x.astype(np.float16)
    return np.asarray(nearest.view(np.uint16) - (abs(nearest) > abs(x))).view(np.float16)
