"""The plan of a kernel whose products are made by warpgroups: four waves that multiply 64 rows together.

A warpgroup's result lies in its threads as that of four `mma.sync`, one above the other. So the layouts are
the usual ones, and a product that turns out not to suit `wgmma` can still take the older instruction.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .....ir.launch import round_up
from .....ir.layout import Digit, Dim, Layout, Owner
from .....ops.reduce import Contraction, Reduce
from .....schedule.plan import TileShape
from ...ops import MatrixUse
from ...schedule.plan import GpuPlan

LANES, WARPGROUP, ROWS = 32, 128, 64
SWIZZLE_PERIOD = 1024  # bytes: eight rows of the widest swizzle
RESERVED_BYTES = 2 * SWIZZLE_PERIOD  # of shared memory: to round its start up, and for mbarriers

REGISTERS = {WARPGROUP: 168, 2 * WARPGROUP: 232, 3 * WARPGROUP: 160}
"""By the threads that multiply, the registers that each has when two warpgroups or more share a processor."""

LIGHT_WORKING_REGISTERS = 30  # what a plain softmax takes beside its products

_MOST_TERMS_FOR_A_WAVE, _MOST_TERMS_AT_ONCE = 2048, 256  # of integers that it reduces alone


@dataclass(frozen=True, kw_only=True)
class WarpgroupPlan(GpuPlan):
    def warpgroup_use(self, op: Contraction) -> MatrixUse | None:
        use = self.matrix_use(op)
        return use if use and stacks_four_waves(self.fixed.along(use.m)) else None

    def gains_from_blocking(self, op: Contraction) -> bool:
        """The tile was chosen for a step of each long dimension, even beside one of a single position."""
        long = tuple(dim for dim in op.contracted if self.held_sizes.get(dim) != 1)
        return super().gains_from_blocking(op.replace(contracted=long))

    def contraction_shape(self, op: Contraction, extents: Mapping[Dim, int]) -> TileShape:
        """Each wave reduces bounds and positions for itself. That takes no barrier, so a producer can too."""
        long = [dim for dim in op.space if self.held_sizes.get(dim) != 1]
        if (
            not isinstance(op, Reduce)
            or op.dtype.is_floating_point
            or self.is_resident(op.source)
            or len(long) != 1
            or long[0] not in op.contracted
            or extents[long[0]] > _MOST_TERMS_FOR_A_WAVE
        ):
            return super().contraction_shape(op, extents)
        (dim,) = long
        most = min(self.waves.get(dim, math.inf), self.shapes.largest(dim))
        size = round_up(max(most, 1), LANES) if most <= _MOST_TERMS_AT_ONCE else LANES
        sizes = dict.fromkeys(op.space, 1) | {dim: size}
        held = frozenset(x for x in sizes if x != dim or most <= size)
        return TileShape(Layout.of({dim: [Digit(Owner.LANE, LANES)]}), sizes, held)


def stacks_four_waves(digits: Sequence[Digit]) -> bool:
    """Whether the waves of each warpgroup lie along a dimension with these digits."""
    return any(x.owner == Owner.WAVE and x.stride == LANES and x.radix % 4 == 0 for x in digits)


def for_warpgroups(plan: GpuPlan) -> GpuPlan:
    """The same plan as a WarpgroupPlan, if its waves suit."""
    rows = [dim for dim, role in plan.roles.items() if role == "m"]
    suits = plan.threads in REGISTERS and any(stacks_four_waves(plan.fixed.along(dim)) for dim in rows)
    if not (plan.instructions and suits):
        return plan
    fields = {name: value for name, value in vars(plan).items() if not name.startswith("_")}
    fields["target"] = replace(plan.target, shared_bytes=plan.target.shared_bytes - RESERVED_BYTES)
    return WarpgroupPlan(**fields)
