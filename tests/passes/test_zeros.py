"""A memory of `wave.zeros` is filled only if a zero can be seen."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read, write

M, N = wave.symbols("M N")


def by_position(x, out, **options):
    wave.loop(N, **options)(lambda: write(read(x), out))


CASES = {
    "written whole": (lambda x, out: write(read(x), out), False),
    "by position": (lambda x, out: by_position(x, out, reverse=True), False),
    "by tile": (lambda x, out: wave.reduction(N)(lambda: write(read(x), out)), False),
    "within bounds": (lambda x, out: by_position(x, out, start=1), True),
    "until": (lambda x, out: by_position(x, out, until=lambda: read(x) > 0), True),
    "masked": (lambda x, out: write(1, out, mask=read(x) > 0), True),
    "read first": (lambda x, out: write(read(out) + read(x), out), True),
    "added to": (lambda x, out: wave.atomic_add(read(x), out), True),
    "in no trips": (lambda x, out: wave.loop(0)(lambda: write(read(x), out)), True),
}


@pytest.mark.parametrize("action,is_filled", CASES.values(), ids=CASES)
def test_the_fill_is_a_launch_of_its_own_or_nothing(action, is_filled):
    @wave.kernel
    def kernel(x: Memory[M, N]):
        action(x, out := wave.zeros((M, N), wave.f32))
        return out

    assert len(kernel.compile(torch.ones(3, 5))._jit.launches) == 1 + is_filled
