"""`wave.print`."""

import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import wave_dsl as wave
from wave_dsl import Memory, Register, f32

M, N = wave.symbols("M N")
X = torch.arange(5.0)[None]


@wave.kernel
def row_sums(x: Memory[M, N], scale: wave.bf16):
    wave.print("of", N, scale, x.dtype)

    @wave.reduction(N, init_args=[Register[M, f32](0)], step=2)
    def total(so_far):
        wave.print(wave.read(x), "joins", so_far)
        return wave.sum(wave.read(x), so_far, dim=N)

    wave.print(total > 5)
    return total


def test_values_sizes_text_and_a_line_for_each_iteration(capsys, assert_same):
    assert_same(row_sums(X, 1.5), X.sum(1))
    assert re.findall(r"test_print.py:\d+ (.*)", capsys.readouterr().out) == [
        "of i64 5 bf16 1.5 torch.float32",
        "N=0:2 f32[M, N] [[0. 1.]] joins f32[M] [0.]",
        "N=2:4 f32[M, N] [[2. 3.]] joins f32[M] [1.]",
        "N=4:5 f32[M, N] [[4.]] joins f32[M] [6.]",
        "i1[M] [ True]",
    ]


@pytest.mark.compiled
@pytest.mark.cpu_suffices
def test_where_it_cannot_print_it_says_so(tmp_path):
    with pytest.raises(wave.WaveError, match="a kernel that prints cannot be saved"):
        row_sums.compile(X, 1).save(tmp_path / "kernel")
    with pytest.raises(wave.WaveError, match="a kernel that prints cannot be tuned"):
        row_sums.with_options(target="cpu").autotune(X, 1)
    with pytest.raises(wave.WaveError, match="to print this takes 100,000,000 elements"):
        row_sums(torch.ones(1, 1).expand(10_000, 10_000), 1)
    with pytest.raises(wave.WaveError, match="cannot be put in a graph"):
        make_fx(lambda x: row_sums.with_options(target="cpu")(x, 1))(X)
    assert not [*tmp_path.iterdir()]


@pytest.mark.compiled
@pytest.mark.cpu_suffices
def test_only_what_loops_have_visited_is_shown(capsys):
    @wave.kernel
    def visit(x: Memory[M, N], stops: Memory[M]):
        @wave.reduction(wave.dim("G", 2), init_args=[0, 0.5], step=1)
        def results(count, half):
            @wave.reduction(N, stop=wave.read(stops) * count)
            def _():
                wave.print(x)

            return count + 1, half

        wave.reduction(N, stop=0)(lambda: wave.print("never"))
        wave.print(results)

    visit(torch.arange(6).view(2, 3), torch.tensor([1, 2]))
    assert re.sub(r"test_print.py:\d+ ", "", capsys.readouterr().out).splitlines() == [
        "G=1:2 N=0:2 i64[M, N]",
        "[[0 --]",
        " [3 4]]",
        "i64 2 f32 0.5",
    ]
