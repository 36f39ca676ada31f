"""The rewrites around a running softmax keep its meaning at the extremes."""

import math

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, kernels, read
from wave_dsl.ops.reduce import Reduce

M, N = wave.symbols("M N")


def attend(q, k, v, scale):
    return (q.double() @ k.double().mT * scale).softmax(-1) @ v.double()


def test_a_scale_of_any_sign_and_size():
    q, k, v = torch.randint(-8, 9, (3, 1, 200, 32)).half()
    for scale in (0.03, -0.03, 0.0, 2.0**20, -(2.0**100)):
        got = kernels.scaled_dot_product_attention(q, k, v, scale=scale)
        assert_close(got.double(), attend(q, k, v, scale), rtol=2e-3, atol=8e-3)


def test_nan_and_infinite_scores_spoil_their_own_rows(example):
    q, k, v = torch.rand(3, 1, 1, 200, 16).half()
    q[..., 3, 0], q[..., 5, 0], k[..., 150, 0] = math.nan, math.inf, 0
    q[..., 9, :], k[..., 70, :] = 60000, 60000
    got = example("attention").attention(q, k, v)
    assert_close(got.double(), attend(q, k, v, 0.25), rtol=2e-3, atol=2e-3, equal_nan=True)


@pytest.mark.parametrize("returns_peak", [False, True])
def test_a_maximum_passes_over_nan_only_where_nothing_shows_it(returns_peak, target, stages, find):
    @wave.kernel
    def logsumexp(x: Memory[M, N]):
        peak = wave.max(read(x), dim=N)
        return peak if returns_peak else peak + wave.log(wave.sum(wave.exp(read(x) - peak), dim=N))

    x = torch.randn(4, 300)
    x[1, 77] = math.nan
    assert_close(logsumexp(x), x.amax(1) if returns_peak else x.logsumexp(1), equal_nan=True)
    is_relaxed = any(op.function == "fmax" for op in find(stages(logsumexp, x)["tile"], Reduce))
    assert is_relaxed == (target == "sim:gfx942" and not returns_peak)


@pytest.mark.parametrize("factor", [None, math.inf])
def test_lanes_keep_a_sum_in_parts_unless_it_may_be_scaled_by_infinity(factor, stages, find):
    @wave.kernel
    def total(x: Memory[M, N]):
        @wave.reduction(N, [Register[M, f32](5)], step=128)
        def result(so_far):
            return wave.sum(read(x), so_far if factor is None else so_far * factor, dim=N)

        return result

    x = torch.zeros(8, 512)
    x[:, 130] = 2
    assert total(x).tolist() == [factor or 7] * 8
    sums = find(stages(total, x)["lane_sums"], Reduce)
    assert any("N" in op.dims for op in sums) == (factor is None)
