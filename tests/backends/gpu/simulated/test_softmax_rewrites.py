"""The rewrites around a running softmax keep its meaning at the extremes."""

import math

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, kernels, read
from wave_dsl.ops.reduce import Reduce

M, N, K = wave.symbols("M N K")


def attend(q, k, v, scale):
    return (q.double() @ k.double().mT * scale).softmax(-1) @ v.double()


def test_a_scale_of_any_sign_and_size():
    q, k, v = torch.randint(-8, 9, (3, 1, 200, 32)).half()
    for scale in (0.03, -0.03, 0.0, 2.0**20, -(2.0**100)):
        got = kernels.scaled_dot_product_attention(q, k, v, scale=scale)
        assert_close(got.double(), attend(q, k, v, scale), rtol=2e-3, atol=8e-3)


@pytest.mark.parametrize("scale", [None, 0.3])
@pytest.mark.parametrize(("dtype", "size"), [(torch.half, 2.0**12), (torch.bfloat16, 2.0**55)])
def test_huge_scores_with_a_scale_that_rounds(scale, dtype, size):
    q, k, v = torch.randint(-15, 16, (3, 1, 100, 32)).to(dtype)
    got = kernels.scaled_dot_product_attention(q * size, k * size, v, scale=scale)
    assert_close(got, attend(q * size, k * size, v, scale or 32**-0.5).to(dtype))


@pytest.mark.parametrize("scale", [None, 0.25])
def test_a_backward_rounds_huge_scores_as_its_forward_did(scale):
    """Each row's weights add up to one, over tiles whose peaks differ by only a few ulps."""
    q, k, v = (torch.full((1, 200, 48), 500.0).half() for _ in range(3))
    q[..., 0], k[..., 0] = 1, torch.linspace(0, 20, 200)
    kernels.scaled_dot_product_attention(q, k, v.requires_grad_(), scale=scale).sum().backward()
    assert_close(v.grad.float().sum(1), torch.full((1, 48), 200.0), rtol=2e-3, atol=0)


def test_a_scale_of_zero_leaves_nothing():
    @wave.kernel
    def best(a: Memory[M, K], b: Memory[N, K], scale: float):
        @wave.reduction(N, [Register[M, f32](-math.inf)], step=32)
        def peak(so_far):
            return wave.max(wave.mma(read(a), read(b), dim=K) * scale, so_far, dim=N)

        return peak

    a, b = torch.full((16, 16), 2.0**61).bfloat16(), torch.full((100, 16), 2.0**61).bfloat16()
    assert best(a, b, 0.0).tolist() == [0] * 16


def test_a_negative_scale_on_a_product_of_a_value_with_itself():
    @wave.kernel
    def nearest(step: Memory[M, K], trips: Memory[N], scale: float):
        @wave.reduction(N, [Register[M, K, wave.f16](1), Register[f32](-math.inf)], step=1)
        def state(x, so_far):
            return x + read(step), wave.max(wave.mma(x, x, dim=K) * scale, so_far, dim=M)

        return state[1]

    assert nearest(torch.ones(16, 16).half(), torch.empty(3), -0.5).item() == -8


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


@pytest.mark.parametrize("width", [16, 32], ids=["exact scale", "scale that rounds"])
def test_attention_passes_over_nan_at_any_scale(width, target, example, stages, find):
    program = stages(example("attention").attention, *torch.rand(3, 1, 1, 200, width).half())["tile"]
    assert any(op.function == "fmax" for op in find(program, Reduce)) == (target == "sim:gfx942")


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
