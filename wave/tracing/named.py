"""Tensors whose axes have names, as the interpreter keeps its values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..ir.dtypes import STORAGE_ONLY, f32, i64, u32
from ..ir.layout import Dim


class Named(NamedTuple):
    tensor: torch.Tensor
    dims: tuple[Dim, ...]

    def over(self, dims: Sequence[Dim]) -> torch.Tensor:
        """The tensor with its axes in the order of `dims`, and an axis of length 1 for each that it lacks."""
        ordered = self.tensor.permute([self.dims.index(dim) for dim in dims if dim in self.dims])
        return ordered[tuple(slice(None) if dim in self.dims else None for dim in dims)]


def computable(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch has few ops on uint32 and fp8. Wider types hold them exactly."""
    return tensor.to(i64 if tensor.dtype == u32 else f32 if tensor.dtype in STORAGE_ONLY else tensor.dtype)


def choose(condition: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.where(condition, computable(a), computable(b)).to(a.dtype)
