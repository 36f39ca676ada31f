"""Faults planted in the compiler, which the simulator must bring to light."""

import dataclasses

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory
from wave_dsl.ir.layout import Layout
from wave_dsl.jit import options
from wave_dsl.targets.names import find_target
from wave_dsl.transforms import barriers

M, N, K = wave.symbols("M N K")
TARGETS = ["sim:gfx942", "sim:gfx1100", "sim:sm_80"]


@wave.kernel
def product(a: Memory[M, K], b: Memory[N, K]):
    return wave.mma(wave.read(a), wave.read(b), dim=K)


def is_right(target):
    a, b = torch.randint(-3, 4, (2, 64, 96)).half()
    return torch.equal(product.with_options(target=target)(a, b), a.float() @ b.float().T)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dropped", [0, 1])
def test_each_barrier_of_a_product_is_missed(dropped, target, monkeypatch):
    """One publishes the staged operands, and one keeps them until every wave has read them."""
    insert = barriers._Insert

    def all_but_one(program, before):
        assert len(before) == 2
        return insert(program, {op: kind for i, (op, kind) in enumerate(before.items()) if i != dropped})

    monkeypatch.setattr(barriers, "_Insert", all_but_one)
    with pytest.raises(wave.WaveError, match="barrier"):
        is_right(target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_wrong_lane_layout_gives_wrong_numbers(target, monkeypatch):
    assert is_right(target)
    real = find_target(target)
    instruction = real.matrix_instructions[0]
    rows_reversed = {dim: digits[::-1] if dim == "m" else digits for dim, digits in instruction.c.digits}
    wrong = dataclasses.replace(real, matrix_instructions=(instruction._replace(c=Layout.of(rows_reversed)),))
    monkeypatch.setattr(options, "find_target", lambda name: wrong)
    assert not is_right(target)
