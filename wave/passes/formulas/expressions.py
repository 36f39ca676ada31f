"""Expressions over a program's values that belong to no block yet. `loops.py` adds those that it needs."""

from __future__ import annotations

from typing import NamedTuple

from ...ir.core import Op
from ...ir.dtypes import DType, Number
from ...ops.elementwise import cast, elementwise
from ...ops.leaves import constant


class Carried(NamedTuple):
    """An iter_arg. After the loop, `old` stands for its result."""

    init: Number
    old: Op
    new: Op


def call(function: str, *operands: Op | Number) -> Op:
    """A number takes the dtype of the last operand that has one."""
    dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Op))
    return elementwise(function, *(x if isinstance(x, Op) else constant(x, dtype) for x in operands))


def as_dtype(x: Op, dtype: DType) -> Op:
    return x if x.dtype == dtype else cast(x, dtype)
