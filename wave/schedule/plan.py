"""The schedule of one launch, as far as every back end's has the same parts.

`Plan` is the decisions, and what follows from them. Its abstract methods are the questions that shared passes
ask of a back end.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..analysis.footprint import Footprint
from ..ir.core import Buffer, Op, Type
from ..ir.launch import Spread, ceil_div
from ..ir.layout import Dim, Layout
from ..ir.shapes import Shapes
from ..ops.loop import Reduction
from ..ops.mma import Mma
from ..ops.reduce import Contraction
from ..ops.summation import LONGEST_PRODUCT_CHAIN, LONGEST_RESCALED_CHAIN
from ..targets.target import Target
from .constraints import Choices

_LARGEST_FIXED_CAPACITY = 1024  # scratch for a dynamic dimension that may be longer is sized at each launch


class TileShape(NamedTuple):
    """The register tile of a loop nest."""

    unit: Layout
    """What one instruction covers, over all threads. A register tile is copies of it."""
    sizes: dict[Dim, int]
    held: frozenset[Dim]
    """Dimensions that it covers whole, so that the nest has no loop over them."""
    rigid: frozenset[Dim] = frozenset()
    """Dimensions along which an edge may not use a smaller register tile."""


class PointwiseNest(NamedTuple):
    """What a plan needs to know of a loop nest that has no contraction."""

    space: Sequence[Dim]
    memories: Sequence[Footprint]
    """What it stores to, if anything, then the tensors that it reads."""
    is_stage: bool
    scanned: Dim | None
    """The register tile is a power of two along this dimension, and no two waves share it."""


class TuningSpace(NamedTuple):
    """What the tuner may ask for in place of a plan."""

    tiles: dict[tuple[str, Dim], int]
    """The plan's own tiles, as the requests that would set them."""
    alternatives: Sequence[Choices] = ()
    """Requests that would give a plan of another kind, with tiles of its own."""
    variations: Sequence[Choices] = ()
    """Requests that would keep the tiles, and change how they are worked on."""


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    target: Target
    shapes: Shapes

    width: int
    """Elements in a vector."""

    vector_dims: tuple[Dim, ...]
    """A loop nest lays the first of these that it has along its vectors and lanes."""

    grid: tuple[Spread, ...]
    """From the dimension that varies slowest among workgroups to the fastest."""

    steps: Mapping[Dim, int]
    """The step of each loop that does not fix its own, implicit ones included."""

    resident: frozenset[Dim]
    """The tile of each of these fits in one register tile. Only values with no others stay in registers."""

    staging: Mapping[Buffer, bool]
    """The user's choice of whether an `mma` operand read from this buffer goes through scratch."""

    @property
    def waves(self) -> dict[Dim, int]:
        """The tile of each spread dimension that the kernel's body runs on at once."""
        return {spread.dim: spread.wave for spread in self.grid}

    @property
    def tile_count(self) -> int:
        """How many such tiles a typical call has. On a GPU, each is a workgroup."""
        return math.prod(ceil_div(self.shapes.sizes[dim], tile) for dim, tile in self.waves.items())

    def vector_dim(self, dims: Iterable[Dim]) -> Dim | None:
        present = set(dims)
        return next((dim for dim in self.vector_dims if dim in present), None)

    def extents(self, loops: Mapping[Dim, int]) -> dict[Dim, int]:
        """How much of each dimension the body sees at once, inside loops with the given steps."""
        tiles = self.waves | dict(loops)
        return {dim: min(size, tiles.get(dim, size)) for dim, size in self.shapes.sizes.items()}

    def capacity(self, dim: Dim, loops: Mapping[Dim, int]) -> int | None:
        """The largest extent of `dim` in any call; None if that has no useful bound."""
        largest, tile = self.shapes.largest(dim), (self.waves | dict(loops)).get(dim)
        if tile is not None:
            return min(tile, largest)
        is_vague = dim in self.shapes.dynamic and dim not in dict(self.shapes.alignment.ceilings)
        return None if is_vague and largest > _LARGEST_FIXED_CAPACITY else largest

    @abstractmethod
    def occupancy(self) -> tuple[int, int]:
        """How many workgroups a typical call can be divided into, and roughly how many run at once."""

    def parts_for_products(self, dim: Dim, terms: int, results: int) -> int | None:
        """Into how many parts `dim` is best cut, for products of so many terms, if the plan can tell."""
        return None

    @abstractmethod
    def is_resident(self, op: Op) -> bool:
        """Whether the value is computed where it stands, and kept in registers."""

    @abstractmethod
    def gains_from_blocking(self, op: Contraction) -> bool:
        """Whether the contraction is faster in an implicit loop over its long dimension."""

    @abstractmethod
    def contraction_shape(self, op: Contraction, extents: Mapping[Dim, int]) -> TileShape: ...

    def longest_product_sum(self, product: Mma, loop: Reduction, is_rescaled: bool) -> float:
        """How many of the loop's iterations may add this product to one float accumulator."""
        return LONGEST_RESCALED_CHAIN if is_rescaled else LONGEST_PRODUCT_CHAIN

    @abstractmethod
    def scratch_length(self, dim: Dim, capacity: int, is_row: bool) -> int:
        """The room along `dim` in scratch. A whole number of register tiles needs no masks."""

    @abstractmethod
    def row_padding(self, length: int, type: Type) -> int:
        """Unused elements between rows of scratch."""

    @abstractmethod
    def tuning_space(self) -> TuningSpace: ...

    @abstractmethod
    def describe(self) -> list[str]: ...

    def __str__(self) -> str:
        tiles = [
            f"{dim}: tile {wave}, workgroup tile {workgroup or f'a multiple of {granule}, chosen at launch'}"
            for dim, wave, granule, workgroup in self.grid
        ]
        lines = [
            *tiles,
            *(f"{dim}: step {step}" for dim, step in self.steps.items()),
            *self.describe(),
            f"in registers: {', '.join(sorted(self.resident)) or 'scalars only'}",
            f"dynamic: {', '.join(self.shapes.dynamic) or 'nothing'}",
        ]
        return "\n  ".join([f"plan for {self.target.name}", *lines])
