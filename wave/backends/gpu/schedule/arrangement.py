"""What goes into the choice of each dimension's fixed digits and its tile, and what comes out."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....analysis.workload import Workload
from ....ir.launch import ceil_div
from ....ir.layout import Digit, Dim, Layout, Owner
from ....ir.shapes import Shapes
from ....targets.gpu import GpuTarget
from ....targets.matrix import MatrixInstruction

SERIAL_STEP = 64  # of a loop with nothing to size it by: FlashAttention's tile of keys
_USUAL_WAVES = 4  # one for each of a processor's schedulers
_LEAST_USUAL_THREADS = 64  # where waves are as narrow as 4 lanes


@dataclass(frozen=True)
class Problem:
    """What is known before threads are arranged: the kernel, the chip, and what the user has asked for."""

    target: GpuTarget
    shapes: Shapes
    workload: Workload
    spread: Sequence[Dim]
    order: Sequence[Dim]
    """The most contiguous in memory first."""
    width: int
    tiles: Mapping[Dim, int]
    """The workgroup tiles and steps that the user set."""
    wave_counts: Mapping[Dim, int]
    """Empty unless the user set some."""
    scalar_dims: frozenset[Dim]
    matrix_shapes: Container[tuple[int, int]]

    @property
    def usual_waves(self) -> int:
        lanes = self.target.threads_per_wave
        return min(max(_USUAL_WAVES, _LEAST_USUAL_THREADS // lanes), self.target.most_threads // lanes)

    def workgroups(self, tiles: Mapping[Dim, int]) -> int:
        return math.prod(ceil_div(self.shapes.sizes[dim], tiles.get(dim, 1)) for dim in self.spread)

    def extent(self, dim: Dim) -> int:
        return min(self.shapes.sizes[dim], self.tiles.get(dim, self.shapes.sizes[dim]))


class Arrangement(NamedTuple):
    bits: tuple[Digit, ...]
    fixed: Layout
    roles: dict[Dim, str]
    tiles: dict[Dim, int]
    """Workgroup tiles and steps. A spread dimension that is left out has a tile of 1."""
    instructions: tuple[MatrixInstruction, ...] = ()
    """They all lay their result out alike."""


def wave_digits(counts: Mapping[str, int], lanes: int) -> dict[str, list[Digit]]:
    digits, stride = {}, lanes
    for name, count in counts.items():
        digits[name] = [Digit(Owner.WAVE, count, stride)]
        stride *= count
    return digits
