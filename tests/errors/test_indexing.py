"""Mistakes with positions, new dimensions, scans, selections and constants."""

import operator

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, f8e4m3, i1, index, read

M, N, K = wave.symbols("M N K")


def halves():
    return wave.dim("a", 2), wave.dim("b", N // 2)


def scan(combine, x):
    return combine, (read(x), read(x))


MISTAKES = {
    "at as a list": ("at= must be a dict", lambda x, out: read(x, at=[0, 1])),
    "at of another dimension": ("at= names N, which `out` [M] lacks", lambda x, out: read(out, at={N: 0})),
    "float positions": ("must be integers, not f32", lambda x, out: read(out, at={M: read(x)})),
    "scatter too wide": (
        "the value has dimension N",
        lambda x, out: wave.write(read(x), out, at={M: index(M)}),
    ),
    "size over zero": ("a size is divided by zero", lambda x, out: wave.dim("G", M // 0)),
    "size over a size of zero": ("G is divided by zero", lambda x, out: wave.dim("G", M // (N - 5))),
    "size modulo a size of zero": ("G is divided by zero", lambda x, out: wave.dim("G", M % (N - 5))),
    "negative size": ("would have size -2", lambda x, out: wave.dim("G", M - N)),
    "endless size": ("from 0 to 2**62", lambda x, out: wave.dim("G", 2**63 - 1)),
    "size that wraps in u32": (
        "N has size 5 in `x` but 4294967295",
        lambda x, out: wave.dim("N", wave.cast(N, wave.u32) - 6),
    ),
    "fractional size": ("must be an integer, not f64", lambda x, out: wave.dim("G", N / 2)),
    "size from data": ("depends on what the kernel reads", lambda x, out: wave.dim("G", index(N))),
    "second size": ("N has size 5 in `x` but 4 in wave.dim", lambda x, out: wave.dim("N", 4)),
    "symbol as a name": ("no name for a dimension", lambda x, out: wave.dim(K, 4)),
    "uneven factors": (
        "N has size 5, but its factors a x b make 2 x 2",
        lambda x, out: wave.split(x, N, halves()),
    ),
    "unsized factor": ("K has no size", lambda x, out: wave.split(x, N, (K,))),
    "factor in use": ("already has dimension M", lambda x, out: wave.split(read(x), N, (M, K))),
    "merge of the absent": ("no dimension N in [M]", lambda x, out: wave.merge(read(out), (M, N), K)),
    "merged memory": ("Read it first", lambda x, out: wave.merge(x, (M, N), K)),
    "too many picks": (
        "cannot pick 6 of the 5",
        lambda x, out: wave.topk(read(x), dim=N, into=wave.dim("k", 6)),
    ),
    "picks into a dimension in use": ("into= is a new one", lambda x, out: wave.topk(read(x), dim=N, into=M)),
    "argmax of nothing": (
        "cannot pick 1 of the 0",
        lambda x, out: wave.argmax(index(z := wave.dim("z", 0)), dim=z),
    ),
    "scan of the absent": ("cannot scan along N", lambda x, out: wave.cumsum(read(out), dim=N)),
    "scan of too many": ("its function returns 4", lambda x, out: wave.scan(*scan(operator.add, x), dim=N)),
    "scan to another dtype": ("returns i1", lambda x, out: wave.scan(operator.lt, read(x), dim=N)),
    "scan that reduces": (
        "element by element",
        lambda x, out: wave.scan(lambda a, b: wave.sum(a, dim=M), read(x), dim=N),
    ),
    "scan that looks aside": (
        "varies along N",
        lambda x, out: wave.scan(lambda a, b: a + read(x), read(x), dim=N),
    ),
    "bitcast to fewer bits": ("same number of bits", lambda x, out: wave.bitcast(read(x), wave.f16)),
    "rescale of floats": ("its `x` is f32", lambda x, out: wave.rescale(read(x), 1, 1)),
    "real multiplier": ("its `multiplier` is f64", lambda x, out: wave.rescale(index(N), 0.5, 1)),
    "long shift": ("cannot shift by 64", lambda x, out: wave.rescale(index(N), 1, 64)),
    "arithmetic on fp8": ("f8e4m3 is a storage type", lambda x, out: read(x).to(f8e4m3) + 1),
    "sum of fp8": ("f8e4m3 is a storage type", lambda x, out: wave.sum(read(x).to(f8e4m3), dim=N)),
    "constant of a list": ("needs a dense tensor", lambda x, out: wave.constant([1], (K,))),
    "constant of another rank": ("has shape [2]", lambda x, out: wave.constant(torch.ones(2), (K, N))),
    "constant of another size": ("but 2 in a constant", lambda x, out: wave.constant(torch.ones(2), (N,))),
    "written constant": ("cannot be written", lambda x, out: wave.write(0, wave.constant(torch.ones(2), K))),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(name, refused_in_a_kernel):
    message, mistake = MISTAKES[name]
    refused_in_a_kernel(mistake, message)


@pytest.mark.usefixtures("target")
def test_factors_are_checked_again_for_a_version_of_any_size(blamed):
    def factor(x: Memory[N]):
        return read(wave.split(x, N, halves()))  # here

    kernel = wave.kernel(dynamic=[N])(factor)
    kernel(torch.ones(40))
    with blamed(factor, "N has size 41"):
        kernel(torch.ones(41))


@pytest.mark.usefixtures("target")
def test_a_tile_cannot_be_split(blamed):
    def factor(x: Memory[N]):
        @wave.reduction(N)
        def _():
            wave.split(read(x), N, halves())  # here

    with blamed(factor, "has only a tile of it"):
        wave.kernel(factor)(torch.ones(40))


@pytest.mark.usefixtures("target")
def test_rows_with_their_own_bounds_cannot_be_split(blamed):
    def factor(x: Memory[N, K]):
        @wave.reduction(K, stop=index(N))
        def _():
            wave.split(read(x), N, halves())  # here

    with blamed(factor, "whose bounds vary along it"):
        wave.kernel(factor)(torch.ones(4, 4))


@pytest.mark.usefixtures("target")
def test_booleans_have_no_atomics(blamed):
    def mark(flags: Memory[N, i1]):
        wave.atomic_max(True, flags)  # here

    with blamed(mark, "atomic_max is not defined on i1"):
        wave.kernel(mark)(torch.zeros(4, dtype=i1))


def test_leading_dimensions_must_agree(blamed):
    @wave.kernel
    def add(x: Memory[..., N], y: Memory[..., N]):
        return read(x) + read(y)

    def call():
        add(torch.ones(2, 3, 4), torch.ones(3, 4))  # here

    with blamed(call, "`y` is Memory[..., N], of rank 3 here"):
        call()
