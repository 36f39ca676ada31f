"""The sizes and strides of a call, and the small things that every kind of launch does with them."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..errors import WaveError
from ..ir.core import Buffer
from ..ir.dtypes import DType, f32, f64, i8, rounded
from ..ir.launch import Interface, Source, padded_shape
from ..ir.layout import Dim
from ..ir.shapes import span

_MOST_BYTES = 1 << 52
_NEAR_F32_MAX = 3e38  # `struct` raises for a value that would round to infinity

Groups = tuple[tuple[Dim, ...], ...]
"""Dimensions that a kernel cannot tell from the others of their group."""


class Geometry(NamedTuple):
    sizes: Mapping[Dim, int]
    strides: Mapping[Buffer, tuple[int, ...]]

    misalignments: Mapping[Buffer, int]
    """The elements from the aligned address before a tensor to its first, where that is not 0."""

    device: torch.device

    def values(self) -> dict[Source, int]:
        strides = {
            Source("stride", b.name, axis): n
            for b, group in self.strides.items()
            for axis, n in enumerate(group)
        }
        return {Source("size", dim): size for dim, size in self.sizes.items()} | strides

    def shape(self, buffer: Buffer) -> tuple[int, ...]:
        return padded_shape(buffer, [self.sizes[dim] for dim in buffer.dims])

    def span(self, buffer: Buffer) -> int:
        return span(self.shape(buffer), self.strides[buffer])

    def joined(self, groups: Groups) -> Geometry:
        """The same elements in as few of each group's dimensions as the strides allow: its last ones."""
        if not (groups and all(self.sizes.values())):
            return self
        sizes, strides = dict(self.sizes), {x: dict(zip(x.dims, own)) for x, own in self.strides.items()}
        for group in groups:
            tensors = [own for own in strides.values() if group[0] in own]
            axes = [([x[dim] for x in tensors], sizes[dim]) for dim in group if sizes[dim] > 1]
            runs: list[tuple[list[int], int]] = []
            for steps, size in sorted(axes):
                if runs and steps == [step * runs[-1][1] for step in runs[-1][0]]:
                    steps, size = runs[-1][0], runs.pop()[1] * size
                runs.append((steps, size))
            runs += [([0] * len(tensors), 1)] * len(group)
            for dim, (steps, size) in zip(reversed(group), runs):
                sizes[dim] = size
                for tensor, step in zip(tensors, steps):
                    tensor[dim] = step
        return self._replace(sizes=sizes, strides={x: (*own.values(),) for x, own in strides.items()})

    def scratch_bytes(self, interface: Interface) -> int:
        """The scratch that one worker needs."""
        size = interface.scratch_bytes(self.sizes)
        check_addressable("scratch", size)
        return size


def check_addressable(what: str, size: int) -> None:
    """Offsets into a larger buffer, or into one for each worker, would overflow 64 bits."""
    if size > _MOST_BYTES:
        raise WaveError(
            f"this call's {what} would take {size:,} bytes, which no machine has",
            "Pass smaller sizes, such as a smaller count for topk.",
        )


def allocate(size: int, device: torch.device) -> torch.Tensor:
    try:
        return torch.empty(size, dtype=torch.int8, device=device)
    except RuntimeError:
        raise WaveError(
            f"this call needs {size / 2**30:.1f} GiB of scratch memory, which could not be allocated",
            "Use smaller tiles, or a loop over the longest dimension.",
        ) from None


def pack_scalar(data: memoryview, offset: int, value: Any, dtype: DType) -> None:
    """Writes a scalar argument little-endian, so that a narrow one is at the start of its field."""
    if dtype == f64 or (dtype == f32 and abs(value) < _NEAR_F32_MAX):
        struct.pack_into("d" if dtype == f64 else "f", data, offset, value)
    elif dtype.is_floating_point:
        data[offset : offset + dtype.itemsize] = rounded(value, dtype).view(i8).numpy().tobytes()
    else:
        data[offset : offset + dtype.itemsize] = struct.pack("<q", int(value))[: dtype.itemsize]
