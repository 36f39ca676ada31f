"""An elementwise kernel is one loop nest however often it writes, and only its last tile has masks."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read, write

M, N = wave.symbols("M N")


@wave.kernel(dynamic=[M, N], target="cpu")
def momentum(weight: Memory[M, N], speed: Memory[M, N], grad: Memory[N]):
    write(new := read(speed) * 0.5 + read(grad), speed)
    write(read(weight) - new, weight)


@pytest.mark.parametrize("length", [17, 64, 65, 40_001])
def test_nothing_is_staged_and_nothing_past_a_row_is_touched(length):
    whole, grad = torch.randn(2, 3, length + 5), torch.randn(length)
    want = whole.clone()
    want[1, :, :length] = want[1, :, :length] * 0.5 + grad
    want[0, :, :length] -= want[1, :, :length]
    momentum(*whole[..., :length], grad)
    assert torch.equal(whole, want)
    code = momentum.compile(*whole[..., :length], grad)
    assert "Stage" not in code.stages["stage"] and "llvm.store" in code.mlir


@wave.kernel(target="cpu")
def gate_and_slope(x: Memory[M, N]):
    gate = wave.sigmoid(read(x))
    return gate, gate * (1 - gate)


def test_what_two_results_share_stays_in_registers():
    x = torch.randn(3, 1001)
    torch.testing.assert_close(gate_and_slope(x), (x.sigmoid(), x.sigmoid() * (-x).sigmoid()))
    assert "Stage" not in gate_and_slope.compile(x).stages["stage"]
