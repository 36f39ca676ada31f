"""Constants that are passed to each launch, where a kernel is kept, saved, tuned or put in a graph."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, WaveError, read

M, N = wave.symbols("M N")


def adding(table):
    @wave.kernel
    def add(x: Memory[M, N]):
        @wave.reduction(M, init_args=[wave.Register[N, wave.f32](0)])
        def total(so_far):
            return wave.sum(read(x) + read(wave.constant(table, [M, N])), so_far, dim=M)

        return wave.cumsum(total, dim=N)

    return add


def test_a_tensor_that_is_only_a_constant_is_neither_compiled_in_nor_compared(lowerings):
    table, x = torch.zeros(4, 8), torch.zeros(4, 8)
    add = adding(table)
    add(x)
    (trace,) = add._jit._traces.values()
    table += 1
    assert trace.guards.hold() and add(x)[0] == 4 and len(lowerings) == 1


@pytest.mark.parametrize("view", [lambda x: x[:4], lambda x: x.T[1:5]])
def test_a_compiled_kernel_and_its_file_keep_the_elements_of_that_moment(view, tmp_path):
    table, x = view(torch.zeros(8, 8)), torch.zeros(4, 8)
    add = adding(table)
    add(x)
    table.copy_(torch.arange(32.0).view(4, 8))
    compiled, want = add.compile(x), table.sum(0).cumsum(0)
    table.zero_()
    compiled.save(tmp_path / "add.wave")
    assert compiled._jit.bound and torch.equal(compiled(x), want)
    assert torch.equal(wave.load(tmp_path / "add.wave")(x), want)
    assert not add(x).any()


def test_a_file_holds_only_so_much(tmp_path):
    x = torch.zeros(1, 1).expand(1 << 12, 1 << 13)
    with pytest.raises(WaveError, match="the limit is 64 MiB"):
        adding(x).compile(x).save(tmp_path / "add.wave")


def test_a_tuned_kernel_still_follows_its_parameter():
    table, x = torch.nn.Parameter(torch.zeros(4, 8)), torch.zeros(4, 8)
    tuned = adding(table).autotune(x, seconds=0)
    table.data += 1
    with torch.no_grad():
        assert tuned(x)[0] == 4


def test_a_graph_follows_a_constant_and_refuses_a_parameter():
    table, x = torch.zeros(4, 8), torch.zeros(4, 8)
    add = adding(table)
    model = torch.compile(lambda x: add(x) + 1, backend="aot_eager", fullgraph=True)
    assert model(x)[0] == 1
    table.data += 1
    assert model(x)[0] == 5
    table.requires_grad_()
    for argument in (x, x.clone().requires_grad_()):
        with pytest.raises(Exception, match="no gradient reaches a constant"):
            model(argument)
