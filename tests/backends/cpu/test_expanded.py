"""Arguments with a stride of 0."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read
from wave_dsl.ops.memory import Read

M, N = wave.symbols("M N")


def scaled(x: Memory[M, N], scale: Memory[M, N]):
    return read(x) * (read(scale).to(wave.f32) + 1), read(scale)


@pytest.mark.parametrize("shape", [(1, 70), (50, 1), (1, 1)])
def test_arithmetic_takes_an_expanded_tensor_as_a_broadcast(shape, stages, find):
    kernel = wave.kernel(target="cpu")(scaled)
    x, scale = torch.randn(50, 70), torch.randn(shape).half().expand(50, 70)
    got, copy = kernel(x, scale)
    assert torch.equal(got, x * (scale.float() + 1)) and torch.equal(copy, scale)
    ranks = {len(op.dims) for op in find(stages(kernel, x, scale)["expanded"], Read)}
    assert ranks == {2, 2 - shape.count(1)}


def test_its_version_serves_no_tensor_with_other_strides():
    kernel, x = wave.kernel(target="cpu", static=[])(scaled), torch.randn(50, 70)
    for scale in torch.randn(70).expand(50, 70), torch.randn(50, 70):
        assert torch.equal(kernel(x, scale)[0], x * (scale + 1))
