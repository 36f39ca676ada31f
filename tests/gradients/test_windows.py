"""The gradient of a read at positions that can be solved for is a read too, with no atomics."""

import pytest
import torch
import torch.nn.functional as F

import wave_dsl as wave
from wave_dsl import Memory, constexpr, index, read
from wave_dsl.ops.indexed import Scatter
from wave_dsl.ops.reduce import Contraction

C, FILTERS, N, W = wave.symbols("C F N W")


@wave.kernel
def windowed(x: Memory[C, N], taps: Memory[FILTERS, C, W], labels: Memory[C], formula: constexpr):
    return formula(x, read(taps), read(labels))


def outputs():
    return index(wave.dim("O", N // 2 + 1))


FORMULAS = {
    "a convolution": lambda x, taps, _: wave.mma(read(x, at={N: index(N) + index(W) - 1}), taps, dim=(C, W)),
    "with gaps": lambda x, taps, _: wave.mma(taps, read(x, at={N: outputs() - 2 * index(W)}), dim=(C, W)),
    "of sums": lambda x, taps, _: wave.mma(
        read(x, at={N: index(W) - index(N) + 4}), wave.sum(taps, dim=W), dim=C
    ),
    "depthwise": lambda x, taps, _: wave.sum(read(x, at={N: outputs() + index(W)}) * taps, dim=W),
    "masked": lambda x, taps, _: wave.sum(
        read(x, at={N: index(N) + index(W)}, mask=index(N) % 3 != index(W), fill=read(x)) * taps, dim=W
    ),
    "a stencil": lambda x, *_: read(x, at={N: index(N) - 1}) * read(x) + read(x, at={C: 1 - index(C), N: 0}),
    "a shift for each row": lambda x, _, labels: read(x, at={N: index(N) + labels}) * read(x, at={N: labels}),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_it_is_right_and_scatters_nothing(check, leaves, stages, find, name):
    x, taps, labels = leaves((2, 7), (3, 2, 3), torch.tensor([-2, 5]))
    check(windowed, x, taps, labels, FORMULAS[name])
    grad, backward = windowed(x, taps, labels, FORMULAS[name]), windowed.with_options(target="cpu").backward
    assert not find(stages(backward, grad, x, taps, labels, FORMULAS[name])["trace"], Scatter)


@pytest.mark.parametrize("length,width,summed", [(50, 3, "W"), (3, 50, "N")])
def test_the_shorter_dimension_is_summed(stages, find, length, width, summed):
    @wave.kernel(target="cpu")
    def pool(x: Memory[C], like: Memory[N, W]):
        return read(x, at={C: index(N) + index(W)})

    x, like = torch.ones(52), torch.ones(length, width)
    trace = stages(pool.backward, like, x, like.int())["trace"]
    assert [op.contracted for op in find(trace, Contraction)] == [(summed,)]


def test_a_strided_convolution_on_the_cpu(same, monkeypatch):
    monkeypatch.setenv("WAVE_TARGET", "cpu")

    def strided(x, taps, _):
        return wave.mma(taps, read(x, at={N: 2 * outputs() + index(W) - 1}), dim=(C, W))

    def theirs(x, taps):
        return F.conv1d(x, taps, stride=2, padding=1)

    x, taps = torch.randn(5, 41), torch.randn(6, 5, 3)
    same(lambda x, taps: windowed(x, taps, torch.zeros(5).int(), strided), theirs, x, taps)


def test_the_cpu_adds_whole_rows_without_atomics(same, stages, find):
    @wave.kernel(target="cpu")
    def rows(table: Memory[C, N], ids: Memory[W]):
        return read(table, at={C: read(ids)})

    table, ids = torch.randn(5, 40), torch.tensor([3, 1, 3, 3, 0, 1])
    same(lambda table: rows(table, ids), lambda table: table[ids], table)
    for target, atomic in ("cpu", None), ("cuda:sm_80", "add"):
        trace = stages(rows.with_options(target=target).backward, table[ids], table, ids)["trace"]
        assert [op.atomic for op in find(trace, Scatter)] == [atomic]
