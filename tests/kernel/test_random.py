"""`rand` and `randn`: Philox's own words, whatever the shape, the schedule and the target."""

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, read
from wave_dsl.ops.philox import reference

M, N = wave.symbols("M N")
SEED = -0x1234_5678_9ABC_DEF1


@wave.kernel
def noise(like: Memory[M, N], seed: int):
    return wave.rand(seed, (M, N)), wave.randn(seed, (M, N))


def words(seed, shape, stream):
    position = torch.arange(torch.Size(shape).numel()).view(shape)
    return reference(torch.as_tensor(seed), position // 4, torch.tensor(stream), position)


def uniform(seed, shape):
    return (words(seed, shape, 0) >> 8) / 2**24


@pytest.mark.parametrize(
    "shape", [(5, 67), *(pytest.param(x, marks=pytest.mark.slow) for x in [(6, 256), (70, 3)])], ids=str
)
def test_values_follow_from_the_seed_and_the_position(shape):
    first_block = torch.tensor([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])  # as published
    assert torch.equal(noise(torch.empty(shape), 0)[0].flatten()[:4], (first_block >> 8) / 2**24)
    flat, normal = noise(torch.empty(shape), SEED)
    assert torch.equal(flat, uniform(SEED, shape))
    word = words(SEED, shape, 1)
    size = -torch.special.ndtri((word.double() % 2**31 + 0.5) / 2**32)
    assert_close(normal.double(), torch.where(word < 2**31, size, -size), rtol=5e-6, atol=2e-7)


@pytest.mark.slow
def test_seeds_may_be_registers_and_loops_see_the_same_numbers():
    @wave.kernel([wave.TilingConstraint(N, 16)])
    def draws(rows: Memory[M], columns: Memory[N], out: Memory[M, N]):
        @wave.reduction(N)
        def _():
            wave.write(wave.rand(read(rows), N), out)

        return wave.rand(read(columns), (M, N)), wave.rand(read(rows), ()), wave.rand(3, (N, M))

    rows, columns, out = torch.arange(-2, 3, dtype=torch.int32), torch.arange(40) // 3, torch.empty(5, 40)
    want = uniform(columns, (5, 40)), uniform(rows.long(), ()), uniform(3, (40, 5))
    assert_close(draws(rows, columns, out), want, rtol=0, atol=0)
    assert torch.equal(out, uniform(rows.long()[:, None], (40,)))


@pytest.mark.cpu_suffices
@pytest.mark.slow
def test_draws_are_well_spread_and_unrelated():
    like = torch.empty(300, 333)
    (flat, normal), (next_flat, next_normal) = noise(like, 7), noise(like, 8)
    for x in (flat, torch.special.ndtr(normal)):
        assert_close(x.histc(10, 0, 1) / x.numel(), torch.full((10,), 0.1), rtol=0, atol=0.005)
    draws = torch.stack([flat, next_flat, normal, next_normal, normal.abs(), flat.roll(1), flat.roll(4)])
    assert draws.flatten(1).corrcoef().triu(1).abs().max() < 0.02
