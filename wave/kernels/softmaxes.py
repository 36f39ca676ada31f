"""Softmax and its logarithm, along any dimension."""

import torch
from torch import Tensor

from .. import Kernel, Memory, Register, constexpr, exp, f32, i1, kernel, max, read, sum
from .arguments import FLOATS, NUMBERS, axis, check, check_choice
from .autocast import is_cast
from .common import log_normalizer, read_wide, working
from .views import around, viewed


@kernel(static=[])
def softmax_along(input: Memory[...], place: constexpr, dtype: constexpr) -> Register:
    row, along = read(input).to(dtype).to(working(dtype)), input.dims[place]
    weights = exp(row - max(row, dim=along))
    return (weights * (1 / sum(weights, dim=along))).to(dtype)


@softmax_along.register_backward
@kernel(static=[])
def softmax_backward(grad: Memory[...], result: Memory[...], place: constexpr) -> Register:
    dy, weights = read_wide(grad), read_wide(result)
    return (weights * (dy - sum(dy * weights, dim=grad.dims[place]))).to(grad.dtype)


@kernel(static=[])
def log_softmax_along(input: Memory[...], place: constexpr, dtype: constexpr) -> Register:
    row = read(input).to(dtype).to(working(dtype))
    peak, rest = log_normalizer(row, input.dims[place])
    return (row - peak - rest).to(dtype)


@log_softmax_along.register_backward
@kernel(static=[])
def log_softmax_backward(grad: Memory[...], result: Memory[...], place: constexpr) -> Register:
    dy = read_wide(grad)
    return (dy - exp(read_wide(result)) * sum(dy, dim=grad.dims[place])).to(grad.dtype)


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.softmax`. `dim` must be given."""
    return _along(softmax_along, input, dim, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.log_softmax`. `dim` must be given."""
    return _along(log_softmax_along, input, dim, dtype)


def _along(rows: Kernel, input: Tensor, dim: int | None, dtype: torch.dtype | None) -> Tensor:
    check_choice("dtype", dtype, (None, *FLOATS))
    check("input", input, FLOATS if dtype is None else (*NUMBERS, i1))
    if dtype is None:
        dtype = f32 if not input.is_cpu and is_cast(input) else input.dtype
    return viewed(rows(*around(axis(dim, input), input), dtype), input.shape)
