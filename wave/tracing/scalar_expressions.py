"""Scalars that follow from constants, sizes and scalar arguments, so that the host can compute them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence

import torch

from ..ir.core import Op, postorder
from ..ir.dtypes import Number, cast_tensor, convert, i64
from ..ir.launch import Source
from ..ir.layout import Dim
from ..ops.elementwise import FUNCTIONS, Cast, Elementwise
from ..ops.leaves import Constant, Parameter
from .named import computable

# A call may have to compute these, and Python is far quicker at it than PyTorch.
_ON_INTEGERS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "maximum": max,
    "minimum": min,
}


def steps(op: Op) -> list[Op]:
    """The expression's ops, each once, and operands first."""
    return postorder([op], lambda x: bool(x.dims) or not isinstance(x, Cast | Elementwise))


def is_computable(op: Op) -> bool:
    """Whether the host can compute `op` before the kernel runs."""
    return all(not x.dims and isinstance(x, Constant | Parameter | Cast | Elementwise) for x in steps(op))


def sources(op: Op) -> list[Source]:
    return [x.source for x in steps(op) if isinstance(x, Parameter)]


def evaluate(op: Op, sizes: Mapping[Dim, int], scalars: Mapping[str, Number]) -> Number:
    return evaluate_steps(op, sizes, scalars)[op]


def evaluate_steps(op: Op, sizes: Mapping[Dim, int], scalars: Mapping[str, Number]) -> dict[Op, Number]:
    values: dict[Op, Number] = {}
    for x in steps(op):
        if isinstance(x, Constant):
            values[x] = x.value
        elif isinstance(x, Parameter):
            values[x] = convert((sizes if x.source.kind == "size" else scalars)[x.source.name], x.dtype)
        else:
            values[x] = apply_to_numbers(x, [values[operand] for operand in x.operands])
    return values


def apply_to_numbers(op: Op, numbers: Sequence[Number]) -> Number:
    """The result of a cast or an elementwise op whose operands have these values."""
    if isinstance(op, Elementwise) and op.dtype == i64 and op.function in _ON_INTEGERS:
        return convert(_ON_INTEGERS[op.function](*numbers), i64)
    operands = [
        computable(torch.tensor(n, dtype=x.dtype, device="cpu")) for n, x in zip(numbers, op.operands)
    ]
    result = FUNCTIONS[op.function].reference(*operands) if isinstance(op, Elementwise) else operands[0]
    return cast_tensor(result, op.dtype).item()
