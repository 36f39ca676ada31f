"""Inputs at which a rounding error that is usually harmless would decide the result."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from wave_dsl import bf16, f16, f32, f64, kernels

pytestmark = pytest.mark.usefixtures("target")


def with_gradients(function, *tensors, grad):
    leaves = [x.detach().requires_grad_() for x in tensors]
    result = function(*leaves)
    return result, *torch.autograd.grad(result, leaves, grad.to(result.dtype))


@pytest.mark.also_on("cpu")
@pytest.mark.parametrize(
    ("width", "dtype"), [(7, f32), (768, f32), (5001, f32), (300, f64), (300, bf16)], ids=str
)
def test_a_constant_row_normalizes_to_zero(width, dtype):
    info = torch.finfo(dtype)
    levels = torch.tensor([0.1, 1234.567, -3e7, 1e30, info.max, -info.max, info.tiny / 3], dtype=dtype)
    x, weight = levels[:, None].repeat(1, width), torch.full((width,), 0.1, dtype=dtype)
    outcome = with_gradients(
        lambda x, weight: kernels.layer_norm(x, [width], weight, eps=1e-12),
        x,
        weight,
        grad=torch.ones_like(x),
    )
    assert [x.count_nonzero().item() for x in outcome] == [0, 0, 0]


@pytest.mark.also_on("cpu")
def test_a_row_whose_variance_overflows_is_nan_as_in_pytorch():
    x = torch.randn(3, 768) * torch.tensor([[1e16], [1e21], [1e30]])
    assert_close(kernels.layer_norm(x, [768]), F.layer_norm(x, [768]), equal_nan=True)


@pytest.mark.also_on("cpu")
def test_a_large_mean_or_one_large_element_costs_a_norm_no_digits():
    x, weight, grad = torch.randn(4, 768), torch.randn(768), torch.randn(4, 768)
    x[:2] += torch.tensor([[1e4], [-1e6]])
    x[2, 0] = 1e8
    got = with_gradients(lambda x, w: kernels.layer_norm(x, [768], w), x, weight, grad=grad)
    want = with_gradients(lambda x, w: F.layer_norm(x, [768], w), x.double(), weight.double(), grad=grad)
    assert_close(got, want, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.also_on("cpu")
@pytest.mark.parametrize(
    ("group", "queries", "keys", "width", "dtype"),
    [
        (1, 1, 1, 48, f32),
        (4, 1, 70, 64, f32),
        (1, 20, 1, 64, bf16),
        (1, 33, 150, 40, bf16),
        (2, 5, 7, 128, f16),
        (1, 40, 20, 320, f32),
    ],
    ids=str,
)
def test_attentions_backward_has_the_forwards_weights(group, queries, keys, width, dtype):
    """With the identity for values, the result is the weights. So is the values' gradient, transposed."""
    # Scores of about a million that differ by about 1, and scores that are huge and far apart.
    common = torch.randn(width) * 1e3 / width**0.25
    noise = 1e-3 if dtype == f32 else 0.5
    query = torch.stack([common.expand(queries, -1), 1e3 * torch.randn(queries, width)])
    key = torch.stack([common + noise * torch.randn(keys, width), 1e3 * torch.randn(keys, width)])
    query, key = query[:, None].repeat(1, group, 1, 1).to(dtype), key[:, None].to(dtype)
    rows = group * queries
    size = max(keys, rows)
    value = torch.eye(keys, size, dtype=dtype).repeat(2, 1, 1, 1)
    grad = torch.eye(rows, size).view(group, queries, size).repeat(2, 1, 1, 1)

    def attention(*tensors):
        return kernels.scaled_dot_product_attention(*tensors, enable_gqa=True)

    result, of_query, of_key, of_value = with_gradients(attention, query, key, value, grad=grad)
    assert of_query.isfinite().all() and of_key.isfinite().all()
    tolerance = 4 * torch.finfo(dtype).eps
    assert_close(
        of_value[:, 0, :, :rows].mT, result.flatten(1, 2)[..., :keys], rtol=tolerance, atol=tolerance
    )
