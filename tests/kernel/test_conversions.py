"""`bitcast`, `rescale`, and division by way of a reciprocal."""

import torch

import wave_dsl as wave
from wave_dsl import Memory, bf16, f64, i16, i32, read, u8

M, N = wave.symbols("M N")


def test_bitcasts_keep_the_bits(assert_same):
    @wave.kernel
    def bits(x: Memory[N], words: Memory[N]):
        halves = wave.bitcast(read(x).to(bf16), i16)
        return wave.bitcast(read(x), i32), wave.bitcast(halves ^ -32768, bf16), wave.bitcast(read(words), f64)

    x, y = torch.randn(37), torch.randn(37, dtype=f64)
    assert_same(bits(x, y.view(torch.int64)), (x.view(i32), -x.bfloat16(), y))


def test_rescale_rounds_halves_up_and_clamps(assert_same):
    @wave.kernel
    def requantize(x: Memory[M, N], multipliers: Memory[M], shifts: Memory[M]):
        return wave.rescale(read(x), read(multipliers), read(shifts), zero_point=100, dtype=u8)

    x = torch.tensor([-(2**31), -301, -3, -1, 0, 1, 3, 301, 2**31 - 1], dtype=i32).expand(3, -1)
    multipliers, shifts = torch.tensor([1, 1, 2**31 - 1], dtype=i32), torch.tensor([0, 1, 56], dtype=u8)
    want = [
        [0, 0, 97, 99, 100, 101, 103, 255, 255],
        [0, 0, 99, 100, 100, 101, 102, 251, 255],
        [36, 100, 100, 100, 100, 100, 100, 100, 164],
    ]
    assert_same(requantize(x, multipliers, shifts), torch.tensor(want, dtype=u8))


def test_division_by_reciprocals_is_near(assert_near):
    @wave.kernel(reciprocal_division=True)
    def divide(x: Memory[M, N], rows: Memory[M], by: float):
        return read(x) / read(rows) / by

    x, rows = torch.randn(5, 37), torch.rand(5) + 1
    assert_near(divide(x, rows, 3.0), x.double() / rows[:, None] / 3, tolerance=1e-6)
