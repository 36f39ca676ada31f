"""A kernel that reads one number from outside, and a module that holds one."""

import torch

import wave_dsl as wave
from wave_dsl import Memory, read

(N,) = wave.symbols("N")


def scaled_by(gain):
    @wave.kernel
    def scale(x: Memory[N]):
        return read(x) * gain()

    return scale


def with_buffer():
    layer = torch.nn.Module()
    layer.register_buffer("gain", torch.tensor(2.0))
    return layer
