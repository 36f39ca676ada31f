"""What the loop nests of one kernel body share: its current tiles, and where each value is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..ir.builder import Builder
from ..ir.core import Op
from ..ir.layout import Dim
from ..schedule.plan import Plan, TileShape
from .storage import Memories, Storage
from .sweep import Axis, Span, Tile


@dataclass
class TilingState:
    builder: Builder
    plan: Plan
    memories: Memories
    tiles: dict[Dim, Tile]
    uses: Counter[Op]
    steps: dict[Dim, int] = field(default_factory=dict)
    """The steps of the open loops."""
    registers: dict[Op, Op] = field(default_factory=dict)
    """For each resident value, its register tile."""
    stored: dict[Op, Storage] = field(default_factory=dict)
    deferred: dict[Op, Storage] = field(default_factory=dict)
    """Scratch for the deferred stages that no nest has filled yet."""

    def held_spans(self, shape: TileShape, dims: Sequence[Dim]) -> dict[Dim, Span]:
        return {dim: Span(0, shape.sizes[dim], self.tiles[dim].extent) for dim in dims if dim in shape.held}

    def axes(
        self, shape: TileShape, dims: Sequence[Dim], shrinks: bool, innermost: Dim | None = None
    ) -> list[Axis]:
        """A loop for each dimension that is not held. By default the vectors' is the innermost."""
        axes = []
        for dim in sorted(dims, key=lambda dim: (dim == innermost, dim == shape.unit.vector_dim)):
            if dim not in shape.held:
                tile, size = self.tiles[dim], shape.sizes[dim]
                shrinks_to = shape.unit.extent(dim) if shrinks and dim not in shape.rigid else None
                axes.append(Axis(dim, size, 0, tile.extent, tile.multiple % size != 0, shrinks_to))
        return axes
