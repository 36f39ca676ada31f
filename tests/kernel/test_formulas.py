"""Formulas that are long enough to get loops. `tests/passes/test_formulas.py` has the many spellings."""

from math import inf, nan

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, exp, index, mma, read, where
from wave_dsl.ir.printer import show
from wave_dsl.ops.elementwise import is_call
from wave_dsl.ops.loop import Reduction

B, M, N, D = wave.symbols("B M N D")


@wave.kernel
def attention(q: Memory[B, M, D], k: Memory[B, N, D], v: Memory[B, N, D], lengths: Memory[B], reach: int):
    is_seen = (index(N) <= index(M) + reach) & (index(N) < read(lengths))
    scores = where(is_seen, mma(read(q), read(k), dim=D) * D**-0.5, -inf)
    weights = exp(scores - wave.max(scores, dim=N))
    shares = (weights / wave.sum(weights, dim=N)).to(v.dtype)
    return wave.permute(mma(shares, read(v), dim=N), (B, M, D))


def attended(q, k, v, lengths, reach):
    keys = torch.arange(k.shape[1])
    is_seen = (keys <= torch.arange(q.shape[1])[:, None] + reach) & (keys < lengths[:, None, None])
    return (q.double() @ k.double().mT * q.shape[2] ** -0.5).where(is_seen, -inf).softmax(2) @ v.double()


@pytest.mark.parametrize("dtype,tolerance", [(torch.float16, 2e-3), (torch.float32, 1e-5)])
def test_what_is_masked_may_hold_nan_and_an_empty_row_gives_it(dtype, tolerance, assert_near):
    q, k, v = (torch.randn(3, length, 16, dtype=dtype) for length in (21, 650, 650))
    k[0, 610], k[1, 170:] = nan, nan
    arguments = q, k, v, torch.tensor([650, 170, 0]), 600
    assert_near(attention(*arguments), attended(*arguments), tolerance)


@pytest.mark.compiled
@pytest.mark.cpu_suffices
def test_one_query_is_cut_into_parts(assert_near):
    arguments = torch.randn(1, 1, 16), *torch.randn(2, 1, 40_000, 16), torch.tensor([33_000]), 10**6
    assert len(attention.compile(*arguments)._jit.launches) == 2
    assert_near(attention(*arguments), attended(*arguments))


@pytest.mark.compiled
@pytest.mark.not_on("vulkan", "rocm", "cuda")
def test_whole_tiles_have_no_mask_and_each_head_width_has_its_version(stages, find):
    kernel = attention.with_options()
    for length in (1024, 1500):
        q = torch.empty(8, length, 64, dtype=torch.float16, device="meta")
        found = stages(kernel, q, q, q, torch.empty(8, dtype=torch.int64, device="meta"), 0)
    interior, _ = find(found["bounds"], Reduction)
    assert not any(is_call(op, "lt", "le") and "N" in op.dims for op in interior.body.ops)
    assert "N" in found["schedule"].shapes.dynamic and "D" not in found["schedule"].shapes.dynamic


@pytest.mark.compiled
@pytest.mark.cpu_suffices
def test_a_long_row_s_variance_takes_one_pass_and_keeps_its_digits(assert_near):
    @wave.kernel
    def variance(x: Memory[N]):
        return wave.sum((read(x) - wave.sum(read(x), dim=N) / N) ** 2, dim=N) / N

    x = torch.linspace(1e3, 1e3 + 3, 2**21 + 5)
    reading = [launch for launch in variance.compile(x)._jit.launches if "@x" in show(launch.stages.program)]
    assert len(reading) == 1
    assert_near(variance(x), x.double().var(correction=0))


def test_the_first_of_equal_products_wins(assert_same):
    @wave.kernel
    def nearest(x: Memory[M, D], centres: Memory[N, D]):
        return wave.argmax(mma(read(x), read(centres), dim=D), dim=N)

    x, centres = (torch.randint(-1, 2, (count, 4)).float() for count in (9, 333))
    x[2] = nan
    assert_same(nearest(x, centres), (x @ centres.T).argmax(1))
