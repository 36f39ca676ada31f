"""Makes a GPU's plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ....analysis.workload import Workload
from ....errors import WaveError
from ....ir.core import Buffer, Program, without
from ....ir.dtypes import NAMES, i1
from ....ir.launch import Spread, round_up
from ....ir.layout import Dim
from ....ir.shapes import Shapes
from ....ops.memory import Read, Write
from ....schedule.constraints import Requests, tiles_of
from ....schedule.dimensions import by_contiguity, spread_dims
from ....schedule.powers import power_of_two_below
from ....targets.gpu import GpuTarget
from .arrangement import Arrangement, Problem
from .order import Order
from .plan import GpuPlan
from .products import arrange_products
from .streams import arrange_streams

_MOST_COPIES_WITHOUT_THREADS = (
    4  # along a resident dimension that no threads share: each multiplies registers
)
_WIDEST_VECTOR = 8  # elements: narrow ones are widened to compute, and 16 would take too many registers
_REGISTER_GRANULE = 64  # so that NVIDIA's 255 registers count as 256


def make_gpu_plan(
    program: Program,
    shapes: Shapes,
    requests: Requests,
    staging: Mapping[Buffer, bool],
    target: GpuTarget,
    rearrange: Callable[[Problem, Arrangement], Arrangement] = lambda _, usual: usual,
) -> GpuPlan:
    workload = Workload(program, shapes.sizes)
    _check_dtypes(workload, target)
    spread = spread_dims(workload, shapes, requests)
    vector_shapes, waves = tiles_of(requests.vector_shapes), tiles_of(requests.waves)
    asked = (
        {dim: tile for dim, tile in waves.items() if dim in spread}
        | tiles_of(requests.workgroups)
        | tiles_of(requests.steps)
    )
    asked |= {loop.body.dim: loop.step for loop in workload.loops if loop.body.dim and loop.step}
    wave_counts = {dim: max(1, asked[dim] // wave) for dim, wave in waves.items() if dim in asked}
    _check_threads(wave_counts, requests, target)
    order = sorted(by_contiguity(workload, shapes), key=lambda dim: vector_shapes.get(dim, 0) <= 1)
    # What has one element for each row, such as an index or a statistic, is not read by vectors.
    along = [x.buffer for x in workload.footprints(shapes) if order[:1] and order[0] in x.dims]
    widest = max((x.dtype.itemsize for x in (not workload.mmas and along) or program.buffers()), default=4)
    width = max(1, target.vector_bytes // widest)
    width = min(
        [width, _WIDEST_VECTOR, *(power_of_two_below(shape) for shape in vector_shapes.values() if shape > 1)]
    )
    asked_widths = (
        site.op.elements_per_thread for site in workload.sites if isinstance(site.op, Read | Write)
    )
    width = min(width, power_of_two_below(max(filter(None, asked_widths), default=width)))
    scalar_dims = frozenset(dim for dim, shape in vector_shapes.items() if shape == 1)
    wave_counts = {dim: count for dim, count in wave_counts.items() if shapes.sizes[dim] > 1}

    problem = Problem(
        target,
        shapes,
        workload,
        spread,
        order,
        width,
        asked,
        wave_counts,
        scalar_dims,
        requests.matrix_shapes,
    )
    bits, fixed, roles, tiles, instructions = rearrange(
        problem, arrange_products(problem) or arrange_streams(problem)
    )
    sides = sorted((dim for dim in spread if dim in roles), key=lambda dim: requests.axes.get(dim) != 0)
    tiles |= asked
    plan = GpuPlan(
        target=target,
        shapes=shapes,
        width=width,
        vector_dims=tuple(dim for dim in order if shapes.sizes[dim] > 1),
        grid=tuple(Spread(dim, *[tiles.get(dim, 1)] * 3) for dim in spread),
        steps={dim: tiles[dim] for dim in (*workload.looped, *workload.contracted)},
        resident=frozenset(),
        staging=staging,
        bits=bits,
        fixed=fixed,
        held_sizes={},
        roles=roles,
        scalar_dims=scalar_dims,
        sized_by_user=frozenset(asked.keys() - {loop.body.dim for loop in workload.loops if loop.step}),
        written=program.written(),
        instructions=instructions,
        order=Order(
            (sides[0], sides[1]) if len(sides) == 2 else None,
            target.chiplets if roles else 1,
            _lengthening(workload, sides),
        ),
        pipeline_depth=max(tiles_of(requests.stages).values(), default=None),
    )
    return _with_residents(plan, workload)


def _lengthening(workload: Workload, sides: Sequence[Dim]) -> tuple[Dim, ...]:
    """The sides along which only a loop's stop varies. As in causal attention, it usually grows."""
    loops = workload.loops
    return tuple(dim for dim in sides if any(dim in without(x.stop.dims, x.start.dims) for x in loops))


def _check_dtypes(workload: Workload, target: GpuTarget) -> None:
    for site in workload.sites:
        buffer = site.op.reads or site.op.writes
        dtype = buffer.dtype if buffer else site.op.dtype
        # Only in memory is a bool a byte.
        if dtype in target.lacks and (buffer or dtype != i1):
            raise WaveError(
                f"this {target.family} device has no {NAMES[dtype]}",
                'Use another dtype (f32 for a `float` scalar), or target="cpu".',
                site.op.location,
            )


def _check_threads(wave_counts: Mapping[Dim, int], requests: Requests, target: GpuTarget) -> None:
    waves, lanes = math.prod(wave_counts.values()), target.threads_per_wave
    if waves * lanes > target.most_threads:
        raise WaveError(
            f"the constraints ask for {waves} waves of {lanes} lanes, or {waves * lanes} threads, "
            f"but a workgroup on {target.name} has at most {target.most_threads}",
            "Use larger wave tiles or smaller workgroup tiles.",
            requests.waves[next(iter(wave_counts))].location,
        )


def _with_residents(plan: GpuPlan, workload: Workload) -> GpuPlan:
    """Every dimension with a bounded tile, less those that would make some value too large for registers."""
    fixed, most = (
        plan.fixed,
        round_up(plan.target.registers, _REGISTER_GRANULE) // (2 if plan.instructions else 4),
    )
    capacities = {dim: 1 for dim in plan.shapes.sizes if plan.shapes.largest(dim) == 1}
    for site in workload.sites:
        tiles = plan.waves | {
            loop.body.dim: loop.step or plan.steps[loop.body.dim] for loop in site.loops if loop.body.dim
        }
        for dim in site.space:
            largest = plan.shapes.largest(dim)
            capacities[dim] = max(capacities.get(dim, 0), min(largest, tiles.get(dim, largest)))
    sizes: dict[Dim, int] = {dim: round_up(n, fixed.extent(dim)) for dim, n in capacities.items() if n}

    def per_thread(dim: Dim) -> int:
        return sizes[dim] // fixed.select([dim]).threads

    def is_candidate(dim: Dim) -> bool:
        if fixed.along(dim):
            return bool(per_thread(dim) <= most)
        return sizes[dim] <= (_MOST_COPIES_WITHOUT_THREADS if dim in plan.waves else 1)

    resident = set(filter(is_candidate, sizes))
    for site in workload.sites:
        # Of a product, only the result is held whole.
        dims = [dim for dim in (site.op.dims if site.op in workload.mmas else site.space) if dim in resident]
        while replace(plan, resident=frozenset(dims)).holds(dims) and math.prod(map(per_thread, dims)) > most:
            dropped = max(
                dims, key=lambda dim: (per_thread(dim) > 1 and dim not in plan.waves, per_thread(dim))
            )
            resident.remove(dropped)
            dims.remove(dropped)
    return replace(plan, resident=frozenset(resident), held_sizes={dim: sizes[dim] for dim in resident})
