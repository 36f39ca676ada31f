"""Arguments that share memory: the same tensor twice is one buffer, and other overlap is refused."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..elements import byte_span, in_memory
from ..errors import WaveError
from ..ir.core import Buffer
from ..runtime.pages import is_read_only
from ..tracing.signature import Signature


def aliases(signature: Signature, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For each argument, the first one that names the same elements by the same dimensions."""
    first: dict[Any, str] = {}
    return {
        name: first.setdefault((in_memory(x), signature.memories[name].dims), name) if x.data_ptr() else name
        for name, x in tensors.items()
    }


def overlap_error(written: str, other: str) -> WaveError:
    return WaveError(
        f"`{written}` is written, and overlaps `{other}` in memory other than element for element",
        f"Pass a copy for one of them, such as {other}.clone().",
    )


class WriteCheck:
    """Checks that what a kernel writes can be written, for calls with these sizes and strides."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        buffers: Mapping[str, Buffer],
        written: Collection[str],
        touched: Collection[Buffer],
    ) -> None:
        """`buffers` has each argument's buffer, named after the first argument that is that tensor."""
        self.written = [name for name in tensors if name in written]
        lengths = {name: byte_span(tensors[name]) for name in tensors if buffers[name] in touched}
        self._written_lengths = [(name, byte_span(tensors[name])) for name in self.written]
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
        for name, length in self._written_lengths:
            if is_read_only(tensors[name], length):
                raise WaveError(f"`{name}` is written, but its memory is read-only", f"Pass {name}.clone().")
        for a, a_length, b, b_length in self._pairs:
            if _overlap(tensors[a], a_length, tensors[b], b_length):
                raise overlap_error(a, b)

    def overwrites(self, tensors: Mapping[str, torch.Tensor], other: torch.Tensor, other_length: int) -> bool:
        return any(_overlap(tensors[name], n, other, other_length) for name, n in self._written_lengths)


def _overlap(a: torch.Tensor, a_length: int, b: torch.Tensor, b_length: int) -> bool:
    near = -a_length < a.data_ptr() - b.data_ptr() < b_length
    return near and a_length > 0 and b_length > 0 and in_memory(a).overlaps(in_memory(b))


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    """Slices and permutations nest their strides. Whatever does not is taken to overlap."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False
