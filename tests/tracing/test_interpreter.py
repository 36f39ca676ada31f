"""What only the interpreter does. Its results are checked in tests/kernel."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory

(N,) = wave.symbols("N")


def test_print_shows_the_values_of_each_tile(capsys, lowerings):
    @wave.kernel([wave.TilingConstraint(N, 2)], target="interpret")
    def show(x: Memory[N]):
        wave.reduction(N)(lambda: print(wave.read(x) * 2))

    show(torch.tensor([1.0, 2.0, 3.5]))
    assert capsys.readouterr().out == "Register(f32[N], tensor([2., 4.]))\nRegister(f32[N], tensor([7.]))\n"
    assert not lowerings


def test_the_users_own_exception_passes_through_and_nothing_is_written():
    @wave.kernel(target="interpret")
    def fail(out: Memory[N]):
        wave.write(1, out)
        raise ValueError("mine")

    out = torch.zeros(3)
    with pytest.raises(ValueError, match="mine"):
        fail(out)
    assert not out.any()


def test_autocast_does_not_lower_the_precision():
    @wave.kernel(target="interpret")
    def dot(x: Memory[N]):
        return wave.mma(wave.read(x), wave.read(x), dim=N)

    with torch.autocast("cpu", torch.bfloat16):
        assert dot(torch.tensor([1001.0, 1.0])) == 1001**2 + 1


def test_one_element_that_was_read_does_not_follow_a_later_write():
    @wave.kernel(target="interpret")
    def pop(x: Memory[N]):
        wave.write(wave.read(x) + 1, x)
        first = wave.read(x, at={N: 0})
        wave.write(0, x)
        return first

    assert pop(torch.ones(3)) == 2
