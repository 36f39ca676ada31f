"""The mixture of experts, against every expert's result for every token in float64."""

import pytest
import torch
from library_references import mixture_of_experts

from wave_dsl import WaveError, kernels


def layer(tokens, dtype):
    shapes = (*tokens, 24), (5, 24), (5, 40, 24), (5, 40, 24), (5, 24, 40)
    return [torch.randn(shape, dtype=dtype) / 3 for shape in shapes]


@pytest.mark.parametrize(
    ("tokens", "top_k", "renormalize", "dtype", "tolerance"),
    [
        pytest.param((3, 15), 2, True, torch.float32, 1e-5, marks=pytest.mark.also_on("cpu")),
        ((), 1, False, torch.float64, 1e-12),
        ((7,), 5, True, torch.bfloat16, 8e-3),
        ((0,), 2, True, torch.float32, 0),
    ],
)
def test_each_token_gets_its_experts(target, tokens, top_k, renormalize, dtype, tolerance):
    inputs = layer(tokens, dtype)
    got = kernels.mixture_of_experts(*inputs, top_k, renormalize=renormalize)
    want = mixture_of_experts(*(x.double() for x in inputs), top_k, renormalize)
    assert (got.dtype, got.shape) == (dtype, want.shape)
    assert (got - want).norm() <= tolerance * want.norm()


@pytest.mark.also_on("cpu")
def test_a_tokens_nan_stays_its_own(target):
    inputs = layer((3, 15), torch.float32)
    inputs[0][1, 4, 0] = torch.nan
    assert kernels.mixture_of_experts(*inputs, 2).isnan().any(-1).nonzero().tolist() == [[1, 4]]


def test_an_exported_layer_takes_any_number_of_tokens(run_on):
    class Model(torch.nn.Module):
        def forward(self, x):
            return kernels.mixture_of_experts(x, *weights, 2)

    run_on("interpret")
    x, *weights = layer((2, 3), torch.float64)
    program = torch.export.export(Model(), (x,), dynamic_shapes=({1: torch.export.Dim("tokens")},))
    x = torch.randn(2, 30, 24, dtype=torch.float64)
    torch.testing.assert_close(program.module()(x), mixture_of_experts(x, *weights, 2, True))


def test_more_choices_than_experts_are_refused():
    with pytest.raises(WaveError, match="`top_k` cannot be 6"):
        kernels.mixture_of_experts(*layer((2,), torch.float32), 6)
