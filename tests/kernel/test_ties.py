"""A value that two launches compute must still equal its own maximum."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, mma, read

M, N, D = wave.symbols("M N D")


def products(x, centres):
    return mma(read(x), read(centres), dim=D)


def distances(x, centres):
    return -wave.sum((read(x) - read(centres)) ** 2, dim=D)


def products_in_a_loop(x, centres):
    @wave.reduction(D, init_args=[Register[M, N, f32](0)])
    def total(acc):
        return mma(read(x), read(centres), acc)

    return total[0]


def products_by_heads(x, centres):
    parts = wave.dim("H", 4), wave.dim("C", D // 4)
    return mma(read(wave.split(x, D, parts)), read(wave.split(centres, D, parts)), dim=parts)


@pytest.mark.compiled
@pytest.mark.cpu_suffices
@pytest.mark.parametrize(
    "score",
    [
        products,
        distances,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (products_in_a_loop, products_by_heads)),
    ],
)
def test_every_point_finds_its_nearest_centre(score, assert_same):
    @wave.kernel
    def clusters(x: Memory[M, D], centres: Memory[N, D]):
        scores = score(x, centres)
        is_nearest = scores == wave.max(scores, dim=N)
        return wave.sum(is_nearest, dim=M), mma(is_nearest.to(f32), read(x), dim=M)

    centres, nearest = torch.randn(520, 1000), torch.randint(520, (300,))
    x = centres[nearest] + torch.randn(300, 1000) / 4
    counts, sums = clusters(x, centres)
    assert_same(counts, nearest.bincount(minlength=520))
    torch.testing.assert_close(sums, torch.zeros_like(centres).index_add(0, nearest, x))
