"""`argmax` and `topk`."""

import math

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, i64, read

K, M, N = wave.symbols("K M N")


def awkward_rows():
    x = torch.randn(6, 150).mul(2).round()
    x[1], x[2] = -math.inf, torch.tensor([-0.0, 0.0, -1.0]).repeat(50)
    x[3, [90, 20, 7]] = torch.tensor([math.nan, -math.nan, math.inf])
    x[4] = -x[4].abs() - 1
    return x


def test_argmax_takes_nan_and_then_the_first_of_equals(assert_same):
    @wave.kernel
    def positions(x: Memory[M, N], integers: Memory[M, N]):
        floats = [read(x), read(x).to(wave.f16), read(x).to(wave.f64)]
        rows = [wave.argmax(value, dim=N) for value in (*floats, read(integers), read(integers) > 0)]
        return *rows, wave.argmax(read(x), dim=M)

    x, integers = awkward_rows(), torch.randint(-3, 3, (6, 150)) << 61
    want = *[x.argmax(1)] * 3, integers.argmax(1), (integers > 0).int().argmax(1), x.argmax(0)
    assert_same(positions(x, integers), want)


def test_the_nearest_row_is_found_and_fetched(assert_same):
    @wave.kernel
    def nearest(x: Memory[M, K], codes: Memory[N, K]):
        best = wave.argmax(-wave.sum((read(x) - read(codes)) ** 2, dim=K), dim=N)
        return best, read(codes, at={N: best})

    x, codes = torch.randint(9, (21, 5)).float(), torch.randint(9, (70, 5)).float()
    best = (x[:, None] - codes).square().sum(2).argmin(1)
    assert_same(nearest(x, codes), (best, codes[best]))


@pytest.mark.parametrize("repeats", [1, 3], ids=["one by one", "by groups"])
def test_topk_is_the_head_of_a_stable_sort(repeats, assert_same):
    @wave.kernel
    def head(x: Memory[M, N], k: int):
        return wave.topk(read(x), dim=N, into=wave.dim("best", k))

    x = awkward_rows().repeat(1, repeats)
    values, positions = head(x, 11)
    assert_same((values, positions), tuple(part[:, :11] for part in x.sort(descending=True, stable=True)))
    assert_same(values[2].signbit(), x[2, positions[2]].signbit())


def test_in_a_loop_they_see_the_live_part_of_the_tile(assert_same):
    @wave.kernel
    def of_last_tile(x: Memory[M, N], lengths: Memory[M]):
        best = wave.dim("best", 3)
        start = [Register[M, i64](-7), Register[M, best, f32](0), Register[M, best, i64](-7)]

        @wave.reduction(N, init_args=start, stop=read(lengths), step=16)
        def last(*_):
            return wave.argmax(read(x), dim=N), *wave.topk(read(x), dim=N, into=best)

        return tuple(last)

    x = torch.arange(50.0).expand(3, 50)
    first, values, positions = of_last_tile(x, torch.tensor([50, 0, 29]))
    assert_same(first, torch.tensor([49, -7, 28]))
    assert_same(positions, torch.tensor([[49, 48, -1], [-7] * 3, [28, 27, 26]]))
    assert_same(values, torch.tensor([[49, 48, -math.inf], [0] * 3, [28, 27, 26]]))


@pytest.mark.not_on("vulkan", "sim")
def test_rows_that_are_past_their_bounds_are_not_picked(assert_same):
    @wave.kernel
    def best_rows(x: Memory[M, N], out: Memory[N, K]):
        @wave.reduction(N, stop=wave.index(M) + 1)
        def _():
            wave.write(wave.topk(read(x), dim=M, into=K)[1], out)

    out = torch.zeros(4, 2, dtype=i64)
    best_rows(-torch.arange(16.0).view(4, 4), out)
    assert_same(out, torch.tensor([[0, 1], [1, 2], [2, 3], [3, -1]]))


@pytest.mark.parametrize("dtype", [f32, wave.f64, i64], ids=str)
def test_topk_of_a_long_row_ranks_its_groups_and_then_their_members(dtype, assert_same):
    @wave.kernel
    def heads(x: Memory[M, N], k: int):
        into = wave.dim("best", k)
        return *wave.topk(read(x), dim=N, into=into), wave.topk(read(x) * 2, dim=N, into=into)[1]

    x = awkward_rows().repeat(1, 7)[:, :1025]
    x[5] = torch.arange(1025) % 128 == 3  # the best are all in one group
    x = x.nan_to_num(0, 9, -9).long() << 40 if dtype == i64 else x.to(dtype)
    values, positions = x.sort(descending=True, stable=True)
    for k in 3, 40:  # by rounds, and by sorting
        assert_same(heads(x, k), (values[:, :k], positions[:, :k], positions[:, :k]))
