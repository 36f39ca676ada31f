"""What one compiled version of a kernel knows about its arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from .core import Buffer
from .dtypes import DType, i32, i64
from .launch import ALIGNMENT
from .layout import Dim
from .limits import LARGEST_TILE

Size = TypeVar("Size", bound=int | None)


LONGEST_HELD_ROW = 1 << 15
"""The longest row that a GPU's workgroup keeps in registers."""


class Alignment(NamedTuple):
    """What code takes for granted beyond the class of its sizes. Only a GPU's depends on addresses."""

    shifted: frozenset[Buffer] = frozenset()
    """Tensors that begin off a 16-byte boundary."""

    rows: frozenset[Buffer] = frozenset()
    """Tensors whose strides, but for one of 1, are whole numbers of 16 bytes."""

    whole: frozenset[Buffer] = frozenset()
    """Those of `rows` whose length along their stride of 1 is a whole number of 16 bytes too."""

    small: frozenset[Buffer] = frozenset()
    """Tensors into which any offset fits 31 bits, counted in bytes."""

    ceilings: frozenset[tuple[Dim, int]] = frozenset()
    """The most that these dynamic dimensions can be, so that the schedule can suit their size."""

    def implies(self, other: Alignment, sizes: Mapping[Dim, int]) -> bool:
        """Whether code that takes `other` for granted is right for tensors aligned so, of these sizes."""
        return (
            self.shifted <= other.shifted
            and (self.rows >= other.rows and self.whole >= other.whole and self.small >= other.small)
            and all(sizes[dim] <= ceiling for dim, ceiling in other.ceilings)
        )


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

    def under_ceilings(self) -> Shapes:
        ceilings = dict(self.alignment.ceilings)
        return replace(self, sizes={**self.sizes, **ceilings}, dynamic={**self.dynamic, **ceilings})

    @property
    def counter(self) -> DType:
        """What holds any position, with a step to spare."""
        return i32 if all(self.largest(dim) < LARGEST_TILE // 2 for dim in self.sizes) else i64

    def size_multiple(self, dim: Dim) -> int:
        """What the size of a dynamic dimension is sure to be a multiple of."""
        rows = (buffer for buffer in self.alignment.whole if self.unit_dim(buffer) == dim)
        return max((ALIGNMENT // buffer.dtype.itemsize for buffer in rows), default=1)

    def unit_dim(self, buffer: Buffer) -> Dim | None:
        """The dimension along which neighbours are adjacent in memory, if there is one."""
        pairs = zip(buffer.dims, self.strides[buffer])
        return next((dim for dim, stride in pairs if stride == 1 and self.sizes[dim] > 1), None)


def span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))


def contiguous_strides(sizes: Sequence[Size]) -> tuple[Size | int, ...]:
    """The strides of a fresh tensor, but 0 where a size is 1 or less. None is not known before the call."""
    strides: list[Any] = []
    stride: Any = 1
    for size in reversed(sizes):
        strides.append(stride if size is None or size > 1 else 0)
        stride = None if size is None or stride is None else stride * max(size, 1)
    return tuple(reversed(strides))
