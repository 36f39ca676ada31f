"""Makes a CPU's plan: what lies along the vectors, and with which tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ....analysis.crowds import crowds
from ....analysis.workload import Workload
from ....ir.core import Buffer, Program, without
from ....ir.dtypes import computed_in
from ....ir.layout import Dim
from ....ir.shapes import Shapes
from ....schedule.constraints import Requests, tiles_of
from ....schedule.dimensions import by_contiguity, spread_dims
from ....schedule.powers import power_of_two_below
from ....targets.cpu import CpuTarget
from .cost import cycles
from .owners import with_owners
from .plan import CpuPlan
from .tiles import with_tiles

_WIDEST = 16  # elements: a full vector of bytes would be several once they are widened


def make_cpu_plan(
    program: Program, shapes: Shapes, requests: Requests, staging: Mapping[Buffer, bool], target: CpuTarget
) -> CpuPlan:
    workload = Workload(program, shapes.sizes)
    spread = spread_dims(workload, shapes, requests)
    vector_shapes = tiles_of(requests.vector_shapes)
    asked = [dim for dim, shape in vector_shapes.items() if shape > 1]
    width = _native_width(program, workload, target)
    width = min([width, *(power_of_two_below(vector_shapes[dim]) for dim in asked)])
    stepped = [loop.body.dim or "" for loop in workload.loops if loop.step]
    draft = CpuPlan(
        target=target,
        shapes=shapes,
        width=width,
        vector_dims=(),
        grid=(),
        steps={},
        resident=frozenset(),
        staging=staging,
        segmented=without(workload.segmented, asked),
        loosely_stepped=without(workload.looped, [*requests.steps, *stepped]),
    )

    def best(draft: CpuPlan, order: list[Dim], places: int) -> CpuPlan:
        def plan_with(order: Sequence[Dim]) -> CpuPlan:
            return with_tiles(replace(draft, vector_dims=tuple(order)), workload, requests, spread)

        for place in range(min(places, len(order))):
            candidates = [dim for dim in order[place:] if dim in asked] or order[place:]
            orders = [[*order[:place], dim, *without(order[place:], (dim,))] for dim in candidates]
            order = min(orders, key=lambda order: cycles(plan_with(order), workload))
        return plan_with(order)

    order = [d for d in by_contiguity(workload, shapes) if shapes.sizes[d] > 1 and vector_shapes.get(d) != 1]
    order = [*without(order, draft.segmented)]
    # Few kernels have nests that lack both of the first two dimensions, so the search stops there.
    plans, mmas = [best(draft, [*without(order, workload.summed_in_order)], 2)], workload.mmas
    # Where products contract one another's results, any one order makes some of them sum across vectors.
    if len(mmas) > 1 and any(all(plans[0].vector_dim_of(op) in x.dims for x in op.inputs) for op in mmas):
        plans.append(best(replace(draft, outer_products=True), order, 3))
    return with_owners(min(plans, key=lambda plan: cycles(plan, workload)), workload, crowds(program))


def _native_width(program: Program, workload: Workload, target: CpuTarget) -> int:
    """As many elements as a vector holds of the widest type that is moved or accumulated."""
    dtypes = [buffer.dtype for buffer in program.buffers() if buffer.dims]
    floats = [site.op.dtype for site in workload.sites if site.op.dims and site.op.dtype.is_floating_point]
    dtypes += (op.dtype for op in workload.mmas)
    # Beside floats, 64-bit integers are mostly labels and lengths, which are few.
    widest = max((computed_in(dtype).itemsize for dtype in floats or dtypes), default=4)
    return min(target.vector_bytes // widest, _WIDEST)
