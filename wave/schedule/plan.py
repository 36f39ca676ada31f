"""The decisions about one version of a kernel, and the questions that later passes ask of them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..ir.core import Buffer, Op, Type
from ..ir.launch import Spread, ceil_div
from ..ir.layout import Dim, Layout
from ..ir.shapes import Shapes
from ..ops.memory import Read
from ..ops.mma import MatrixUse
from ..ops.reduce import Contraction
from ..ops.words import Word
from ..targets.target import Target
from .constraints import Choices
from .footprint import Touched
from .order import Order

_LARGEST_FIXED_CAPACITY = 1024
_ROW_MAJOR = Order()


class TileShape(NamedTuple):
    """The register tile of a loop nest."""

    unit: Layout
    """What one instruction covers, over all threads. A register tile is copies of it."""

    sizes: dict[Dim, int]

    held: frozenset[Dim]
    """Dimensions that it covers whole, so that the nest has no loop over them."""

    rigid: frozenset[Dim] = frozenset()
    """Dimensions along which an edge may not use a smaller one."""

    def of_words(self, word: Word | None) -> TileShape:
        """From a tile that counts words to the one that counts their elements."""
        if word is None:
            return self
        sizes = self.sizes | {word.dim: self.sizes[word.dim] * word.terms}
        return self._replace(sizes=sizes, rigid=self.rigid | {word.dim})


class Pointwise(NamedTuple):
    """What a plan needs to know of a loop nest that has no contraction."""

    space: Sequence[Dim]

    memories: Sequence[Touched]
    """What it stores to, if anything, then the tensors that it reads."""

    is_stage: bool

    anchored: bool
    """Whether it uses a tile that is already in registers."""

    panel: int | None

    scanned: Dim | None
    """The register tile is a power of two along it, and no two waves share it."""


class Stream(NamedTuple):
    """What a product reads straight from a tensor, and how many rows ahead to fetch it."""

    read: Read
    dim: Dim
    ahead: int


class Window(NamedTuple):
    """A dimension whose positions are `fine + ratio * coarse`, and whose tile covers theirs."""

    fine: Dim
    coarse: Dim
    ratio: int

    @property
    def name(self) -> Dim:
        return f"{self.fine} + {self.ratio} {self.coarse}"

    @property
    def slopes(self) -> dict[Dim, int]:
        return {self.fine: 1, self.coarse: self.ratio}

    def span(self, length_of: Callable[[Dim], Any]) -> Any:
        return length_of(self.fine) + (length_of(self.coarse) - 1) * self.ratio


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
    """For loops that do not fix their own, implicit ones included."""

    resident: frozenset[Dim]
    """The tile of each of these fits in one register tile. Only values with no others stay in registers."""

    staging: Mapping[Buffer, bool]
    """The user's choice of whether an `mma` operand read from this buffer goes through scratch."""

    windows: tuple[Window, ...] = ()

    order: Order = _ROW_MAJOR

    @property
    def threads(self) -> int:
        """In one workgroup."""
        return 1

    @property
    def on_chip_bytes(self) -> int:
        """The scratch that need not be in the workspace."""
        return 0

    @property
    def waves(self) -> dict[Dim, int]:
        """The tile of each spread dimension that the kernel's body runs on at once."""
        return {spread.dim: spread.wave for spread in self.grid}

    def vector_dim(self, dims: Iterable[Dim]) -> Dim | None:
        present = set(dims)
        return next((dim for dim in self.vector_dims if dim in present), None)

    def extents(self, loops: Mapping[Dim, int]) -> dict[Dim, int]:
        """How much of each dimension the body sees at once, inside loops with the given steps."""
        tiles = self.waves | dict(loops)
        extents = {dim: min(size, tiles.get(dim, size)) for dim, size in self.shapes.sizes.items()}
        return extents | {window.name: window.span(extents.__getitem__) for window in self.windows}

    def capacity(self, dim: Dim, loops: Mapping[Dim, int]) -> int | None:
        """The most that it can see; None if that is only known at the call."""
        for window in (window for window in self.windows if window.name == dim):
            return int(window.span(lambda part: self.capacity(part, {})))
        largest, tile = self.shapes.largest(dim), (self.waves | dict(loops)).get(dim)
        if tile is not None:
            return min(tile, largest)
        return None if dim in self.shapes.dynamic and largest > _LARGEST_FIXED_CAPACITY else largest

    def matrix_use(self, op: Op) -> MatrixUse | None:
        return None

    def peels(self, dim: Dim, step: int) -> bool:
        """Whether an innermost loop is cut into one over whole tiles, with no masks, and its edges."""
        return False

    def prefetched(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        """The tensors whose next rows are worth fetching ahead."""
        return []

    def streamed(self, op: Contraction, reads: Sequence[Read], extents: Mapping[Dim, int]) -> Stream | None:
        """Among the reads in a contraction's inner loop."""
        return None

    @property
    def workgroups(self) -> int:
        """The most that a typical call can be divided into."""
        sizes = self.shapes.sizes
        return math.prod(ceil_div(sizes[s.dim], s.workgroup or s.granule) for s in self.grid)

    @property
    @abstractmethod
    def processors(self) -> int:
        """Roughly how many workgroups the machine runs at once."""

    @abstractmethod
    def is_resident(self, op: Op) -> bool:
        """Whether the value is computed where it stands, and kept in registers."""

    @abstractmethod
    def blocks(self, op: Contraction) -> bool:
        """Whether it gains from an implicit loop over a long dimension."""

    @abstractmethod
    def contraction_shape(self, op: Contraction, extents: Mapping[Dim, int]) -> TileShape: ...

    @abstractmethod
    def pointwise_shape(self, nest: Pointwise, extents: Mapping[Dim, int]) -> TileShape: ...

    @abstractmethod
    def scratch_length(self, dim: Dim, capacity: int, is_row: bool) -> int:
        """Where it is a whole number of register tiles, scratch needs no masks along the dimension."""

    @abstractmethod
    def row_padding(self, length: int, type: Type) -> int:
        """Unused elements between rows of scratch."""

    @abstractmethod
    def tunable(self) -> dict[tuple[str, Dim], int]:
        """The tiles of this plan, as the requests that would set them."""

    def alternatives(self) -> list[Choices]:
        """Requests that would give a plan of another kind, with tiles of its own."""
        return []

    def variations(self) -> list[Choices]:
        """Requests that would keep its tiles, and change how they are worked on."""
        return []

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
