"""What one compiled version of a kernel knows about its arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from .core import Buffer
from .layout import Dim

Size = TypeVar("Size", bound=int | None)


class Alignment(NamedTuple):
    """Where tensors stand towards 16-byte boundaries. It matters only to a GPU's vector accesses."""

    shifted: frozenset[Buffer] = frozenset()
    """These begin off a boundary."""

    rows: frozenset[Buffer] = frozenset()
    """Every stride of these but 1 is a whole number of 16 bytes."""


@dataclass(frozen=True)
class Shapes:
    sizes: Mapping[Dim, int]
    """For a dynamic dimension, a size typical of its class."""

    dynamic: Mapping[Dim, int]
    """The dimensions whose size arrives with the call, each with the most that it can be."""

    strides: Mapping[Buffer, tuple[int | None, ...]]
    """In elements; None where the stride arrives with the call."""

    alignment: Alignment

    def static_size(self, dim: Dim) -> int | None:
        return None if dim in self.dynamic else self.sizes[dim]

    def largest(self, dim: Dim) -> int:
        return self.dynamic.get(dim, self.sizes[dim])

    def unit_dim(self, buffer: Buffer) -> Dim | None:
        """The dimension along which neighbours are adjacent in memory, if there is one."""
        pairs = zip(buffer.dims, self.strides[buffer])
        return next((dim for dim, stride in pairs if stride == 1 and self.sizes[dim] > 1), None)


def contiguous_strides(sizes: Sequence[Size]) -> tuple[Size | int, ...]:
    """Those of a fresh tensor, but 0 where a size is 1 or less. None is not known before the call."""
    strides: list[Any] = []
    stride: Any = 1
    for size in reversed(sizes):
        strides.append(stride if size is None or size > 1 else 0)
        stride = None if size is None or stride is None else stride * max(size, 1)
    return tuple(reversed(strides))
