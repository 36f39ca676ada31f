"""A constant whose tensor is on the GPU is passed to the launch, so that nothing waits."""

import pytest
import torch

import wave_dsl as wave

M, N = wave.symbols("M N")

VIEWS = {
    "whole rows": lambda x: x[:3],
    "transposed": lambda x: x.T[:3],
    "off a 16-byte boundary": lambda x: x.flatten()[1:25].view(3, 8),
}


def adding(table, x):
    """A warm kernel, whose table has gone up by 1."""

    @wave.kernel
    def add(x: wave.Memory[M, N]):
        return wave.read(x) + wave.read(wave.constant(table, [M, N]))

    add(x)
    table += 1  # a stand-in's tensors are on the CPU, and those are bound once they have changed
    add(x)
    return add


@pytest.mark.parametrize("view", VIEWS)
def test_a_call_does_not_wait_and_a_file_has_the_elements(machine, view, tmp_path):
    table, x = VIEWS[view](machine.place(torch.arange(64.0).view(8, 8))), machine.place(torch.ones(3, 8))
    add = adding(table, x)
    with machine.new_stream(), machine.busy() as is_busy:
        result = add(x)
        assert is_busy()
    machine.synchronize()
    add.compile(x).save(tmp_path / "add.wave")
    assert torch.equal(result, x + table) and torch.equal(wave.load(tmp_path / "add.wave")(x), result)


def test_a_graph_follows_the_table(machine):
    table, x = machine.place(torch.zeros(3, 8)), machine.place(torch.ones(3, 8))
    add = adding(table, x)
    with machine.capture() as replay:
        result = add(x)
    table += 1
    replay()
    assert torch.equal(result, x + 2)
