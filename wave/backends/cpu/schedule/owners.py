"""Gives each element of a kernel's own memory to one workgroup, whose atomics on it are then plain updates.

An argument's atomics always stay atomic: another call may be updating it too.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from ....analysis.crowds import Crowd
from ....analysis.workload import Workload
from ....ir.core import without
from ....ir.launch import Spread, ceil_div, round_up
from ....ir.layout import Dim
from ....ops.indexed import Scatter, own_axes
from ....ops.memory import Stage, Write
from ....ops.reduce import Contraction
from .cost import cycles
from .plan import CpuPlan, processors

_LOCKED_UPDATE = 20  # cycles
_SKIP = 32  # cycles for each position: a branch that cannot be guessed, and a row that was not prefetched
_LEAST_SHARE = 128  # elements of a row: threads with fewer would fight over cache lines
_QUIET_SHARE = 1024  # elements of a row: within a page, a core's prefetcher takes its neighbour's lines
_LEAST_SKIPPED = 32  # elements of a row: fewer are added in the time of a branch that was guessed wrong
_OWNED_ROWS = 16  # the least in a range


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
    shares = min(shares, cores)
    size_of, work = shapes.sizes.__getitem__, cycles(plan, workload)
    owned, unlocked = None, work / max(shares, 1)
    batch = workload.points(tuple(dim for dim in apart if dim not in rows))
    if batch < cores and (sent := _sent_rows(plan, workload)):
        owners = min(batch * sent.ranges, cores)
        if owners > batch and owners >= shares:
            owned, unlocked = sent.dim, work / owners + _SKIP * sent.positions
    locked = sum(
        min(x.updates(size_of), x.bins(size_of) * cores if x.may_regroup else math.inf) for x in crowds
    )
    if unlocked > (work + _LOCKED_UPDATE * locked) / cores:
        return plan
    columns = [dim for dim in apart if dim in rows and (owned or shapes.largest(dim) < 2 * _LEAST_SHARE)]
    tiles = {dim: shapes.largest(dim) for dim in whole} | {
        dim: min(shapes.largest(dim), _QUIET_SHARE) for dim in columns
    }
    grid = (
        x._replace(workgroup=round_up(max(tiles[x.dim], 1), x.wave))
        if x.dim in tiles and not x.workgroup
        else x
        for x in plan.grid
    )
    # The rows are one wave tile, so that a launch cuts them into about one range for each thread.
    ranges = [Spread(owned, round_up(shapes.largest(owned), _OWNED_ROWS), _OWNED_ROWS)] if owned else []
    return replace(plan, grid=(*ranges, *grid), unshared=frozenset(x.buffer for x in crowds), owned=owned)


class _SentRows(NamedTuple):
    dim: Dim
    ranges: int
    """Into how many `dim` can be cut."""
    positions: int


def _sent_rows(plan: CpuPlan, workload: Workload) -> _SentRows | None:
    """Where a kernel only sends whole rows to positions along one dimension.

    Each workgroup can then look at every position, and skip the rows that are not in its own range.
    """
    ops = [x.op for x in workload.sites if x.op.has_effect or isinstance(x.op, Stage | Contraction)]
    if len(ops) != 1 or not isinstance(op := ops[0], Scatter) or len(op.positions) != 1 or op.strides:
        return None
    ((dim, position),) = op.positions.items()
    is_free = dim in without(op.buffer.dims, workload.dims)
    is_long = workload.points(without(op.space, position.dims)) >= _LEAST_SKIPPED
    is_one_by_one = {plan.waves.get(x) for x in position.dims} == {1}
    if not (is_free and is_long and is_one_by_one):
        return None
    return _SentRows(dim, plan.shapes.sizes[dim] // _OWNED_ROWS, workload.points(position.dims))
