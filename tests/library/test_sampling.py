"""Sorting, and sampling from logits."""

from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

from wave_dsl import WaveError, kernels
from wave_dsl.kernels.sampling import draw_tokens
from wave_dsl.targets.detection import device_for

PROBABILITIES = torch.tensor([0.1, 0.4, 0, 0.05, 0.25, 0.2])


@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [
        pytest.param((3, 70, 2), 1, torch.float32, marks=pytest.mark.also_on("cpu")),
        ((5, 9), -1, torch.bfloat16),
        ((33, 2), 0, torch.int64),
        ((2, 9), 1, torch.bool),
        ((4, 0), 1, torch.float32),
    ],
)
def test_sorting_is_stable(target, shape, dim, dtype):
    x = torch.randint(-4, 4, shape).to(dtype)
    x = x / x.flip(dim) if dtype.is_floating_point else x  # with NaN, infinities and both zeros
    want = x.sort(dim=dim, descending=True, stable=True)
    assert_close(kernels.sort(x, dim, True), want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(kernels.argsort(x, dim), x.argsort(dim=dim, stable=True))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e300}, [1.0, 1, 0, 1, 1, 1]),
        ({"top_k": 2}, [0, 0.4, 0, 0, 0.25, 0]),
        ({"top_k": 99}, PROBABILITIES),
        pytest.param({"top_p": 0.7}, [0, 0.4, 0, 0, 0.25, 0.2], marks=pytest.mark.also_on("cpu")),
        ({"top_p": 0}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0, 0.25, 0]),
    ],
)
def test_tokens_come_as_often_as_they_should(target, options, weights):
    logits, weights = PROBABILITIES.log().repeat(4, 2000, 1) + 3, torch.as_tensor(weights)
    logits[0, 0, 1], logits[0, 1], logits[0, 2, 0] = nan, -inf, inf
    tokens = kernels.sample(logits, **options)
    assert tokens.shape == (4, 2000) and tokens[0, :3].tolist() == [-1] * 3
    shares = tokens.flatten()[3:].bincount(minlength=6) / tokens.numel()
    assert torch.equal(shares > 0, weights > 0)
    assert_close(shares, weights / weights.sum(), rtol=0, atol=0.02)


def test_a_draw_of_zero_takes_no_hopeless_token(target):
    with device_for(target):
        seed = torch.tensor(12121362)  # its first number is 0, as one in 2**24 is
        logits = torch.tensor([[-60.0, 0]])
    assert draw_tokens(logits, seed, 1.0, 1.0, 0, False) == 1


def test_a_seed_repeats_its_tokens(target):
    logits, draws = torch.randn(50, 30), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(kernels.sample(logits).tolist())
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(("name", "value"), [("temperature", -1), ("top_k", 1.5), ("top_p", 1.1)])
def test_bad_options_are_named(name, value):
    with pytest.raises(WaveError, match=f"`{name}` cannot be"):
        kernels.sample(torch.zeros(3), **{name: value})
