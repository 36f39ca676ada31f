"""Positions are computed in 32 bits only where their range allows."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, i32, i64
from wave_dsl.ops.elementwise import Elementwise

M, N = wave.symbols("M N")


@pytest.mark.parametrize(
    "factor,length,dynamic,dtype",
    [
        (2, 100, [], i32),
        (2**25, 100, [], i64),
        (2, 100, [N], i32),
        (2**20, 100, [N], i64),
        (1, 2**32, [], i64),
    ],
    ids=["small", "large product", "dynamic", "large for its class", "long dimension"],
)
def test_the_width_of_a_comparison_of_positions(factor, length, dynamic, dtype, stages, find):
    @wave.kernel(dynamic=dynamic)
    def mask(x: Memory[M, N]):
        return wave.index(N) * factor > wave.index(M)

    program = stages(mask, torch.empty(1).expand(5, length))["narrow"]
    (comparison,) = (op for op in find(program, Elementwise) if op.function == "lt")
    assert comparison.operands[0].dtype == dtype
