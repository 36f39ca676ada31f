"""Which dtype an op on mixed operands works in. The rules are PyTorch's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch

from ..errors import WaveError
from ..ir.core import Op
from ..ir.dtypes import NAMES, STORAGE_ONLY, DType, f32, i1, i64, u8, u32


class Operand(NamedTuple):
    op: Op
    weak: bool = False
    """A Python number, a size, or an argument annotated as one: it takes the precision of what it meets."""


BOOL, INTEGER, FLOAT = range(3)


def category(dtype: DType) -> int:
    return FLOAT if dtype.is_floating_point else BOOL if dtype == i1 else INTEGER


def is_integer(dtype: DType) -> bool:
    return category(dtype) == INTEGER


def check_computable(*dtypes: DType) -> None:
    if dtype := next((x for x in dtypes if x in STORAGE_ONLY), None):
        raise WaveError(
            f"{NAMES[dtype]} is a storage type, in which nothing computes", "Cast it first: x.to(wave.f32)."
        )


def promote(a: DType, b: DType) -> DType:
    if a != b:
        check_computable(a, b)
    if category(a) != category(b):
        return max(a, b, key=category)
    if u32 in (a, b):  # PyTorch has no rule for it
        return u32 if {a, b} <= {u8, u32} else i64
    return torch.promote_types(a, b)


def result_dtype(operands: Sequence[Operand]) -> DType:
    """The highest category wins. Within one, values with dimensions win, then scalars, then weak scalars."""
    if all(operand.weak for operand in operands):
        return reduce(promote, (operand.op.dtype for operand in operands))
    ranks = (
        [op.dtype for op, weak in operands if op.dims and not weak],
        [op.dtype for op, weak in operands if not op.dims and not weak],
        [settled(op.dtype) for op, weak in operands if weak],
    )
    return max((reduce(promote, rank) for rank in ranks if rank), key=category)


def settled(dtype: DType) -> DType:
    """The dtype of a weak scalar that meets no other operand."""
    return f32 if dtype.is_floating_point else dtype


class Traced:
    """A value that the current kernel computes."""

    def __init__(self, operand: Operand) -> None:
        if not isinstance(operand, Operand):
            raise WaveError(
                "a Register needs dimensions and an element type", "Write Register[M, N, f32](0)."
            )
        self._operand = operand
