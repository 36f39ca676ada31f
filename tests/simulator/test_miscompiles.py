"""Faults planted in the compiler, which the simulator must bring to light."""

import dataclasses

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory
from wave_dsl.backends.gpu import pipeline
from wave_dsl.backends.gpu.ops import Barrier
from wave_dsl.ir.layout import Layout
from wave_dsl.ops.loop import Reduction
from wave_dsl.passes.base import Pass
from wave_dsl.targets import detection
from wave_dsl.targets.names import find_target

M, N, K = wave.symbols("M N K")
TARGETS = ["sim:gfx942", "sim:gfx1100", "sim:sm_80"]


@wave.kernel
def product(a: Memory[M, K], b: Memory[N, K]):
    return wave.mma(wave.read(a), wave.read(b), dim=K)


def is_right(target):
    a, b = torch.randint(-3, 4, (2, 64, 320)).half()
    return torch.equal(product.with_options(target=target)(a, b), a.float() @ b.float().T)


@pytest.mark.parametrize("target", TARGETS)
def test_each_barrier_in_a_products_loop_is_missed(target, monkeypatch, find):
    place, dropped, inside = pipeline.place_barriers, 0, [None]

    class Drop(Pass):
        def rewrite(self, op):
            return op if op is inside[dropped] else super().rewrite(op)

    def all_but_one(*arguments):
        program = place(*arguments)
        inside[:] = find(find(program, Reduction)[0], Barrier)
        return Drop(program).run()

    monkeypatch.setattr(pipeline, "place_barriers", all_but_one)
    while dropped < len(inside):
        with pytest.raises(wave.WaveError, match="barrier"):
            is_right(target)
        dropped += 1


@pytest.mark.parametrize("target", TARGETS)
def test_a_wrong_lane_layout_gives_wrong_numbers(target, monkeypatch):
    assert is_right(target)
    real = find_target(target)
    instruction = real.matrix_instructions[0]
    rows_reversed = {dim: digits[::-1] if dim == "m" else digits for dim, digits in instruction.c.digits}
    wrong = dataclasses.replace(real, matrix_instructions=(instruction._replace(c=Layout.of(rows_reversed)),))
    monkeypatch.setattr(detection, "find_target", lambda name: wrong)
    assert not is_right(target)
