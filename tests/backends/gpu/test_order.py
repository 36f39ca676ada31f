"""Which tile each workgroup takes."""

import itertools
import math

import pytest

from wave_dsl.backends.gpu.schedule.order import Order


def tiles(order, **counts):
    numbers = (order.tiles(workgroup, counts) for workgroup in range(math.prod(counts.values())))
    return [tuple(number[dim] for dim in counts) for number in numbers]


@pytest.mark.parametrize("order", [Order(), Order(("M", "N")), Order(("M", "N"), 8), Order(None, 8)], ids=str)
@pytest.mark.parametrize("counts", [(1, 1, 1), (1, 16, 4), (3, 11, 5), (2, 3, 1)], ids=str)
def test_each_tile_is_taken_once(order, counts):
    assert sorted(tiles(order, **dict(zip("BMN", counts)))) == [*itertools.product(*map(range, counts))]


def test_workgroups_that_share_a_cache_cover_a_square():
    together = tiles(Order(("M", "N"), chiplets=8), M=64, N=64)[: 8 * 64 : 8]
    assert [len(set(side)) for side in zip(*together)] == [8, 8]
