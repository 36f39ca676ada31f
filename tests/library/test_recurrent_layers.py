"""The selective scan and the delta rule, against their recurrences in float64."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from library_references import delta_rule, mamba
from torch.testing import assert_close

from wave_dsl import WaveError, kernels

DTYPES = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float64: 1e-12}


def assert_near(got, want, dtype):
    assert (got.dtype, got.shape) == (dtype, want.shape)
    assert (got - want).norm() <= DTYPES[dtype] * want.norm()


def mamba_inputs(length, dtype):
    u, delta, z = torch.randn(3, 2, 21, length, dtype=dtype)
    b, c = torch.randn(2, 2, length, 5, dtype=dtype).mT
    return u, delta, -torch.rand(21, 5), b, c, torch.randn(21), z, torch.randn(21)


@pytest.mark.parametrize(
    ("length", "dtype"), [(37, torch.float32), (1, torch.bfloat16), (0, torch.float32), (9, torch.float64)]
)
def test_selective_scan_with_every_option(target, length, dtype):
    inputs, wide = mamba_inputs(length, dtype), torch.promote_types(dtype, torch.float32)
    first = torch.randn(2, 21, 5, dtype=wide)
    got, last = kernels.selective_scan(*inputs, True, True, initial_state=first)
    u, delta, a, b, c, skip, z, bias = (x.double() for x in inputs)
    y, state = mamba(u, F.softplus(delta + bias[:, None]), a, b, c, first.double())
    assert_near(got, (y + skip[:, None] * u) * F.silu(z), dtype)
    assert_near(last, state, wide)


@pytest.mark.also_on("cpu")
def test_selective_scan_starts_from_zero(target):
    u, delta, *rest = mamba_inputs(19, torch.float32)[:5]
    inputs = u, delta.abs(), *rest
    assert_near(kernels.selective_scan(*inputs), mamba(*(x.double() for x in inputs), 0)[0], torch.float32)


def delta_inputs(length, dtype):
    q, k = F.normalize(torch.randn(2, 2, length, 3, 24), dim=-1).to(dtype)
    gates, beta = torch.rand(2, 2, length, 3)
    return q, k, torch.randn(2, length, 3, 20, dtype=dtype), -gates / 8, beta.to(dtype)


@pytest.mark.parametrize(
    ("length", "dtype"), [(64, torch.float32), (1, torch.bfloat16), (0, torch.float32), (45, torch.float64)]
)
def test_the_delta_rule_goes_on_from_a_state(target, length, dtype):
    inputs, wide = delta_inputs(length, dtype), torch.promote_types(dtype, torch.float32)
    first = torch.randn(2, 3, 24, 20, dtype=wide)
    got, last = kernels.gated_delta_rule(*inputs, initial_state=first, output_final_state=True)
    want, state = delta_rule(inputs, first)
    assert_near(got, want, dtype)
    assert_near(last, state, wide)


@pytest.mark.also_on("cpu")
def test_the_delta_rule_with_equal_keys_and_a_closed_gate(target):
    q, k, v, g, beta = delta_inputs(77, torch.float32)
    k[:], beta[:], g[:], g[:, 40] = k[:, :1].clone(), 1, 0, -inf
    got, last = kernels.gated_delta_rule(q, k, v, g, beta)
    assert last is None
    assert_close(
        got.double(), delta_rule((q, k, v, g, beta), torch.zeros(2, 3, 24, 20))[0], rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("gate", [-100, -inf])
def test_a_strong_gate_costs_later_tokens_no_digits(target, gate):
    q, k, v, g, beta = inputs = delta_inputs(64, torch.float32)
    g[:, 32:52] = gate
    got, last = kernels.gated_delta_rule(q, k, v, g, beta, output_final_state=True)
    want, state = delta_rule(inputs, torch.zeros(2, 3, 24, 20))
    assert_near(got, want, torch.float32)
    assert_near(last, state, torch.float32)


@pytest.mark.also_on("cpu")
@pytest.mark.parametrize("bad", [nan, inf])
def test_a_token_spoils_only_what_the_recurrence_would(target, bad):
    q, k, v, g, beta = inputs = delta_inputs(77, torch.float32)
    q[0, 5, 0, 1] = k[0, 9, 1, 2] = v[0, 40, 2, 3] = g[1, 20, 0] = beta[1, 63, 1] = bad
    got, want = kernels.gated_delta_rule(*inputs)[0], delta_rule(inputs, torch.zeros(2, 3, 24, 20))[0]
    assert torch.equal(got.isfinite(), want.isfinite())
    assert_near(got[want.isfinite()], want[want.isfinite()], torch.float32)

    k[1, 50:, 2] *= 1e12  # padding that is finite, but whose products are not
    assert_near(kernels.gated_delta_rule(q, k, v, g, beta)[0][1, :50, 2], want[1, :50, 2], torch.float32)


def test_an_exported_delta_rule_takes_one_chunk_or_several(run_on):
    class Model(torch.nn.Module):
        def forward(self, inputs):
            return kernels.gated_delta_rule(*inputs)[0]

    run_on("interpret")
    sizes = ({1: torch.export.Dim("tokens")},) * 5
    example = tuple(x.clone() for x in delta_inputs(7, torch.float32))
    program = torch.export.export(Model(), (example,), dynamic_shapes=(sizes,))
    inputs = delta_inputs(40, torch.float32)
    assert_near(program.module()(inputs), delta_rule(inputs, torch.zeros(2, 3, 24, 20))[0], torch.float32)


def test_mismatched_shapes_are_named():
    u, delta, a, b, c, *_ = mamba_inputs(4, torch.float32)
    with pytest.raises(WaveError, match="`C` has shape"):
        kernels.selective_scan(u, delta, a, b, c.mT)
    with pytest.raises(WaveError, match="`initial_state` has shape"):
        kernels.gated_delta_rule(*delta_inputs(4, torch.float32), initial_state=torch.zeros(2, 3, 20, 24))


def test_a_state_in_place_of_a_flag_is_refused():
    with pytest.raises(WaveError, match="`return_last_state` cannot be"):
        kernels.selective_scan(*mamba_inputs(4, torch.float32), True, torch.zeros(2, 21, 5))
    with pytest.raises(WaveError, match="`output_final_state` cannot be"):
        kernels.gated_delta_rule(*delta_inputs(4, torch.float32), None, None, torch.zeros(2, 3, 24, 20))
