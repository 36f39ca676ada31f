"""Derived gradients are compared with finite differences, or with PyTorch's.

The interpreter runs them, or with --targets each one named.
"""

import pytest
import torch
from torch.testing import assert_close


def pytest_generate_tests(metafunc):
    if targets := metafunc.config.getoption("targets"):
        metafunc.parametrize("_target", targets.split(","), indirect=True)


@pytest.fixture(autouse=True)
def _target(request, monkeypatch, _same_start):
    monkeypatch.setenv("WAVE_TARGET", getattr(request, "param", "interpret"))


@pytest.fixture
def leaves():
    """A function from shapes to f64 tensors that require grad. What is no shape is passed on."""

    def make(x):
        return torch.randn(x, dtype=torch.float64, requires_grad=True) if isinstance(x, tuple) else x

    return lambda *shapes: [*map(make, shapes)]


@pytest.fixture
def check(leaves):
    """The first two derivatives of a kernel are those of finite differences."""

    def check(kernel, *shapes, twice=True):
        arguments = leaves(*shapes)
        assert torch.autograd.gradcheck(kernel, arguments, fast_mode=True)
        assert not twice or torch.autograd.gradgradcheck(kernel, arguments, fast_mode=True)

    return check


@pytest.fixture
def gradients():
    """A function from a function and its arguments to the gradients of the floats, for a fixed push."""

    def gradients(function, *arguments):
        copies = [x.detach().clone() if torch.is_tensor(x) else x for x in arguments]
        floats = [x.requires_grad_() for x in copies if torch.is_tensor(x) and x.is_floating_point()]
        result = function(*copies)
        push = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
        return torch.autograd.grad(result, floats, push.to(result.dtype), materialize_grads=True)

    return gradients


@pytest.fixture
def same(gradients):
    """Two functions have the same gradients."""

    def same(ours, theirs, *arguments, **tolerances):
        assert_close(gradients(ours, *arguments), gradients(theirs, *arguments), equal_nan=True, **tolerances)

    return same
