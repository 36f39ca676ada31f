"""Values meet by the names of their dimensions."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory

B, M, N = wave.symbols("B M N")


@pytest.mark.parametrize("m,n", [(1, 1), (9, 9), (37, 101), (0, 5)])
def test_the_widest_operand_orders_the_result(m, n, assert_same):
    @wave.kernel
    def combine(x: Memory[M, N], y: Memory[N, M], rows: Memory[M], columns: Memory[N], batch: Memory[B]):
        x, y, rows, columns, batch = map(wave.read, (x, y, rows, columns, batch))
        return columns + x, x - y, y - x, columns * rows, batch + y, wave.where(batch > 0, columns, rows)

    x, y, rows, columns, batch = (torch.randn(shape) for shape in [(m, n), (n, m), m, n, 3])
    want = (
        columns + x,
        x - y.T,
        y - x.T,
        columns[:, None] * rows,
        y[..., None] + batch,
        torch.where(batch[:, None, None] > 0, columns[:, None], rows),
    )
    assert_same(combine(x, y, rows, columns, batch), want)


@pytest.mark.parametrize("dtype", [wave.i1, wave.u8, wave.bf16, wave.f32, wave.f64], ids=str)
def test_a_write_transposes_by_name(dtype, assert_same):
    @wave.kernel
    def flip(x: Memory[M, N], out: Memory[N, M]):
        wave.write(wave.read(x), out)

    x, out = torch.randint(-2, 50, (45, 70)).clamp(min=0).to(dtype), torch.ones(70, 45, dtype=dtype)
    assert flip(x, out) is None
    assert_same(out, x.T)


def test_permute_orders_a_fresh_contiguous_result(assert_same):
    @wave.kernel
    def orders(x: Memory[B, M, N]):
        return [wave.permute(wave.read(x), order) for order in [(N, B, M), (M, B, N), x.dims]]

    x = torch.randn(3, 18, 21)
    got = orders(x)
    assert_same(got, (x.permute(2, 0, 1), x.permute(1, 0, 2), x))
    assert all(result.is_contiguous() and result.data_ptr() != x.data_ptr() for result in got)


def test_a_tensor_of_no_dimensions_is_read_and_written(assert_same):
    @wave.kernel
    def scale(x: Memory[N], gain: Memory[()], doubled: Memory[()]):
        wave.write(wave.read(gain) * 2, doubled)
        return (wave.read(x) * wave.read(gain),)

    x, gain, doubled = torch.randn(20), torch.tensor(1.5), torch.tensor(0.0)
    assert_same(scale(x, gain, doubled), (x * gain,))
    assert doubled == 3
