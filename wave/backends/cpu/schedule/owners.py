"""Gives each element of a kernel's own memory to one workgroup, whose atomics on it are then plain updates.

An argument's atomics always stay atomic: another call may be updating it too.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ....analysis.crowds import Crowd
from ....analysis.workload import Workload
from ....ir.core import without
from ....ir.launch import ceil_div, round_up
from ....ops.indexed import Scatter, own_axes
from ....ops.memory import Write
from .cost import cycles
from .plan import CpuPlan, processors

_LOCKED_UPDATE = 20  # cycles
_LEAST_SHARE = 128  # elements of a row: threads with fewer would fight over cache lines


def with_owners(plan: CpuPlan, workload: Workload, found: list[Crowd]) -> CpuPlan:
    """Workgroups stop dividing the dimensions that choose the element, if the locks would cost more."""
    crowds = [x for x in found if all(isinstance(s.op, Scatter) and s.op.is_private for s in x.sites)]
    if not crowds:
        return plan
    axes = [own_axes(site.op) for x in crowds for site in x.sites if isinstance(site.op, Write)]
    apart = [dim for dim in plan.waves if all(dim in own and own[dim] == axes[0][dim] for own in axes)]
    whole, shapes, cores = without([*plan.waves], apart), plan.shapes, processors()
    if any(x.workgroup for x in plan.grid if x.dim in whole):
        return plan
    rows = {shapes.unit_dim(x.buffer) for x in crowds}
    shares = math.prod(ceil_div(shapes.sizes[dim], _LEAST_SHARE if dim in rows else 1) for dim in apart)
    size_of, work = shapes.sizes.__getitem__, cycles(plan, workload)
    locked = sum(
        min(x.updates(size_of), x.bins(size_of) * cores if x.may_regroup else math.inf) for x in crowds
    )
    if work / max(min(shares, cores), 1) > (work + _LOCKED_UPDATE * locked) / cores:
        return plan
    undivided = [*whole, *(dim for dim in rows & {*apart} if shapes.largest(dim or "") < 2 * _LEAST_SHARE)]
    grid = (
        x._replace(workgroup=round_up(max(shapes.largest(x.dim), 1), x.wave))
        if x.dim in undivided and not x.workgroup
        else x
        for x in plan.grid
    )
    return replace(plan, grid=tuple(grid), unshared=frozenset(x.buffer for x in crowds))
