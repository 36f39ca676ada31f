"""The decisions about one version of a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..ir.core import Buffer, Op
from ..ir.launch import Spread
from ..ir.layout import Digit, Dim, Layout, Owner
from ..ir.shapes import Shapes
from ..targets.target import Target


@dataclass(frozen=True)
class Plan:
    target: Target
    shapes: Shapes

    width: int
    """Elements in a vector."""

    vector_dims: tuple[Dim, ...]
    """A loop nest lays the first of these that it has along its vectors."""

    grid: tuple[Spread, ...]
    """From the dimension that varies slowest among workgroups to the fastest."""

    steps: Mapping[Dim, int]
    """For loops that do not fix their own, implicit ones included."""

    resident: frozenset[Dim]
    """A wave's tile of these fits in one register tile. Values with no others stay in registers."""

    staging: Mapping[Buffer, bool]
    """The user's choice of whether an `mma` operand read from this buffer goes through scratch."""

    @property
    def waves(self) -> dict[Dim, int]:
        return {spread.dim: spread.wave for spread in self.grid}

    def vector_dim(self, dims: Iterable[Dim]) -> Dim | None:
        present = set(dims)
        return next((dim for dim in self.vector_dims if dim in present), None)

    def is_resident(self, op: Op) -> bool:
        return self.resident.issuperset(op.dims)

    def extents(self, loops: Mapping[Dim, int]) -> dict[Dim, int]:
        """How much of each dimension a wave sees at once, inside loops with the given steps."""
        tiles = self.waves | dict(loops)
        return {dim: min(size, tiles.get(dim, size)) for dim, size in self.shapes.sizes.items()}

    def layout(self, tile: Mapping[Dim, int], vector_dim: Dim | None) -> Layout:
        """That of a register tile."""
        lanes = self.target.threads_per_wave

        def digits(dim: Dim, extent: int) -> list[Digit]:
            if dim != vector_dim:
                return [Digit(Owner.COPY, extent)]
            copies = extent // (lanes * self.width)
            return [Digit(Owner.COPY, copies), Digit(Owner.LANE, lanes), Digit(Owner.ELEMENT, self.width)]

        return Layout.of({dim: digits(dim, extent) for dim, extent in tile.items()})

    def __str__(self) -> str:
        lines = [f"plan for {self.target.name}"]
        for dim, wave, granule, workgroup in self.grid:
            tile = workgroup or f"a multiple of {granule}, chosen at launch"
            lines.append(f"  {dim}: wave tile {wave}, workgroup tile {tile}")
        lines += [f"  {dim}: step {step}" for dim, step in self.steps.items()]
        along = " > ".join(self.vector_dims) or "nothing"
        lines.append(f"  {self.target.threads_per_wave} lane(s) of {self.width} elements along {along}")
        lines.append(f"  in registers: {', '.join(sorted(self.resident)) or 'scalars only'}")
        lines.append(f"  dynamic: {', '.join(self.shapes.dynamic) or 'nothing'}")
        return "\n".join(lines)
