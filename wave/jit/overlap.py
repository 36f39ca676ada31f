"""Arguments that share memory: the same tensor twice is one buffer, and other overlap is refused."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy
import torch

from ..errors import WaveError
from ..ir.core import Buffer
from ..runtime.pages import is_read_only
from ..tracing.signature import Signature

_SOLVER_STEPS = 100_000


def aliases(signature: Signature, tensors: Mapping[str, torch.Tensor]) -> tuple[tuple[str, str], ...]:
    """Pairs each argument with an earlier one that names the same elements by the same dimensions."""
    first: dict[Any, str] = {}
    pairs = []
    for name, tensor in tensors.items():
        address = tensor.data_ptr()
        strides = tuple(n for size, n in zip(tensor.shape, tensor.stride()) if size > 1)
        earlier = first.setdefault(
            (address, tensor.dtype, tensor.shape, strides, signature.memories[name].dims), name
        )
        if earlier != name and address:
            pairs.append((name, earlier))
    return tuple(pairs)


class WriteCheck:
    """For one geometry, checks that what a kernel writes can be written."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        buffers: Mapping[str, Buffer],
        written: Collection[str],
        touched: Collection[Buffer],
    ) -> None:
        """`buffers` has each argument's, which is named after the first argument that is that tensor."""
        self.written = [name for name in tensors if name in written]
        lengths = {name: _length(tensors[name]) for name in tensors if buffers[name] in touched}
        self._pairs = [
            (a, lengths[a], b, lengths[b])
            for a in self.written
            if a in lengths
            for b in lengths
            if buffers[a] != buffers[b]
        ]
        for name in self.written:
            if _overlaps_itself(tensors[name]):
                raise WaveError(
                    f"`{name}` is written, but several of its elements share one address",
                    "Pass a tensor that is not an expanded or overlapping view, such as its .clone().",
                )

    def __call__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name in self.written:
            if is_read_only(tensors[name]):
                raise WaveError(f"`{name}` is written, but its memory is read-only", f"Pass {name}.clone().")
        for a, a_length, b, b_length in self._pairs:
            near = -a_length < tensors[a].data_ptr() - tensors[b].data_ptr() < b_length
            if near and a_length and b_length and _share_elements(tensors[a], tensors[b]):
                raise WaveError(
                    f"`{a}` is written, and overlaps `{b}` in memory other than element for element",
                    f"Pass a copy for one of them, such as {b}.clone().",
                )


def _length(tensor: torch.Tensor) -> int:
    """In bytes, from the first element to the end of the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    """Slices and permutations nest their strides. Whatever does not is taken to overlap."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False


class _Addresses:
    """Shows NumPy where a tensor's elements are. They are never read through it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        size = tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "typestr": f"<u{size}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
        }


def _share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Exact, so that interleaved views such as the halves of one row are let through."""
    views = numpy.asarray(_Addresses(a)), numpy.asarray(_Addresses(b))
    return bool(numpy.may_share_memory(*views, max_work=_SOLVER_STEPS))  # type: ignore[arg-type]
