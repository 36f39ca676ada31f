"""Chooses each dimension's fixed digits and its tile: one way for products, one for the rest."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...ir.core import without
from ...ir.launch import ceil_div
from ...ir.layout import Digit, Dim, Layout, Owner
from ...ir.shapes import Shapes
from ...ops.mma import Mma, own_dims
from ...targets.gpu import GpuTarget
from ..workload import Workload
from .plan import matrix_instruction
from .threads import Claims, thread_bits

_TRANSPOSED_TILE = 32
_SERIAL_STEP = 64


@dataclass(frozen=True)
class Givens:
    target: GpuTarget
    shapes: Shapes
    workload: Workload
    spread: Sequence[Dim]
    order: Sequence[Dim]
    """The most contiguous in memory first."""
    width: int
    tiles: Mapping[Dim, int]
    """The workgroup tiles and steps that the user set."""
    wave_counts: Mapping[Dim, int]
    """Empty unless the user set some."""
    scalar_dims: frozenset[Dim]

    @property
    def usual_waves(self) -> int:
        lanes = self.target.threads_per_wave
        return min(max(4, 64 // lanes), self.target.most_threads // lanes)

    def extent(self, dim: Dim) -> int:
        return min(self.shapes.sizes[dim], self.tiles.get(dim, self.shapes.sizes[dim]))


class Arrangement(NamedTuple):
    bits: tuple[Digit, ...]
    fixed: Layout
    roles: dict[Dim, str]
    tiles: dict[Dim, int]
    """Workgroup tiles and steps. A spread dimension that is left out has a tile of 1."""


def arrange(givens: Givens) -> Arrangement:
    instruction = next(
        filter(None, (matrix_instruction(givens.target, op) for op in givens.workload.mmas)), None
    )
    fragment = instruction.c if instruction else _scalar_fragment(givens)
    roles = _roles(givens, fragment)
    return _for_products(givens, roles, fragment, instruction is not None) if roles else _for_streams(givens)


def _scalar_fragment(givens: Givens) -> Layout:
    """Without a matrix instruction, a wave is a near-square grid of lanes doing an outer product."""
    lanes = givens.target.threads_per_wave
    columns = 1 << lanes.bit_length() // 2
    n = [Digit(Owner.LANE, columns), Digit(Owner.ELEMENT, min(givens.width, 4))]
    return Layout.of({"m": [Digit(Owner.LANE, lanes // columns, columns)], "n": n})


def _roles(givens: Givens, fragment: Layout) -> dict[Dim, str]:
    """The dimension that is reduced next, or else the contiguous one, lies along a lane's elements."""
    inner = fragment.vector_dim or "n"
    other = {"m": "n", "n": "m"}
    roles: dict[Dim, str] = {}
    for op in givens.workload.mmas:
        pair = [_longest_own(givens, op, operand) for operand in range(2)]
        dims = sorted(
            filter(None, pair), key=lambda d: (d not in roles, d in givens.spread, givens.order.index(d))
        )
        if len(dims) == 2:
            roles.setdefault(dims[1], other[roles.setdefault(dims[0], inner)])
    return roles


def _longest_own(givens: Givens, op: Mma, operand: int) -> Dim | None:
    dims = [dim for dim in own_dims(op, op.operands[operand]) if givens.extent(dim) > 1]
    return max(without(dims, tuple(givens.scalar_dims)), key=givens.extent, default=None)


def _for_products(givens: Givens, roles: dict[Dim, str], fragment: Layout, uses_matrix: bool) -> Arrangement:
    lanes = givens.target.threads_per_wave
    owners = [dim for dim in roles if dim in givens.spread] or list(roles)
    # Waves and copies go to whichever side is shorter, since square tiles reuse the most.
    extents = {role: max((givens.extent(d) for d in owners if roles[d] == role), default=0) for role in "mn"}
    sides = {role: fragment.extent(role) for role in "mn"}

    def grow() -> str | None:
        role = min(
            (role for role in "mn" if sides[role] < extents[role]), key=sides.__getitem__, default=None
        )
        if role is not None:
            sides[role] *= 2
        return role

    if givens.wave_counts:
        waves = _wave_digits(givens.wave_counts, lanes)
        bits = thread_bits(lanes, givens.wave_counts.values())
    else:
        grown = [grow() for _ in range(givens.usual_waves.bit_length() - 1)]
        counts = {role: 1 << grown.count(role) for role in "mn"}
        by_role = _wave_digits(counts, lanes)
        waves, bits = {dim: by_role[role] for dim, role in roles.items()}, thread_bits(lanes, counts.values())
    threads = math.prod(bit.radix for bit in bits)
    accumulators = 64 if uses_matrix else 32 if givens.width > 1 else 16
    # Beside a dimension that is not spread, the result is only one of several values in registers.
    while all(extents.values()) and 2 * math.prod(sides.values()) <= accumulators * threads and grow():
        pass

    digits = {
        dim: [*waves.get(dim, ()), *(fragment.along(roles[dim]) if dim in roles else ())]
        for dim in (*roles, *waves)
    }
    tiles = {dim: sides[role] for dim, role in roles.items() if dim in givens.spread}
    for dim in without(givens.workload.contracted + givens.workload.looped, givens.spread):
        tiles[dim] = _product_step(givens, dim, roles, uses_matrix)
    return Arrangement(bits, Layout.of(digits), roles, tiles)


def _product_step(givens: Givens, dim: Dim, roles: Mapping[Dim, str], uses_matrix: bool) -> int:
    if dim in roles:
        return _SERIAL_STEP if uses_matrix else _SERIAL_STEP // 2
    products = [op for op in givens.workload.mmas if dim in op.contracted]
    if not products:
        return 16 * _SERIAL_STEP
    instruction = matrix_instruction(givens.target, products[0])
    return max(32, instruction.a.extent("k")) if instruction else 16


def _wave_digits(counts: Mapping[str, int], lanes: int) -> dict[str, list[Digit]]:
    digits, stride = {}, lanes
    for name, count in counts.items():
        digits[name] = [Digit(Owner.WAVE, count, stride)]
        stride *= count
    return digits


def _for_streams(givens: Givens) -> Arrangement:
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
        extents |= {dim: min(extents[dim], _TRANSPOSED_TILE) for dim in square if dim not in givens.tiles}

    busy = ceil_div(math.prod(extents.values()), lanes * givens.width)
    counts = list(givens.wave_counts.values()) or [
        min(givens.usual_waves, 1 << max(busy.bit_length() - 1, 0))
    ]
    claims = Claims(thread_bits(lanes, counts))
    # Beside a spread lead, waves share the reduction; beside a reduced one, they take a row each.
    lead = dims[0] if dims and dims[0] not in givens.scalar_dims else None
    others = sorted(
        without(dims, (lead or "",)), key=lambda dim: (dim in givens.spread) == (lead in givens.spread)
    )
    if lead is not None:
        claims.vectorize(lead, extents[lead], givens.width)
    for dim in filter(None, (lead, *others)):
        if dim not in givens.scalar_dims:
            claims.cover(dim, extents[dim], [Owner.LANE])
    for dim, digits in _wave_digits(givens.wave_counts, lanes).items():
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
        tiles[dim] = max(_SERIAL_STEP, 4 * claims.extent(dim))
    return Arrangement(tuple(claims.bits), claims.layout(), {}, tiles)
