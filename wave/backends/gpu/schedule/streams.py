"""The arrangement of a kernel with no matrix product, which memory limits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ....analysis.windows import Window, sliding_windows
from ....ir.core import without
from ....ir.launch import ceil_div
from ....ir.layout import Dim, Owner
from ....ir.shapes import LONGEST_HELD_ROW
from ....ops.memory import Sorted
from ....schedule.powers import power_of_two_above, power_of_two_below
from .arrangement import SERIAL_STEP, Arrangement, Problem, wave_digits
from .threads import ThreadAllocation, thread_bits

_HELD_BY_A_THREAD = 32  # elements of a row: more would lower occupancy
_TRANSPOSED_TILE = 32  # the least side of a square whose rows and columns both fill cache lines
_VECTORS_IN_A_LINE = 8  # of 128 bytes
_SHORT_ROW = 8  # vectors for each lane: one wave takes such a row alone, and needs no barrier
_FEW_TERMS = 8  # for each result: one thread adds them up sooner than waves could meet
_WINDOW_TERMS = 1 << 10  # the same for a window, whose elements the neighbouring threads read too
_MOST_SORTING_WAVES = 16  # more leave each too few registers
_WORKGROUPS_TO_SPARE = 16  # for each processor: half as many still fill it
_COPIES_IN_A_STEP = 4  # loads that a thread has under way


def arrange_streams(problem: Problem) -> Arrangement:
    """Lanes run along the contiguous dimension of the largest iteration space."""
    workload, lanes = problem.workload, problem.target.threads_per_wave
    spaces = [site.space for site in workload.sites if site.op.has_effect or site.op in workload.contractions]
    space = [dim for dim in max(spaces, key=workload.points, default=()) if problem.shapes.sizes[dim] > 1]
    extents = {dim: problem.extent(dim) for dim in space} | _segments(problem, space)
    terms = math.prod(extents[dim] for dim in space if dim not in problem.spread)
    windows = _windows_of_one_thread(problem, space, terms)
    sorts = any(isinstance(site.op, Sorted) for site in workload.sites)
    dims = _in_order_of_threads(problem, space, windows, sorts)
    memories = workload.footprints(problem.shapes)
    crossing = {memory.unit_dim for memory in memories if set(dims[:1]) <= set(memory.dims)}
    square = [dim for dim in dims if dim in crossing and dim in problem.spread]
    if len(square) > 1:
        side = max(_TRANSPOSED_TILE, _VECTORS_IN_A_LINE * problem.width)
        extents |= {dim: min(extents[dim], side) for dim in square if dim not in problem.tiles}

    lead = dims[0] if dims and dims[0] not in problem.scalar_dims else None
    busy = ceil_div(math.prod(extents.values()), lanes * problem.width)
    waves = min(problem.usual_waves, power_of_two_below(busy))
    # A row that the kernel passes over again stays in registers, in as many waves as that takes.
    held = (
        problem.shapes.largest(lead)
        if lead and lead in workload.revisited and lead not in problem.tiles
        else 0
    )
    needed = power_of_two_above(ceil_div(held, lanes * _HELD_BY_A_THREAD))
    if not held or held > LONGEST_HELD_ROW or needed * lanes > problem.target.most_threads:
        held = needed = 0
    if lead in workload.scanned and lead in workload.looped:
        # A row's tile is scanned by one wave, so any more would only repeat it.
        waves = min(waves, power_of_two_below(math.prod(extents[dim] for dim in dims[1:])))
    if lead and sorts:
        waves = max(waves, _waves_for_few_rows(problem, lead))
    counts = list(problem.wave_counts.values()) or [max(waves, needed)]
    threads = ThreadAllocation(thread_bits(lanes, counts))
    # Beside a spread lead, waves share a long reduction; otherwise they take a row each.
    takes_results = lead not in problem.spread or terms <= _FEW_TERMS or bool(windows)
    others = sorted(without(dims, (lead or "",)), key=lambda dim: (dim in problem.spread) != takes_results)
    if lead is not None:
        threads.vectorize(lead, extents[lead], problem.width)
    for dim in filter(None, (lead, *others)):
        if dim not in problem.scalar_dims:
            threads.cover(dim, extents[dim], [Owner.LANE])
    for dim, digits in wave_digits(problem.wave_counts, lanes).items():
        threads.assign(dim, digits)
    short_row = (
        lead is not None and lead not in problem.spread and extents[lead] <= _SHORT_ROW * threads.extent(lead)
    )
    for dim in filter(
        None,
        (*others, lead) if not takes_results or short_row or lead in workload.scanned else (lead, *others),
    ):
        threads.cover(dim, extents[dim], [Owner.WAVE])

    tiles = {dim: threads.extent(dim) for dim in threads.digits if dim in problem.spread}
    tiles |= {dim: extents[dim] for dim in square if len(square) > 1}
    if windows and (rows := windows[-1].coarse) != lead:
        tiles[rows] = tiles.get(rows, 1) * _COPIES_IN_A_STEP  # they share the weights
    for dim in without(problem.spread, (lead or "", *problem.tiles)):
        tiles[dim] = _tile_that_shares_reductions(problem, dim, tiles)
    for dim in without(workload.contracted + workload.looped, problem.spread):
        tiles[dim] = max(SERIAL_STEP, _COPIES_IN_A_STEP * threads.extent(dim), held * (dim == lead))
    return Arrangement(tuple(threads.bits), threads.layout(), {}, tiles)


def _in_order_of_threads(
    problem: Problem, space: Sequence[Dim], windows: Sequence[Window], sorts: bool
) -> list[Dim]:
    """The dimensions that are contiguous somewhere, and then the others as they lie in the result."""
    spread, rows = problem.spread, {x.unit_dim for x in problem.workload.footprints(problem.shapes)}

    def rank(dim: Dim) -> tuple[bool, bool, bool, int]:
        is_outer = dim in spread and dim not in rows
        # A workgroup sorts all its rows by itself, so it takes few, however they lie in memory.
        place = -spread.index(dim) if is_outer else problem.order.index(dim)
        return dim in problem.scalar_dims, sorts and dim in spread, is_outer, place

    if not windows:
        return sorted(space, key=rank)
    # A thread folds whole windows, and takes neighbours along the last, unless its vectors do.
    first, *rest = sorted((dim for dim in space if dim in spread), key=rank)
    return [first, *sorted(rest, key=lambda dim: dim == windows[-1].coarse)]


def _segments(problem: Problem, space: Sequence[Dim]) -> dict[Dim, int]:
    """The extents for a workgroup that takes one segment, of about the mean length."""
    workload, sizes, extents = problem.workload, problem.shapes.sizes, dict[Dim, int]()
    for loop in workload.loops:
        rows = [dim for dim in loop.bound_dims if dim in workload.segmented and dim in problem.spread]
        dim = loop.body.dim or ""
        if rows and not problem.tiles.keys() & {dim, *rows}:
            extents |= dict.fromkeys(rows, 1) | {
                dim: ceil_div(sizes[dim], max(workload.points(tuple(rows)), 1))
            }
    return {dim: extent for dim, extent in extents.items() if dim in space}


def _windows_of_one_thread(problem: Problem, space: Sequence[Dim], terms: int) -> list[Window]:
    """The kernel's sliding windows, if there are results enough for each thread to fold its own."""
    target, contractions = problem.target, problem.workload.contractions
    threads = _WORKGROUPS_TO_SPARE * target.processors * target.threads_per_wave
    if terms > _WINDOW_TERMS or problem.workgroups({}) < threads:
        return []
    found = (window for op in contractions for window in sliding_windows(op, problem.shapes))
    return [window for window in found if window.coarse in problem.spread and window.coarse in space]


def _waves_for_few_rows(problem: Problem, lead: Dim) -> int:
    """A row that is sorted stays in one workgroup, which may then have a processor to itself."""

    target, rows = problem.target, max(problem.workgroups({}), 1)
    most = min(_MOST_SORTING_WAVES, target.most_threads // target.threads_per_wave)
    useful = problem.shapes.sizes[lead] // (target.threads_per_wave * 2)
    return power_of_two_below(min(most, useful, most * target.processors // rows))


def _tile_that_shares_reductions(problem: Problem, dim: Dim, tiles: Mapping[Dim, int]) -> int:
    """Each tile of `dim` repeats the reductions that lack it, so it grows until they are a small part."""
    workload, sizes, tile = problem.workload, problem.shapes.sizes, tiles.get(dim, 1)
    repeated = sum(workload.points(op.space) for op in workload.contractions if dim not in op.space)
    row = max(
        (workload.points(without(x.space, (dim,))) for x in workload.sites if dim in x.space), default=0
    )
    workgroups = problem.workgroups(tiles)
    while tile * row < 2 * repeated and workgroups >= _WORKGROUPS_TO_SPARE * problem.target.processors:
        tile, workgroups = 2 * tile, workgroups // 2
    return min(tile, max(power_of_two_above(sizes[dim]), tiles.get(dim, 1)))
