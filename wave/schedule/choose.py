"""Makes the plan: what is spread, what lies along the vectors, and with which tiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..errors import WaveError
from ..ir.core import Buffer, Program, union, without
from ..ir.dtypes import computed_in
from ..ir.layout import Dim
from ..ir.shapes import Shapes
from ..targets.target import Target
from .constraints import Requests, tiles_of
from .cost import cycles
from .plan import Plan
from .tiles import with_tiles
from .workload import Workload

_WIDEST = 16
_TYPICAL_TILE = 256


def make_plan(
    program: Program, shapes: Shapes, requests: Requests, staging: Mapping[Buffer, bool], target: Target
) -> Plan:
    workload = Workload(program, shapes.sizes)
    _check_requests(workload, requests)
    spread = _spread_dims(workload, shapes, requests)
    vector_shapes = tiles_of(requests.vector_shapes)
    asked = [dim for dim, shape in vector_shapes.items() if shape > 1]
    width = _native_width(workload, target)
    width = min([width, *(1 << vector_shapes[dim].bit_length() - 1 for dim in asked)])
    draft = Plan(target, shapes, width, (), (), {}, frozenset(), staging)

    def plan_with(order: Sequence[Dim]) -> Plan:
        return with_tiles(replace(draft, vector_dims=tuple(order)), workload, requests, spread)

    order = [d for d in _by_contiguity(workload, shapes) if shapes.sizes[d] > 1 and vector_shapes.get(d) != 1]
    # Few kernels have nests that lack both of the first two dimensions, so the search stops there.
    for place in range(min(2, len(order))):
        candidates = [dim for dim in order[place:] if dim in asked] or order[place:]
        orders = [[*order[:place], dim, *without(order[place:], (dim,))] for dim in candidates]
        order = min(orders, key=lambda order: cycles(plan_with(order), workload))
    return plan_with(order)


def _check_requests(workload: Workload, requests: Requests) -> None:
    for dim in requests.workgroups.keys() & workload.serial.keys():
        raise WaveError(
            f"{dim} cannot be spread over workgroups: {workload.serial[dim]}",
            f"Remove this constraint. To set how much of {dim} is handled at once, use a TilingConstraint.",
            requests.workgroups[dim].location,
        )
    steps = tiles_of(requests.steps)
    for loop in workload.loops:
        looped = loop.body.dim
        if looped in steps and loop.step not in (None, steps[looped]):
            raise WaveError(
                f"the loop over {looped} fixes step={loop.step}, but its constraint asks for {steps[looped]}",
                "Remove the constraint: step= is part of the algorithm.",
                loop.location,
            )


def _spread_dims(workload: Workload, shapes: Shapes, requests: Requests) -> list[Dim]:
    """Outermost in memory first, so that consecutive workgroups touch neighbouring addresses."""

    def pays(dim: Dim) -> bool:
        # Whatever lacks the dimension is computed again for each of its tiles.
        repeated = workload.work(lacking=dim) * (shapes.sizes[dim] // _TYPICAL_TILE)
        return repeated <= workload.work() or dim in requests.workgroups or dim in requests.waves

    parallel = without(workload.dims, (*workload.serial, *requests.unspread))
    written = sorted(filter(None, (site.op.writes for site in workload.sites)), key=lambda b: -len(b.dims))
    order = union(*(buffer.dims for buffer in written), parallel)
    innermost = shapes.unit_dim(written[0]) if written else None
    chosen = [dim for dim in order if dim in parallel and shapes.sizes[dim] > 1 and pays(dim)]
    return sorted(chosen, key=lambda dim: dim == innermost)


def _native_width(workload: Workload, target: Target) -> int:
    """As many elements as a vector holds of the widest type that is moved or accumulated."""
    buffers = filter(None, (site.op.reads or site.op.writes for site in workload.sites))
    dtypes = [buffer.dtype for buffer in buffers if len(buffer.dims) > 0]
    floats = [site.op.dtype for site in workload.sites if site.op.dims and site.op.dtype.is_floating_point]
    # Beside floats, 64-bit integers are mostly labels and lengths, which are few.
    widest = max((computed_in(dtype).itemsize for dtype in floats or dtypes), default=4)
    return min(target.vector_bytes // widest, _WIDEST)


def _by_contiguity(workload: Workload, shapes: Shapes) -> list[Dim]:
    """Dimensions by how many of the touched elements are adjacent along them. Writes break ties."""
    weights: Counter[Dim | None] = Counter()
    for site in workload.sites:
        buffer = site.op.reads or site.op.writes
        if buffer is not None:
            weights[shapes.unit_dim(buffer)] += workload.points(buffer.dims) + site.op.has_effect
    return sorted(workload.dims, key=lambda dim: -weights[dim])
