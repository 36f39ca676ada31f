"""sum, prod, max and min outside any loop."""

import math

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, bf16, f16, f32, f64, i1, i8, i32, i64, u8, u32

B, M, N = wave.symbols("B M N")


@wave.kernel
def each(x: Memory[M, N], dim: wave.constexpr):
    return [function(wave.read(x), dim=dim) for function in (wave.sum, wave.prod, wave.max, wave.min)]


@pytest.mark.parametrize("dim,axis", [(N, 1), (M, 0), ((M, N), (0, 1))], ids=["rows", "columns", "both"])
@pytest.mark.parametrize("shape", [(1, 1), (5, 13), (131, 517)], ids=str)
def test_along_rows_down_columns_and_over_both(shape, dim, axis, assert_near, assert_same):
    # Exact inverses keep the product in range, and make it the same in any order.
    x = torch.randint(2, shape) * 2.0 - 1
    x.view(-1)[torch.randperm(x.numel())[:6]] = torch.tensor([8, -0.125, 4, 0.25, -16, 2])[: x.numel()]
    total, product, greatest, least = each(x, dim)
    assert_near(total, x.double().sum(axis))
    assert_same(product, x.prod() if axis == (0, 1) else x.prod(axis))
    assert_same((greatest, least), (x.amax(axis), x.amin(axis)))


@pytest.mark.parametrize("dtype", [i1, i8, u8, i32, i64, f16, bf16, f64], ids=str)
def test_dtypes_are_those_of_pytorch(dtype):
    x = (1 + torch.randn(7, 45) / 8 if dtype.is_floating_point else torch.randint(-99, 99, (7, 45))).to(dtype)
    wide = x.double() if dtype.is_floating_point else x
    folded = [value.to(dtype if dtype.is_floating_point else i64) for value in (wide.sum(1), wide.prod(1))]
    torch.testing.assert_close(each(x, N), (*folded, x.amax(1), x.amin(1)))


def test_u32_is_ordered_and_summed_as_unsigned(assert_same):
    x = torch.randint(2**32, (3, 41))
    assert_same(each(x.to(u32), N), (x.sum(1), x.prod(1), x.amax(1).to(u32), x.amin(1).to(u32)))


def test_any_of_three_dimensions(assert_near):
    choices = {(B,): 0, (M,): 1, (N, B): (0, 2), (B, M): (0, 1)}

    @wave.kernel
    def sums(x: Memory[B, M, N]):
        return [wave.sum(wave.read(x), dim=dims) for dims in choices]

    x = torch.randn(5, 9, 21)
    for got, axes in zip(sums(x), choices.values(), strict=True):
        assert_near(got, x.double().sum(axes))


def test_init_is_counted_once_and_sets_the_dtype(assert_same):
    @wave.kernel
    def seeded(x: Memory[M, N], start: Memory[M], extra: Memory[B]):
        row = wave.read(x)
        return (
            wave.sum(row, wave.read(start), dim=N),
            wave.sum(row, 1000, dim=N),
            wave.sum(row, Register[M, i8](1), dim=N),
            wave.prod(row * 0 + 1, 3, dim=N),
            wave.max(row, wave.read(start), dim=N),
            wave.min(row, -5, dim=N),
            wave.sum(row, wave.read(extra), dim=N),
        )

    x, start, extra = torch.randint(99, (4, 3001), dtype=i8), torch.tensor([0, 50, 200, 1e9]), torch.arange(3)
    start = start.double()
    want = (
        x.sum(1) + start,
        x.sum(1) + 1000,
        (x.sum(1) + 1).to(i8),
        torch.full((4,), 3),
        torch.maximum(x.amax(1), start),
        torch.full((4,), -5, dtype=i8),
        x.sum(1)[:, None] + extra,
    )
    assert_same(seeded(x, start, extra), want)


def test_halves_accumulate_in_f32(assert_same):
    @wave.kernel
    def count(x: Memory[N]):
        return wave.sum(wave.read(x), dim=N), wave.sum(wave.read(x), Register[f32](1), dim=N)

    assert_same(
        count(torch.ones(2**16, dtype=bf16)), (torch.tensor(2**16).to(bf16), torch.tensor(2**16 + 1.0))
    )


@pytest.mark.parametrize("dim", [N, M], ids=str)
def test_nan_is_kept_wherever_it_stands(dim):
    x = torch.ones(131, 517)
    positions = [0, 7, 8, 64, 129, 130]
    x[positions, positions] = math.nan
    x[100, 516] = x[130, 99] = math.nan
    want = x.isnan().any(int(dim == N))
    assert all(torch.equal(result.isnan(), want) for result in each(x, dim))


@pytest.mark.parametrize("n", [3, 133])
def test_padding_never_enters_whatever_is_computed_from_it(n, assert_near):
    @wave.kernel
    def moments(x: Memory[M, N]):
        row = wave.read(x)
        deviation = row - wave.sum(row, dim=N) / N
        return (
            wave.sum(deviation**2, dim=N) / N,
            wave.sum(wave.log(row) + 1 / row, dim=N),
            wave.max(-row, dim=N),
            wave.min(row, dim=M),
            wave.sum(Register[M, N, f32](1), dim=(M, N)),
            wave.max(wave.index(N), dim=N).to(f32),
        )

    x = 1 + torch.rand(5, n, dtype=f32).double()
    scalars = torch.tensor([5 * n, n - 1], dtype=f64)
    want = x.var(1, correction=0), (x.log() + 1 / x).sum(1), -x.amin(1), x.amin(0), *scalars
    for got, expected in zip(moments(x.float()), want, strict=True):
        assert_near(got, expected)


def test_an_empty_dimension_gives_the_identity(assert_same):
    want = [torch.full((3,), value) for value in (0.0, 1.0, -math.inf, math.inf)]
    assert_same(each(torch.empty(3, 0), N), want)
    assert_same(each(torch.empty(3, 0), M), [torch.empty(0)] * 4)


@pytest.mark.parametrize("dim,shape", [(N, (2, 5_000_003)), (M, (1_000_003, 8))], ids=["rows", "columns"])
def test_a_very_long_sum_stays_accurate(dim, shape, assert_near):
    @wave.kernel
    def total(x: Memory[M, N]):
        return wave.sum(wave.read(x), dim=dim)

    x = torch.rand(shape) / 100 + 0.1
    assert_near(total(x), x.sum(int(dim == N), dtype=f64))


def test_a_row_longer_than_any_cache_is_used_again_after_its_reduction(assert_same):
    @wave.kernel
    def below_peak(x: Memory[N]):
        row = wave.read(x) * 2
        return row - wave.max(row, dim=N)

    x = torch.randn(3_000_001)
    assert_same(below_peak(x), 2 * x - 2 * x.max())
