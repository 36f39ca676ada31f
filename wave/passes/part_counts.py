"""Whether a long reduction or scan is worth cutting, and into how many parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..analysis.merges import merges
from ..ir.core import Op, Program, without
from ..ir.launch import ceil_div
from ..ir.layout import Dim
from ..ir.shapes import Shapes
from ..ops.loop import Reduction
from ..ops.memory import Read
from ..ops.mma import Mma
from ..ops.scan import Scan
from ..schedule.plan import Plan
from ..schedule.powers import power_of_two_below

WORTH_A_LAUNCH = 1 << 18  # elements read: fewer take less time than a second launch
_WORTH_A_PART = 1 << 14  # elements read: fewer take less time than starting a workgroup
_PARTS_PER_PROCESSOR = 4  # so that the last part keeps the other processors waiting only briefly
_READS_PER_RESULT = 8  # partial results are written and read again, which must cost less than the reading
_MOST_REQUESTED_PARTS = 1024  # the next launch reduces them in one workgroup

# Where processors are slow, as a GPU's are:
_SLOW_WORTH_A_LAUNCH = 1 << 16  # elements read by one workgroup, where no product's tiles can shrink instead
_SLOW_WORTH_A_PART = 1 << 10  # elements read by a processor that would otherwise be idle
_LEAST_PER_PROCESSOR = 1.25  # workgroups, however many results that makes: some parts end early
_LIGHT_PER_PROCESSOR = 16  # workgroups of about one wave, of which a processor runs many at once
_FEW_RESULTS = 1 << 12  # of a light workgroup: 16 rows of attention's widest usual head
_MOST_SOFTMAX_RESULTS = 1 << 27  # in all the parts of the largest call that a version serves: 512 MiB of f32
_SCANNED_TILE = 1 << 11  # elements: a tile is scanned into shared memory, which many workgroups must share


class Count(NamedTuple):
    """How many parts, and what their lengths are multiples of."""

    number: int
    granule: int


def as_requested(size: int, tile: int | None) -> Count:
    tile = tile or _WORTH_A_PART
    return Count(min(max(ceil_div(size, tile), 1), _MOST_REQUESTED_PARTS), tile)


def for_reduction(
    first: Program, values: Sequence[Op], dim: Dim, plan: Plan, first_plan: Callable[[], Plan] | None
) -> Count | None:
    """`first` computes only the `values`, and `plan` is the whole program's.

    `first_plan` is given if processors are slow, so that none may be left idle.
    """
    shapes, is_slow = plan.shapes, first_plan is not None
    size, reads, results = shapes.sizes[dim], elements_read(first, dim, shapes), elements(values, shapes)
    workgroups, processors = plan.occupancy()
    workgroups = max(workgroups, 1)
    loop = next((op for op in first.body.ops if isinstance(op, Reduction) and op.body.dim == dim), None)
    is_light = results <= _FEW_RESULTS * workgroups
    if loop and not has_own_parts(loop, plan) and not is_light:
        return None  # the rows' ranges may all lie in one part, and the others would only add results
    # Parts also even out rows of different lengths. If their results are few, that pays on a full machine.
    is_uneven = is_slow and is_light and _has_uneven_rows(loop, plan)
    has_product = any(isinstance(op, Mma) for op in first.body.walk())
    worth = _SLOW_WORTH_A_LAUNCH if is_slow and not has_product else WORTH_A_LAUNCH
    if (workgroups >= processors and not is_uneven) or reads < worth * workgroups:
        return None
    is_softmax = bool(loop and any(merge.peak for merge in merges(loop) or ()))
    fastest = None
    if has_product and not (is_softmax or is_uneven):
        products = (op for op in first.body.walk() if isinstance(op, Mma) and dim in op.contracted)
        terms = max((math.prod(shapes.sizes[x] for x in op.contracted) for op in products), default=size)
        fastest = plan.parts_for_products(dim, terms, results)
    wanted = (_LIGHT_PER_PROCESSOR if is_uneven else _PARTS_PER_PROCESSOR) * processors // workgroups
    granule, least = 1 << (_WORTH_A_PART * workgroups * size // reads).bit_length(), 2
    if first_plan:
        own = first_plan()
        finest = max(1, own.tile_count)
        least = max(least, math.ceil(_LEAST_PER_PROCESSOR * processors / finest))
        if is_softmax:
            # Unlike a plain product, an online softmax gains less from larger tiles than more parts cost it.
            wanted, granule = wanted * workgroups // finest, max(granule, power_of_two_below(own.steps[dim]))
            largest = sum(math.prod(map(shapes.largest, x.dims)) for x in values)
            wanted = min(wanted, max(2, _MOST_SOFTMAX_RESULTS // max(largest, 1)))
        granule = min(
            granule, power_of_two_below(max(size // least, _SLOW_WORTH_A_PART * finest * size // reads))
        )
    number = min(wanted, ceil_div(size, granule), max(least, reads // (_READS_PER_RESULT * max(results, 1))))
    number = min(number, fastest or number)
    return Count(number, granule) if number > 1 else None


def for_scan(scan: Scan, plan: Plan) -> Count | None:
    """One wave scans a row's tile, which is a granule, so the parts are many and short."""
    size, extents = plan.shapes.sizes[scan.dim], plan.extents({})
    workgroups, processors = plan.occupancy()
    if not 0 < workgroups < processors or elements([scan], plan.shapes) < _SLOW_WORTH_A_LAUNCH * workgroups:
        return None
    rows = math.prod(extents[dim] for dim in without(scan.dims, [scan.dim]))
    longest = min(_SCANNED_TILE // rows, int(size * workgroups / (_LEAST_PER_PROCESSOR * processors)))
    granule = max(power_of_two_below(longest), _READS_PER_RESULT)
    number = min(_LIGHT_PER_PROCESSOR * processors // workgroups, ceil_div(size, granule))
    return Count(number, granule) if number > 1 else None


def has_own_parts(loop: Reduction, plan: Plan) -> bool:
    """Whether each row's own range can be divided. Rows that share a workgroup need the same parts."""
    extents = plan.extents({})
    return all(extents[row] == 1 for row in loop.bound_dims)


def _has_uneven_rows(loop: Reduction | None, plan: Plan) -> bool:
    return bool(loop and has_own_parts(loop, plan) and any(plan.shapes.sizes[x] > 1 for x in loop.bound_dims))


def elements_read(program: Program, dim: Dim, shapes: Shapes) -> int:
    return elements((op for op in program.body.walk() if isinstance(op, Read) and dim in op.dims), shapes)


def elements(values: Iterable[Op], shapes: Shapes) -> int:
    return sum(math.prod(shapes.sizes[dim] for dim in x.dims) for x in values)
