"""Mistakes in the arguments of a call."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, f32, i8

M, N = wave.symbols("M N")
X, BIAS = torch.ones(3, 5), torch.ones(5)


@wave.kernel
def add(x: Memory[M, N, f32], bias: Memory[N], out: Memory[M, N], n: i8 = 1, tag: wave.constexpr = None):
    wave.write(wave.read(x) + wave.read(bias) + n, out)


MISTAKES = {
    "of rank 2, but got a tensor of shape [5]": lambda out: add(BIAS, BIAS, out),
    "`x` is declared f32 but got a tensor of torch.float16": lambda out: add(X.half(), BIAS, out),
    "torch.complex64, which Wave lacks": lambda out: add(X, BIAS.to(torch.complex64), out),
    "`bias` has dtype torch.complex64": lambda out: add(X, BIAS.to(torch.complex64).conj(), out),
    "dimension N has size 5 in `x` but 4 in `bias`": lambda out: add(X, BIAS[:4], out),
    "dimension M has size 1 in `x` but 3 in `out`": lambda out: add(X[:1], BIAS, out),
    "`x` is on device cpu but `bias` is on meta": lambda out: add(X, BIAS.to("meta"), out),
    "`x` must be a tensor or an array, not list": lambda out: add(X.tolist(), BIAS, out),
    "`bias` must be a tensor or an array, not NoneType": lambda out: add(X, None, out),
    "`x` is not a dense tensor": lambda out: add(X.to_sparse(), BIAS, out),
    "`x` is a lazily negated view": lambda out: add(X.to(torch.complex64).conj().imag, BIAS, out),
    "cannot run under a transform of torch.func": lambda out: torch.func.grad(lambda x: add(x, BIAS, out))(X),
    "under a transform": lambda out: torch.func.grad(lambda _: add(X, BIAS, out))(X),
    "of torch.func": lambda out: torch.vmap(lambda x: add(x, BIAS, out))(X[None]),
    "missing a required argument: 'out'": lambda out: add(X, out),
    "unexpected keyword argument 'm'": lambda out: add(X, BIAS, out, m=1),
    "`n` is a scalar of type i8, but got 1.5": lambda out: add(X, BIAS, out, 1.5),
    "an integer from -128 to 127": lambda out: add(X, BIAS, out, 128),
    "but got a Tensor": lambda out: add(X, BIAS, out, BIAS),
    "constexpr `tag` cannot be a list": lambda out: add(X, BIAS, out, tag=(1, [2])),
    "constexpr `tag` cannot be a Tensor": lambda out: add(X, BIAS, out, tag=X),
    "several of its elements share one address": lambda out: add(X, BIAS, out[0].expand(3, 5)),
    "`out` is written, and overlaps `bias`": lambda out: add(X, out[1], out),
    "`out` requires grad": lambda out: add(X, BIAS, out.requires_grad_()),
}


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message, blamed):
    out = torch.zeros(3, 5)
    with blamed(MISTAKES[message], message):
        MISTAKES[message](out)
    assert not out.any()


def test_an_unknown_target_in_the_environment(blamed, monkeypatch):
    def call():
        add(X, BIAS, X.clone())  # here

    monkeypatch.setenv("WAVE_TARGET", "abacus")
    with blamed(call, "unknown target 'abacus'"):
        call()
