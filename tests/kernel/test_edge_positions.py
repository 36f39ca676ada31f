"""Reads at positions that are clamped, mirrored or wrapped, and short tables."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, bf16, f32, f64, i32, index, read, u8, where

M, N, S = wave.symbols("M N S")

EDGES = {
    "masked": lambda at, size: at,
    "clamped": lambda at, size: wave.clamp(at, 0, size - 1),
    "clamped outside": lambda at, size: wave.clamp(at, -1, size),
    "wrapped": lambda at, size: at % size,
    "wrapped by a choice": lambda at, size: where(at < 0, at + size, where(at >= size, at - size, at)),
    "mirrored": lambda at, size: size - 1 - wave.abs(size - 1 - wave.abs(at)),
    "in 32 bits": lambda at, size: wave.maximum(at.to(i32) + (2**31 - 150), 2**31 - 150) - (2**31 - 150),
}


@pytest.mark.compiled
@pytest.mark.parametrize("edge", EDGES)
def test_a_stencil_is_right_at_its_edges_and_between(edge, assert_same):
    @wave.kernel
    def stencil(x: Memory[M, N], shift: int):
        moved = EDGES[edge]
        steps = (0, -2), (1, 1), (-1, shift)
        taps = (read(x, at={M: moved(index(M) + i, M), N: moved(index(N) + j, N)}) for i, j in steps)
        return sum(tap * 10**place for place, tap in enumerate(taps))

    interpreted = stencil.with_options(target="interpret")
    for length in 301, 256, 17, 1100:  # one for exact sizes, and then one for any
        x = torch.randint(1, 10, (3, length)).float()
        for shift in 0, 40, -700, 2**63 - 9, -(2**63) + 5:
            assert_same(stencil(x, shift), interpreted(x, shift))


@pytest.mark.parametrize("stride", [2, 3, 4, 5])
def test_every_few_elements_are_read_up_to_the_last(stride, assert_same):
    @wave.kernel
    def some(x: Memory[M, N]):
        return read(x, at={N: stride * index(wave.dim("S", (N + stride - 1) // stride))})

    for dtype in f32, u8:
        x = torch.randint(256, (3, 63 * stride + 1)).to(dtype)
        assert_same(some(x), x[:, ::stride])


@pytest.mark.parametrize(
    ("entries", "dtype"), [(16, f32), (5, f32), (40, i32), (32, bf16), (16, f64), (99, f32)], ids=str
)
def test_a_short_table_is_looked_up(entries, dtype, assert_same):
    @wave.kernel
    def decode(codes: Memory[M, N], shared: Memory[S], own: Memory[M, S]):
        at = {S: read(codes)}
        return read(shared, at=at, fill=7), read(own, at=at, fill=7), read(shared, at={S: read(codes) & 3})

    codes = torch.randint(-70, 140, (5, 100), dtype=i32)
    codes[:, ::2] %= entries
    shared, own = torch.randint(99, (2 * entries,)).to(dtype)[::2], torch.randint(99, (5, entries)).to(dtype)
    is_in, at = (codes >= 0) & (codes < entries), codes.long() % entries
    want = shared[at].where(is_in, 7), own.gather(1, at).where(is_in, 7), shared[codes & 3]
    assert_same(decode(codes, shared, own), want)
