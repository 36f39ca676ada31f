"""Dropout. Only a seed is kept for the backward pass, which draws the mask again."""

from typing import Any

import torch
from torch import Tensor

from .. import Memory, Register, WaveError, kernel, rand, read, to_vulkan, where
from .arguments import FLOATS, check, probability
from .common import read_wide, working
from .views import folded, is_sharded, viewed


def fresh_seed(like: Tensor) -> Tensor:
    """A draw from PyTorch's generator. As a tensor on the device, it is new in each replay of a graph."""
    if is_sharded(like):
        raise WaveError("a function that draws random numbers cannot take a DTensor", "Pass its .to_local().")
    seed = torch.randint(2**63 - 1, (), device="cpu" if like.is_vulkan else like.device)
    return to_vulkan(seed) if like.is_vulkan else seed


def survival(seed: Memory, dims: Any, p: Any, dtype: torch.dtype) -> Register:
    """0 with probability `p`, and otherwise the factor that keeps the mean."""
    return where(rand(read(seed), dims) >= p, (1 / (1 - p)).to(dtype), 0)


@kernel(static=[])
def drop(input: Memory[...], seed: Memory[()], p: float) -> Register:
    return (read_wide(input) * survival(seed, ..., p, working(input.dtype))).to(input.dtype)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.dropout`. For one seed of PyTorch's, the mask is the same on every target."""
    check("input", input, FLOATS)
    if not (p := probability("p", p)) or not training:
        return input
    result = viewed(drop(*folded(input.dim(), input), fresh_seed(input), p), input.shape)
    return input.copy_(result) if inplace else result
