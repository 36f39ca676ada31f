"""Dividing a launch among threads."""

import math
from itertools import pairwise, product

import pytest

from wave_dsl.backends.cpu.launch.grid import divide, queue_ends
from wave_dsl.ir.launch import Interface, Spread

FREE = [Spread("M", 96, 24), Spread("N", 128, 64)]


def divided(grid, m, n, threads):
    interface = Interface([], frozenset(), {}, grid, 1, [], {}, work=[(1.0, ("M", "N"))])
    return divide(interface, {"M": m, "N": n}, threads)


def longest_share(tiles, m, n, threads):
    """Of the elements, if whichever thread is free takes its own next workgroup, or else a neighbour's."""
    corners = product(range(0, m, tiles["M"]), range(0, n, tiles["N"]))
    works = [min(tiles["M"], m - row) * min(tiles["N"], n - column) for row, column in corners]
    shares, queues = [0] * threads, [works[a:b] for a, b in pairwise(queue_ends(len(works), threads))]
    while any(queues):
        free = shares.index(min(shares))
        shares[free] += next(filter(None, queues[free:] + queues)).pop(0)
    return max(shares)


@pytest.mark.parametrize("threads", [2, 7, 64])
@pytest.mark.parametrize("m,n", [(1000, 1000), (1, 100_000), (5000, 65)])
def test_whole_granules_cover_the_sizes_and_keep_every_thread_busy(m, n, threads):
    tiles, workgroups, workers = divided(FREE, m, n, threads)
    assert tiles["M"] % 24 == tiles["N"] % 64 == 0
    assert workgroups == math.ceil(m / tiles["M"]) * math.ceil(n / tiles["N"])
    assert workers == threads
    finest = longest_share({"M": 24, "N": 64}, m, n, threads)
    assert longest_share(tiles, m, n, threads) <= max(m * n / threads / 0.9, finest)


@pytest.mark.parametrize("m,n", [(24, 192), (1000, 192), (100, 100), (200, 129), (157, 256)])
def test_two_tiles_of_unequal_size_do_not_count_as_even(m, n):
    tiles, *_ = divided([Spread("M", 1056, 6), Spread("N", 128, 32)], m * 10, n, 2)
    assert longest_share(tiles, m * 10, n, 2) <= m * 10 * n / 2 / 0.9


@pytest.mark.parametrize("size,threads", [(100, 8), (5000, 1)], ids=["little work", "one thread"])
def test_one_workgroup_does_it_all(size, threads):
    assert divided(FREE, size, size, threads)[1:] == (1, 1)


def test_a_tile_that_the_user_fixed_is_kept():
    assert divided([Spread("M", 10, 10, 500)], 1001, 1000, 8)[:2] == ({"M": 500}, 3)
