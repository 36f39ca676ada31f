"""The arrangement of a kernel with no matrix product, which memory limits."""

from __future__ import annotations

import math

from ...ir.core import without
from ...ir.launch import ceil_div
from ...ir.layout import Owner
from ..powers import power_of_two_above, power_of_two_below
from .arrangement import SERIAL_STEP, Arrangement, Givens, wave_digits
from .threads import Claims, thread_bits

LONGEST_HELD_ROW = 1 << 15
_HELD_BY_A_THREAD = 32
_TRANSPOSED_TILE = 32
_VECTORS_IN_A_LINE = 8


def arrange_streams(givens: Givens) -> Arrangement:
    """Lanes run along the contiguous dimension of the largest iteration space."""
    workload, lanes = givens.workload, givens.target.threads_per_wave
    spaces = [site.space for site in workload.sites if site.op.has_effect or site.op in workload.contractions]
    space = [dim for dim in max(spaces, key=workload.points, default=()) if givens.shapes.sizes[dim] > 1]
    extents = {dim: givens.extent(dim) for dim in space}
    dims = sorted(space, key=lambda dim: (dim in givens.scalar_dims, givens.order.index(dim)))
    memories = workload.footprints(givens.shapes)
    crossing = {memory.unit_dim for memory in memories if set(dims[:1]) <= set(memory.dims)}
    square = [dim for dim in dims if dim in crossing and dim in givens.spread]
    if len(square) > 1:
        side = max(_TRANSPOSED_TILE, _VECTORS_IN_A_LINE * givens.width)
        extents |= {dim: min(extents[dim], side) for dim in square if dim not in givens.tiles}

    lead = dims[0] if dims and dims[0] not in givens.scalar_dims else None
    busy = ceil_div(math.prod(extents.values()), lanes * givens.width)
    waves = min(givens.usual_waves, power_of_two_below(busy))
    # A row that the kernel passes over again stays in registers, in as many waves as that takes.
    held = (
        givens.shapes.largest(lead) if lead and lead in workload.revisited and lead not in givens.tiles else 0
    )
    needed = power_of_two_above(ceil_div(held, lanes * _HELD_BY_A_THREAD))
    if not held or held > LONGEST_HELD_ROW or needed * lanes > givens.target.most_threads:
        held = needed = 0
    counts = list(givens.wave_counts.values()) or [max(waves, needed)]
    claims = Claims(thread_bits(lanes, counts))
    # Beside a spread lead, waves share the reduction; beside a reduced one, they take a row each.
    others = sorted(
        without(dims, (lead or "",)), key=lambda dim: (dim in givens.spread) == (lead in givens.spread)
    )
    if lead is not None:
        claims.vectorize(lead, extents[lead], givens.width)
    for dim in filter(None, (lead, *others)):
        if dim not in givens.scalar_dims:
            claims.cover(dim, extents[dim], [Owner.LANE])
    for dim, digits in wave_digits(givens.wave_counts, lanes).items():
        claims.claim(dim, digits)
    shares_work = (
        lead is not None and lead in givens.spread and any(dim not in givens.spread for dim in others)
    )
    short_row = lead is not None and lead not in givens.spread and extents[lead] <= 8 * claims.extent(lead)
    for dim in filter(
        None, (*others, lead) if shares_work or short_row or lead in workload.scanned else (lead, *others)
    ):
        claims.cover(dim, extents[dim], [Owner.WAVE])

    tiles = {dim: claims.extent(dim) for dim in claims.digits if dim in givens.spread}
    tiles |= {dim: extents[dim] for dim in square if len(square) > 1}
    for dim in without(workload.contracted + workload.looped, givens.spread):
        tiles[dim] = max(SERIAL_STEP, 4 * claims.extent(dim), held * (dim == lead))
    return Arrangement(tuple(claims.bits), claims.layout(), {}, tiles)
