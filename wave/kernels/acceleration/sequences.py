"""Substitutes for `embedding`, `cumsum` and `topk`. A call that needs a gradient stays with PyTorch."""

from typing import Any

import torch
from torch import Tensor

from .. import sequences
from .obstacles import Declined, is_readable, require_no_gradient


def embedding(input: Tensor, weight: Tensor, *rest: Any, **more: Any) -> Tensor:
    require_no_gradient(weight)
    if not is_readable(input):
        raise Declined("only PyTorch can raise for an index out of range on a GPU or in a graph")
    least, greatest = (input.item(),) * 2 if input.numel() == 1 else map(Tensor.item, input.aminmax())
    if least < 0 or greatest >= weight.shape[0]:
        raise Declined("an index is out of range")
    return sequences.embedding(input, weight, *rest, **more)


def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: None = None) -> Tensor:
    require_no_gradient(input)
    if dtype is not None and input.is_floating_point() and not dtype.is_floating_point:
        raise Declined("PyTorch has its own integers for floats that are out of range")
    return sequences.cumsum(input, dim, dtype=dtype, out=out)


def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, *, out: None = None
) -> torch.return_types.topk:
    require_no_gradient(input)
    if not (sorted and is_readable(input) and input.dim() and 0 < k <= input.shape[dim]):
        raise Declined("PyTorch has its own order for equal or unsorted elements")
    # One more than was asked for shows whether the last place is tied.
    count = min(k + 1, input.shape[dim])
    values, indices = sequences.topk(input, count, dim, largest, out=out)
    earlier, later = values.narrow(dim, 0, count - 1), values.narrow(dim, 1, count - 1)
    if not (earlier > later if largest else earlier < later).all():
        raise Declined("PyTorch has its own order for equal or unsorted elements")
    return torch.return_types.topk((values.narrow_copy(dim, 0, k), indices.narrow_copy(dim, 0, k)))
