"""Dividing a launch among threads."""

import math

import pytest

from wave_dsl.backends.cpu.launch.grid import divide
from wave_dsl.ir.launch import Interface, Spread

FREE = [Spread("M", 96, 24), Spread("N", 128, 64)]


def divided(grid, m, n, threads):
    interface = Interface([], frozenset(), {}, grid, 1, [], {}, work=[(1.0, ("M", "N"))])
    return divide(interface, {"M": m, "N": n}, threads)


@pytest.mark.parametrize("threads", [2, 7, 64])
@pytest.mark.parametrize("m,n", [(1000, 1000), (1, 100_000), (5000, 65)])
def test_whole_granules_cover_the_sizes_and_keep_every_thread_busy(m, n, threads):
    tiles, workgroups, workers = divided(FREE, m, n, threads)
    assert tiles["M"] % 24 == tiles["N"] % 64 == 0
    assert workgroups == math.ceil(m / tiles["M"]) * math.ceil(n / tiles["N"])
    assert workers == threads
    assert workgroups >= 0.9 * threads * math.ceil(workgroups / threads)


@pytest.mark.parametrize("size,threads", [(100, 8), (5000, 1)], ids=["little work", "one thread"])
def test_one_workgroup_does_it_all(size, threads):
    assert divided(FREE, size, size, threads)[1:] == (1, 1)


def test_a_tile_that_the_user_fixed_is_kept():
    assert divided([Spread("M", 10, 10, 500)], 1001, 1000, 8)[:2] == ({"M": 500}, 3)
