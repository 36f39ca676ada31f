"""The decisions about dimensions that every target makes alike."""

from __future__ import annotations

from collections import Counter

from ..analysis.workload import Workload
from ..errors import WaveError
from ..ir.core import union, without
from ..ir.layout import Dim
from ..ir.shapes import Shapes
from ..ops.indexed import Take
from ..ops.leaves import constant_value
from ..ops.memory import Write
from .constraints import Requests, tiles_of

_TYPICAL_TILE = 256  # for guessing the number of tiles, before any is chosen


def spread_dims(workload: Workload, shapes: Shapes, requests: Requests) -> list[Dim]:
    """Outermost in memory first, so that consecutive workgroups touch neighbouring addresses."""
    _check_requests(workload, requests)

    def pays(dim: Dim) -> bool:
        # Whatever lacks the dimension is computed again for each of its tiles.
        repeated = workload.work(lacking=dim) * max(2, shapes.sizes[dim] // _TYPICAL_TILE)
        return repeated <= workload.work() or dim in requests.workgroups or dim in requests.waves

    parallel = without(workload.dims, (*workload.serial, *requests.unspread))
    written = sorted(workload.footprints(shapes, Write), key=lambda memory: -len(memory.dims))
    order = union(*(memory.dims for memory in written), parallel)
    innermost = written[0].unit_dim if written else None
    chosen = [dim for dim in order if dim in parallel and shapes.sizes[dim] > 1 and pays(dim)]
    chosen.sort(key=lambda dim: dim == innermost)
    # Those that the user gave an axis change places among themselves, so that axis 0 varies fastest.
    by_axis = sorted(requests.axes.keys() & chosen, key=requests.axes.__getitem__)
    return [by_axis.pop() if dim in requests.axes else dim for dim in chosen]


def by_contiguity(workload: Workload, shapes: Shapes) -> list[Dim]:
    """Dimensions by how many of the touched elements are adjacent along them. Writes break ties."""
    weights: Counter[Dim | None] = Counter()
    for memory in workload.footprints(shapes):
        weights[memory.unit_dim] += workload.points(memory.dims)
    weights.update(memory.unit_dim for memory in workload.footprints(shapes, Write))
    for op in (site.op for site in workload.sites if isinstance(site.op, Take)):
        weights.update(
            {dim: workload.points(op.dims) for (_, dim), x in op.strides.items() if constant_value(x) == 1}
        )
    return sorted(workload.dims, key=lambda dim: -weights[dim])


def _check_requests(workload: Workload, requests: Requests) -> None:
    if dim := next((dim for dim in requests.workgroups if dim in workload.serial), None):
        raise WaveError(
            f"{dim} cannot be spread over workgroups: {workload.serial[dim]}",
            f"Remove this constraint{', or send the result only to atomics' * (dim in workload.contracted)}. "
            f"To set how much of {dim} is handled at once, use a TilingConstraint.",
            requests.workgroups[dim].location,
        )
    steps = tiles_of(requests.steps)
    for loop in workload.loops:
        looped = loop.body.dim
        if looped in steps and loop.step not in (None, steps[looped]):
            raise WaveError(
                f"the loop over {looped} fixes step={loop.step}, but its constraint asks for {steps[looped]}",
                "Remove the constraint: step= is part of the algorithm, and wave.loop has a step of 1.",
                loop.location,
            )
