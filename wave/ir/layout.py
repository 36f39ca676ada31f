"""Who holds which element of a tile.

A position along a dimension is a mixed-radix number, and each digit has an owner. The register
tile of an AVX2 matrix product is

    M: 6 copies
    N: 2 copies x 8 elements

so column 11 = 1 * 8 + 3 is element 3 of copy 1, and the tile is 6 * 2 vectors. A coalesced GPU
read of 512 columns is `N: 2 copies x 64 lanes x 4 elements`: column 300 = (1 * 64 + 11) * 4 + 0
is element 0 of lane 11's second vector. The CPU is the case with one lane and wide vectors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

Dim = str
Piece = tuple[int, ...]
"""Which copy, along each dimension of a layout in order."""


class Owner(IntEnum):
    WORKGROUP = 0
    WAVE = 1
    LOOP = 2
    COPY = 3
    LANE = 4
    ELEMENT = 5


class Digit(NamedTuple):
    owner: Owner
    radix: int
    stride: int = 1
    """A wave's or a lane's digit is `thread // stride % radix`, where threads count through the workgroup."""

    @property
    def is_thread(self) -> bool:
        return self.owner in (Owner.WAVE, Owner.LANE)


class Layout(NamedTuple):
    """For each dimension, its digits from the most significant to the least."""

    digits: tuple[tuple[Dim, tuple[Digit, ...]], ...] = ()

    @staticmethod
    def of(dims: Mapping[Dim, Iterable[Digit]]) -> Layout:
        """Digits of radix 1 say nothing and are dropped, so equal layouts compare equal."""
        return Layout(tuple((dim, tuple(d for d in digits if d.radix != 1)) for dim, digits in dims.items()))

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(dim for dim, _ in self.digits)

    @property
    def vector_dim(self) -> Dim | None:
        """The dimension that lies along a vector's elements, if one does."""
        return _vector(self)[0]

    @property
    def width(self) -> int:
        return _vector(self)[1]

    @property
    def element_step(self) -> int:
        """How far apart a vector's elements are along their dimension."""
        return self.position(self.vector_dim or "", {Owner.ELEMENT: 1})

    @property
    def threads(self) -> int:
        """How many hold different parts of the tile."""
        return math.prod(digit.radix for _, digits in self.digits for digit in digits if digit.is_thread)

    def along(self, dim: Dim) -> tuple[Digit, ...]:
        return next((digits for name, digits in self.digits if name == dim), ())

    def extent(self, dim: Dim) -> int:
        return math.prod(digit.radix for digit in self.along(dim))

    def among(self, dim: Dim, owner: Owner) -> int:
        """Among how many of `owner` the dimension is divided."""
        return math.prod(digit.radix for digit in self.along(dim) if digit.owner == owner)

    def position(self, dim: Dim, indices: Mapping[Owner, int]) -> int:
        """The position that the given owners hold. An owner left out is the first of its kind."""
        left, position, weight = dict(indices), 0, 1
        for owner, radix, _ in reversed(self.along(dim)):
            left[owner], digit = divmod(left.get(owner, 0), radix)
            position += digit * weight
            weight *= radix
        return position

    def last_position(self, dim: Dim, copy: int) -> int:
        """The greatest that any thread holds in that copy."""
        return self.position(dim, {Owner.WAVE: -1, Owner.COPY: copy, Owner.LANE: -1, Owner.ELEMENT: -1})

    def thread_position(self, dim: Dim, thread: Any) -> Any:
        """The position of a thread's first element. `thread` may be an integer or a symbolic one."""
        position, weight = 0, 1
        for digit in reversed(self.along(dim)):
            if digit.is_thread:
                position = position + thread // digit.stride % digit.radix * weight
            weight *= digit.radix
        return position

    def holder(self, at: Mapping[Dim, int]) -> tuple[int, int]:
        """The first thread that holds the element at these positions, and its place in a vector."""
        thread = element = 0
        for dim, left in at.items():
            for digit in reversed(self.along(dim)):
                left, value = divmod(left, digit.radix)
                thread += value * digit.stride * digit.is_thread
                element += value * (digit.owner == Owner.ELEMENT)
        return thread, element

    def tiled(self, sizes: Mapping[Dim, int]) -> Layout:
        """A larger tile made of copies of this one. Each wave's copies are side by side."""

        def digits(dim: Dim) -> list[Digit]:
            waves = [digit for digit in self.along(dim) if digit.owner == Owner.WAVE]
            return [*waves, Digit(Owner.COPY, sizes[dim] // self.extent(dim)), *self.along(dim)[len(waves) :]]

        return Layout.of({dim: digits(dim) for dim in sizes})

    def pieces(self) -> Iterator[Piece]:
        return itertools.product(*(range(self.among(dim, Owner.COPY)) for dim in self.dims))

    def select(self, dims: Iterable[Dim]) -> Layout:
        return Layout(tuple((dim, self.along(dim)) for dim in dims))

    def __str__(self) -> str:
        def spell(digits: tuple[Digit, ...]) -> str:
            return "*".join(f"{radix}{owner.name.lower()}" for owner, radix, _ in digits) or "1"

        return ", ".join(f"{dim}:{spell(digits)}" for dim, digits in self.digits)


@lru_cache(maxsize=1024)
def _vector(layout: Layout) -> tuple[Dim | None, int]:
    """Cached because expansion asks once for every piece."""
    widths = ((dim, layout.among(dim, Owner.ELEMENT)) for dim in layout.dims)
    return next(((dim, width) for dim, width in widths if width > 1), (None, 1))
