"""The README's kernel with its gradients, a GEMM and the library's attention, each against float64."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from wave_dsl import kernels


@pytest.fixture
def device(monkeypatch):
    torch.manual_seed(0)
    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setenv("WAVE_TARGET", "sim:sm_90a")
    return "cpu"


def assert_near(got, want, tolerance):
    torch.testing.assert_close(got.cpu().double(), want, rtol=tolerance, atol=tolerance)


def test_the_readmes_kernel(device):
    readme = Path(__file__).parents[1].joinpath("README.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)\nq, k, v =", readme, re.DOTALL)[1], names)
    qkv = torch.randn(3, 1, 150, 16)
    theirs, ours = qkv.double().requires_grad_(), qkv.to(device).requires_grad_()
    got, want = names["attention"](*ours), F.scaled_dot_product_attention(*theirs, is_causal=True)
    assert_near(got, want, 1e-5)
    assert_near(*torch.autograd.grad([got.square().sum(), want.square().sum()], [ours, theirs]), 1e-4)


def test_a_gemm(device):
    a, b = torch.randn(300, 520).half(), torch.randn(520, 264).half()
    assert_near(kernels.matmul(a.to(device), b.to(device)), a.double() @ b.double(), 1e-3)


def test_an_attention(device):
    qkv = torch.randn(3, 2, 2, 300, 64).half()
    got = kernels.scaled_dot_product_attention(*qkv.to(device), is_causal=True)
    assert_near(got, F.scaled_dot_product_attention(*qkv.double(), is_causal=True), 2e-3)
