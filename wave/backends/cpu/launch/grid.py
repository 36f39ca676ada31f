"""Divides a launch among workgroups, now that its sizes and the thread count are known."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ....ir.launch import Interface, ceil_div, round_up
from ....ir.layout import Dim

_WORTH_A_TEAM = 20_000  # cycles; waking the other threads costs about half of this
_WORTH_A_WORKGROUP = 20_000  # cycles; drawing one, and packing its operands again, must be small beside this
_WORKGROUPS_PER_THREAD = 32  # so that the last to finish keeps the others waiting only briefly
_EVEN_ENOUGH = 0.9  # the share of the threads' time that is used, if all workgroups take as long


class Grid(NamedTuple):
    tiles: dict[Dim, int]
    workgroups: int
    workers: int


def divide(interface: Interface, sizes: Mapping[Dim, int], threads: int) -> Grid:
    cycles = sum(cost * math.prod(sizes[dim] for dim in space) for cost, space in interface.work)
    threads = threads if cycles >= _WORTH_A_TEAM else 1
    tiles = {s.dim: s.workgroup or round_up(sizes[s.dim], s.granule) for s in interface.grid}
    free = [spread for spread in interface.grid if spread.workgroup is None]

    def count() -> int:
        return math.prod(ceil_div(sizes[dim], tile) for dim, tile in tiles.items())

    if threads > 1:
        # Cutting between waves costs nothing.
        each = 1 if interface.has_bins else _WORKGROUPS_PER_THREAD
        wanted = max(threads, min(threads * each, int(cycles // _WORTH_A_WORKGROUP)))
        for dim, wave, _, _ in free:
            parts = ceil_div(wanted, count())
            tiles[dim] = round_up(ceil_div(sizes[dim], parts), wave)
        # Cutting through a wave's tile costs reuse, so that is done only to give each thread its share.
        while count() < _EVEN_ENOUGH * round_up(count(), threads):
            divisible = [spread for spread in free if tiles[spread.dim] > spread.granule]
            if not divisible:
                break
            dim, _, granule, _ = max(divisible, key=lambda spread: min(tiles[spread.dim], sizes[spread.dim]))
            smaller = round_up(ceil_div(sizes[dim], ceil_div(sizes[dim], tiles[dim]) + 1), granule)
            tiles[dim] = min(smaller, tiles[dim] - granule)
    # OpenMP ends the threads that a smaller team leaves over, so it is one thread or all.
    return Grid(tiles, count(), threads if count() > 1 else 1)
