"""Pieces of kernels that several families share."""

from collections.abc import Callable
from typing import Any

import torch

from .. import Memory, Register, exp, f32, f64, i64, index, log, max, min, read, sum, symbols, where

(EDGES,) = symbols("EDGES")


def working(dtype: torch.dtype) -> torch.dtype:
    return f64 if dtype == f64 else f32


def read_wide(x: Memory, **where_from: Any) -> Register:
    """Reads `x`, with 16-bit floats widened so that a result is rounded only once."""
    return read(x, **where_from).to(working(x.dtype))


def log_normalizer(row: Register, dim: Any) -> tuple[Register, Register]:
    """Two terms that add up to log(sum(exp(row))). Kept apart, the smaller loses no digits."""
    peak = max(row, dim=dim)
    return peak, log(sum(exp(row - peak), dim=dim))


def segments(offsets: Memory[EDGES], total: Any) -> tuple[Callable[[Any], Register], Register]:
    """A function from a segment to where it begins, and whether `offsets` rise from 0 to `total`.

    If they do not, the first segment has everything, so that a kernel still reaches each row with a NaN.
    """

    def offset_of(segment: Any) -> Register:
        return read(offsets, at={EDGES: segment}, fill=total).to(i64)

    rising = min(where(read(offsets) <= offset_of(index(EDGES) + 1), 1, 0), dim=EDGES) == 1
    valid = rising & (offset_of(0) == 0) & (offset_of(EDGES - 1) == total)
    return lambda segment: where(valid, offset_of(segment), where(segment > 0, total, 0)), valid
