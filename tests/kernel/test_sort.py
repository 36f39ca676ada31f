"""`sort`, and a `topk` that is large enough to sort."""

import math

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, f16, f32, f64, i64, read

B, M, N = wave.symbols("B M N")


@wave.kernel
def ordered(x: Memory[M, N], descending: wave.constexpr):
    return wave.sort(read(x), dim=N, descending=descending)


def with_ties_and_specials(shape, dtype):
    if not dtype.is_floating_point:
        return torch.randint(-4, 4, shape) * 2**60 + torch.randint(-2, 2, shape) * 2**31
    specials = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1, 1 + 2**-40], dtype=f64)
    return (
        torch.randn(shape)
        .double()
        .where(torch.rand(shape) < 0.5, specials[torch.randint(8, shape)])
        .to(dtype)
    )


@pytest.mark.parametrize(
    "shape,dtype,descending",
    [
        ((37, 5), f32, False),
        ((3, 1100), f16, True),
        ((2, 70), f64, True),
        pytest.param((5, 64), i64, False, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_is_stable_and_nan_is_greatest(shape, dtype, descending, assert_same):
    x = with_ties_and_specials(shape, dtype)
    (values, positions), want = ordered(x, descending), x.sort(stable=True, descending=descending)
    assert_same((values, positions), tuple(want))
    assert torch.equal(values.signbit(), want.values.signbit())


@pytest.mark.parametrize("shape,dtype", [((2, 9000), f32), ((1, 16385), f16), ((2, 8200), i64)], ids=str)
def test_a_gpu_merges_the_runs_of_a_long_row(shape, dtype, target, assert_same):
    x = with_ties_and_specials(shape, dtype)
    assert_same(ordered(x, True), tuple(x.sort(stable=True, descending=True)))
    if target != "interpret":
        assert (len(ordered.compile(x, True)._jit.launches) > 3) == (not target.startswith("cpu"))


@pytest.mark.not_on("interpret")
def test_a_version_for_any_size_merges_too(target, assert_same):
    any_length = ordered.with_options(dynamic=[N])
    for length in 33_000, 66_000, 132_000:
        x = torch.randint(1000, (1, length)).float()
        assert_same(any_length(x, False), tuple(x.sort(stable=True)))
        assert (len(any_length.compile(x, False)._jit.launches) > 3) == (not target.startswith("cpu"))


def test_a_long_sort_and_what_follows_it_see_the_same_numbers(assert_same):
    @wave.kernel
    def ranked(x: Memory[M, N]):
        weights = wave.exp(read(x) - wave.max(read(x), dim=N))
        shares = weights / wave.sum(weights, dim=N)
        values, positions = wave.sort(shares, dim=N)
        return shares, values, positions, wave.sum(shares >= wave.take(values, at={N: N - 100}), dim=N)

    x = torch.randn(2, 9000)
    shares, values, positions, count = ranked(x)
    torch.testing.assert_close(shares, x.softmax(1))
    assert_same((values, positions), tuple(shares.sort(stable=True)))
    assert count.tolist() == [100, 100]


def test_a_long_row_is_sorted_in_place(assert_same):
    @wave.kernel
    def in_place(x: Memory[M, N]):
        wave.write(wave.sort(read(x), dim=N)[0], x)

    x = torch.randn(2, 9000)
    want = x.sort().values
    in_place(x)
    assert_same(x, want)


@pytest.mark.cpu_suffices
def test_one_version_sorts_columns_of_any_length(assert_same):
    @wave.kernel(dynamic=[B, N])
    def columns(x: Memory[N, B]):
        return wave.sort(read(x), dim=N)

    for shape in (17, 3), (256, 2), (2100, 5):
        x = torch.randint(50, shape).float()
        assert_same(columns(x), tuple(x.sort(dim=0, stable=True)))


@pytest.mark.cpu_suffices
@pytest.mark.parametrize("length", [0, 1])
def test_there_may_be_nothing_to_order(length, assert_same):
    x = torch.randn(3, length)
    assert_same(ordered(x, False), tuple(x.sort()))


@pytest.mark.slow
def test_a_nucleus_by_sorting(assert_same):
    @wave.kernel
    def nucleus(p: Memory[B, N], mass: float):
        kept = wave.zeros((B, N), f32)
        values, positions = wave.sort(read(p), dim=N, descending=True)
        wave.write(values, kept, at={N: positions}, mask=wave.cumsum(values, dim=N) - values < mass)
        return kept

    p = torch.randint(50, (3, 301)).float()
    values, positions = p.sort(descending=True, stable=True)
    want = torch.zeros_like(p).scatter(1, positions, values * (values.cumsum(1) - values < 4000.5))
    assert_same(nucleus(p, 4000.5), want)


@pytest.mark.cpu_suffices
def test_a_large_topk_is_the_head_of_a_sort(assert_same):
    @wave.kernel
    def best(x: Memory[M, N], count: int):
        return wave.topk(read(x), dim=N, into=wave.dim("K", count))

    x = with_ties_and_specials((2, 700), f32)
    assert_same(best(x, 300), tuple(y[:, :300] for y in x.sort(stable=True, descending=True)))
