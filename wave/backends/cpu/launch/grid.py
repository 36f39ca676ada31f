"""Divides a launch among workgroups, now that its sizes and the thread count are known."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from typing import NamedTuple

from ....ir.launch import Interface, Spread, ceil_div, round_up
from ....ir.layout import Dim

_WORTH_A_TEAM = 20_000  # cycles; waking the other threads costs about half of this
_WORTH_A_WORKGROUP = 20_000  # cycles; drawing one, and packing its operands again, must be small beside this
_WORKGROUPS_PER_THREAD = 32  # so that the last to finish keeps the others waiting only briefly
_EVEN, _EVEN_ENOUGH = 0.97, 0.92  # shares of the threads' time: not worth evening, and not worth a cut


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
        tiles = _balanced(tiles, free, sizes, threads)
    # OpenMP ends the threads that a smaller team leaves over, so it is one thread or all.
    return Grid(tiles, count(), threads if count() > 1 else 1)


def _balanced(
    tiles: dict[Dim, int], free: Sequence[Spread], sizes: Mapping[Dim, int], threads: int
) -> dict[Dim, int]:
    """Cutting through a wave's tile costs reuse, so that is done only to give each thread its share."""

    def used(tiles: Mapping[Dim, int]) -> float:
        return _share_used(tiles, sizes, threads)

    def cut(spread: Spread, more: int) -> int:
        dim = spread.dim
        return int(round_up(ceil_div(sizes[dim], ceil_div(sizes[dim], tiles[dim]) + more), spread.granule))

    if used(tiles) < _EVEN:
        tiles = max(tiles, tiles | {x.dim: cut(x, 0) for x in free}, key=used)
    while used(tiles) < _EVEN_ENOUGH:
        longest_first = sorted(free, key=lambda x: -min(tiles[x.dim], sizes[x.dim]))
        cuts = [
            {x.dim: min(cut(x, 1), tiles[x.dim] - x.granule)}
            for x in longest_first
            if tiles[x.dim] > x.granule
        ]
        if not cuts:
            break
        options = [tiles | x for x in cuts]
        tiles = next((x for x in options if used(x) >= _EVEN_ENOUGH), options[0])
    return tiles


def queue_ends(workgroups: int, workers: int) -> list[int]:
    """Each worker begins with the workgroups from one of these to the next."""
    return [ceil_div(i * workgroups, workers) for i in range(workers + 1)]


def _share_used(tiles: Mapping[Dim, int], sizes: Mapping[Dim, int], threads: int) -> float:
    """Of the threads' time, if each empties its own queue and then the next. The last tiles are shorter."""
    starts = {dim: range(0, sizes[dim], max(tile, 1)) for dim, tile in tiles.items()}
    if not 0 < math.prod(map(len, starts.values())) < threads / (1 - _EVEN):
        return 1
    extents = ([min(tiles[dim], sizes[dim] - x) for x in own] for dim, own in starts.items())
    works = [*map(math.prod, product(*extents))]
    queues = [deque(works[begin:end]) for begin, end in pairwise(queue_ends(len(works), threads))]
    busy = [(0, worker) for worker in range(threads)]
    for _ in works:
        time, worker = busy[0]
        queue = next(filter(None, (queues[(worker + i) % threads] for i in range(threads))))
        heapq.heapreplace(busy, (time + queue.popleft(), worker))
    return sum(works) / threads / max(busy)[0]
