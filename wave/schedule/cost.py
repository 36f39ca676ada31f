"""A rough count of cycles, good for comparing two plans of one kernel and for nothing finer."""

from __future__ import annotations

import math

from ..ir.core import Buffer, without
from ..ir.launch import ceil_div
from ..ir.layout import Dim
from ..ops.mma import Mma
from ..ops.reduce import Contraction
from .plan import Plan
from .workload import Site, Workload

_INSTRUCTION = 0.5
_HORIZONTAL_STEP = 8.0
_TRANSPOSED_ELEMENT = 0.5
_GATHERED_ELEMENT = 1.0
_DOT_PRODUCT_PENALTY = 1.2  # it loads more for each multiply than an outer product does


def cycles(plan: Plan, workload: Workload) -> float:
    return sum(_site_cycles(plan, site) for site in workload.sites if site.instructions)


def _site_cycles(plan: Plan, site: Site) -> float:
    op, sizes, space = site.op, plan.shapes.sizes, site.space
    tiles = plan.waves | {dim: plan.steps[dim] for dim in site.looped}
    # An op that lacks a tiled dimension is repeated for each of its tiles.
    repeats = math.prod(ceil_div(sizes[dim], tiles[dim]) for dim in without(list(tiles), space))
    points = repeats * math.prod(sizes[dim] for dim in space)
    vector_dim = plan.vector_dim(space)
    if vector_dim is None:
        return float(points * site.instructions * _INSTRUCTION)
    extent = max(1, min(sizes[vector_dim], tiles.get(vector_dim, sizes[vector_dim])))
    total = points * site.instructions * _INSTRUCTION * ceil_div(extent, plan.width) / extent
    if isinstance(op, Contraction) and vector_dim in op.contracted:
        total = (
            total * (_DOT_PRODUCT_PENALTY if isinstance(op, Mma) else 1) + points / extent * _HORIZONTAL_STEP
        )
    buffer = op.reads or op.writes
    if buffer is not None:
        total += points * _strided_element(plan, buffer, vector_dim)
    return float(total)


def _strided_element(plan: Plan, buffer: Buffer, vector_dim: Dim) -> float:
    unit_dim = plan.shapes.unit_dim(buffer)
    if unit_dim == vector_dim:
        return 0
    return _GATHERED_ELEMENT if unit_dim is None or unit_dim in plan.resident else _TRANSPOSED_ELEMENT
