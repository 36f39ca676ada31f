"""A rough count of cycles, good for comparing two plans of one kernel and for nothing finer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ....analysis.footprint import footprint
from ....analysis.sites import Site, sites
from ....analysis.workload import Workload
from ....ir.core import Op, Program, without
from ....ir.launch import ceil_div, round_up
from ....ir.layout import Dim
from ....ops.memory import Read, Write
from ....ops.mma import Mma, own_dims
from ....ops.reduce import Contraction
from .plan import FEW_ROWS, CpuPlan
from .register_tiles import contraction_tile, sliding_window

# In cycles.
_INSTRUCTION = 0.5  # two vector units
_HORIZONTAL_STEP = 8.0  # summing across a vector: a chain of shuffles and additions
_TRANSPOSED_ELEMENT = 0.5  # its share of a square's shuffles
_TURNED_ELEMENT = 0.75  # the same, between two places in scratch
_GATHERED_ELEMENT = 1.0  # a load of its own
_LOAD_BESIDE_FMA = 0.2  # of an instruction: loads have units of their own, but share the front end
# Dot products of many rows with many are not blocked for L1. And of several sizes that come with the
# call and multiply, such as an image's, each is too short to fill a register tile.
_HINDERED = 1.3


def cycles(plan: CpuPlan, workload: Workload) -> float:
    factors = {operand for op in workload.mmas for operand in op.operands}
    return sum(_site_cycles(plan, site, site.op in factors) for site in workload.sites if site.instructions)


def work_terms(program: Program, plan: CpuPlan) -> list[tuple[float, tuple[Dim, ...]]]:
    """Cycles per point of each iteration space, from which a launch estimates its own length."""
    terms: defaultdict[tuple[Dim, ...], float] = defaultdict(float)
    for site in sites(program.body):
        repeats = {dim: step for dim, step in site.steps.items() if dim not in site.space}
        terms[(*site.space, *repeats)] += site.instructions / plan.width / math.prod(repeats.values())
    return [(cost, space) for space, cost in terms.items() if cost]


def _site_cycles(plan: CpuPlan, site: Site, is_factor: bool) -> float:
    op, sizes, space = site.op, plan.shapes.sizes, site.space
    steps = {dim: plan.steps[dim] for dim in site.looped} | site.steps
    tiles, extents = plan.waves | steps, plan.extents(steps)
    # An op that lacks a tiled dimension is repeated for each of its tiles.
    repeats = math.prod(ceil_div(sizes[dim], tiles[dim]) for dim in without(list(tiles), space))
    points = repeats * math.prod(sizes[dim] for dim in space)
    vector_dim = plan.vector_dim_of(op) if isinstance(op, Mma) else plan.vector_dim(space)
    memory = footprint(op, plan.shapes) if isinstance(op, Read | Write) else None
    instructions: float = site.instructions
    if isinstance(op, Mma):
        instructions = _per_multiply_add(plan, op, extents)
    elif is_factor and memory is not None:
        instructions = 0  # the product's own loads are counted
    if vector_dim is None:
        return float(points * instructions * _INSTRUCTION)
    extent = max(1, extents[vector_dim])
    vectors = ceil_div(extent, plan.width) / extent
    if isinstance(op, Mma) and vector_dim in op.dims:
        # A narrower register tile at the edge waits for its loads, and saves only half of what it leaves out.
        size, panel = max(1, sizes[vector_dim]), contraction_tile(plan, op, extents)[vector_dim]
        vectors = max(vectors, (round_up(size, plan.width) + round_up(size, panel)) / 2 / plan.width / size)
    per_point = instructions * _INSTRUCTION * vectors
    if isinstance(op, Contraction) and vector_dim in op.contracted:
        per_point += _HORIZONTAL_STEP / max(1, math.prod(extents[dim] for dim in op.contracted))
    if isinstance(op, Mma):
        turned = (x for x in op.inputs if plan.is_turned(op, x))
        per_point += sum(_TURNED_ELEMENT / _uses(site, x, plan, extents) for x in turned)
    if memory is not None and not plan.table_size(op, vector_dim):
        per_point += _strided_element(plan, memory.unit_dim, vector_dim)
    return float(points * per_point)


def _uses(site: Site, factor: Op, plan: CpuPlan, extents: Mapping[Dim, int]) -> int:
    """Of each element of a packed factor. One without the innermost loop's dimension is packed before it."""
    whole = {dim: plan.shapes.sizes[dim] for dim in site.looped[-1:]}
    return max(1, math.prod(whole.get(dim, extents[dim]) for dim in without(site.space, factor.dims)))


def _per_multiply_add(plan: CpuPlan, op: Mma, extents: Mapping[Dim, int]) -> float:
    """A register tile that uses each loaded value only a few times is bound by its loads."""
    tile, vector_dim = contraction_tile(plan, op, extents), plan.vector_dim_of(op)

    def pieces(dims: Sequence[Dim]) -> int:
        return math.prod(tile[dim] // (plan.width if dim == vector_dim else 1) for dim in dims)

    loads = sum(pieces(operand.dims) for operand in op.operands) / pieces(op.space)
    if window := sliding_window(plan, op):
        loads *= window.span(tile.__getitem__) / (tile[window.fine] * tile[window.coarse])
    groups = [own_dims(op, operand) for operand in op.operands]
    if vector_dim in op.contracted:
        is_hindered = all(math.prod(extents[dim] for dim in group) >= FEW_ROWS for group in groups)
    else:
        large = [dim for dim, largest in plan.shapes.dynamic.items() if largest > FEW_ROWS]
        unsure = ([dim for dim in group if dim in large] for group in groups)
        is_hindered = any(vector_dim in dims and len(dims) > 1 for dims in unsure)
    return (max(1, loads) + _LOAD_BESIDE_FMA * loads) * (_HINDERED if is_hindered else 1)


def _strided_element(plan: CpuPlan, unit_dim: Dim | None, vector_dim: Dim) -> float:
    if unit_dim == vector_dim:
        return 0
    return _GATHERED_ELEMENT if unit_dim is None or unit_dim in plan.resident else _TRANSPOSED_ELEMENT
