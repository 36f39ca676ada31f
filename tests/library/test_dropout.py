"""Dropout, alone and in attention. Under one seed of PyTorch's, `dropout` of ones shows the mask."""

from math import inf

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from wave_dsl import kernels
from wave_dsl.kernels import dropout, scaled_dot_product_attention
from wave_dsl.targets.detection import device_for


def seeded(function, *args, seed=3, **kwargs):
    torch.manual_seed(seed)
    return function(*args, **kwargs)


def mask(shape, p):
    return seeded(kernels.dropout, torch.ones(shape, dtype=torch.float64), p)


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(result, inputs):
    weights = torch.linspace(-1, 1, result.numel(), dtype=result.dtype).view(result.shape).to(result.device)
    return [x.double() for x in (result, *torch.autograd.grad(result, inputs, weights))]


@pytest.mark.also_on("cpu")
def test_a_share_is_dropped_and_the_gradient_has_the_same_mask(target):
    (x,), factors = leaves((333, 100)), mask((100, 333), 0.3)
    assert factors.unique().tolist() == [0, 1 / 0.7]
    assert (factors == 0).double().mean() == pytest.approx(0.3, abs=0.01)
    assert_close(with_gradients(seeded(kernels.dropout, x.T, 0.3), x), with_gradients(x.T * factors, x))
    assert not torch.equal(kernels.dropout(factors + 1), kernels.dropout(factors + 1))


def test_the_edges_are_pytorchs(target):
    x = torch.tensor([1, inf, torch.nan])
    assert_close(kernels.dropout(x, 1), torch.dropout(x, 1, True), equal_nan=True)
    assert_close((kernels.dropout(x, 0), kernels.dropout(x, training=False)), (x, x), equal_nan=True)
    ones = torch.ones(50, dtype=torch.bfloat16)
    assert_close((seeded(kernels.dropout, ones, inplace=True), ones), (mask(50, 0.5).bfloat16(),) * 2)
    (q,) = leaves((2, 5, 4))
    result = kernels.scaled_dot_product_attention(q, q, q, dropout_p=1.0)
    assert not any(x.any() for x in with_gradients(result, q))


def attention(query, key, value, bias, factors):
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.double() @ key.mT / query.shape[-1] ** 0.5 + bias
    weights = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1) > 0, -inf).softmax(-1)
    return (weights * factors) @ value


def check_attention(dtype, queries, keys, tolerance, with_bias):
    inputs = leaves((2, queries, 4, 16), (2, 2, keys, 16), (2, 2, keys, 8), (queries, keys), dtype=dtype)
    query, key, value, bias = inputs[0].transpose(1, 2), *inputs[1:3], inputs[3] if with_bias else None
    options = {"dropout_p": 0.25, "is_causal": True, "enable_gqa": True}
    got = seeded(kernels.scaled_dot_product_attention, query, key, value, bias, **options)
    want = attention(query, key, value, bias if with_bias else 0, mask((2, 4, queries, keys), 0.25))
    got, want = (with_gradients(x, inputs[: 3 + with_bias]) for x in (got, want))
    assert_close(got, want, rtol=tolerance, atol=tolerance)


def test_attention_drops_its_weights_in_both_passes(target):
    check_attention(torch.float64, 70, 75, 1e-11, with_bias=True)


@pytest.mark.also_on("cpu")
@pytest.mark.slow
def test_attention_drops_the_same_weights_in_16_bits(target):
    check_attention(torch.float16, 70, 75, 5e-3, with_bias=False)


@pytest.mark.only_compiled
def test_attention_over_keys_that_are_cut_into_parts(target):
    query, (key, value) = torch.randn(1, 1, 1, 16), torch.randn(2, 1, 1, 70_000, 16)
    got = seeded(kernels.scaled_dot_product_attention, query, key, value, dropout_p=0.5)
    weights = (query.double() @ key.double().mT / 4).softmax(-1) * mask((1, 70_000), 0.5)
    assert_close(got, (weights @ value.double()).float())


def layer(x):
    """On a GPU, the functions under these names take the tensors as they are."""
    return scaled_dot_product_attention(x, dropout(x), dropout(x), dropout_p=0.5)


@pytest.mark.parametrize("way", ["checkpoint", "torch.compile"])
def test_a_repeated_or_compiled_forward_draws_the_same_masks(way, target):
    other = torch.compile(layer, backend="aot_eager", fullgraph=True)
    if way == "checkpoint":
        other = lambda x: checkpoint(layer, x, use_reentrant=False)  # noqa: E731
    x = torch.randn(2, 9, 4, dtype=torch.float64, device=device_for(target), requires_grad=True)
    assert_close(with_gradients(seeded(other, x), x), with_gradients(seeded(layer, x), x))
    assert not torch.equal(other(x), other(x))
