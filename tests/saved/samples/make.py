"""Writes the sample of the current format. A sample that has been released is never written again."""

from pathlib import Path

import torch

import wave_dsl as wave
from wave_dsl.saved.archive import FORMAT

SOURCE = """
M, N, TAPS = wave.symbols("M N TAPS")

@wave.kernel(dynamic=[M], target="cpu:x86-64-v2")
def sample(
    x: wave.Memory[M, N, wave.f32], counts: wave.Memory[()], long: wave.Memory[...],
    absent: wave.Memory[N] = None, *, groups: int, gain: wave.f32 = 2.0,
    options: wave.constexpr = (1.5, "max", torch.float64),
):
    G, C = wave.dim("G", groups), wave.dim("C", N // groups)
    taps = wave.read(wave.constant(torch.tensor([1.0, 2.0]), [TAPS]))
    pooled = wave.sum(wave.read(wave.split(x, N, (G, C))), dim=C) * wave.sum(taps, dim=TAPS) * gain
    wave.write(wave.read(counts) + 1, counts)
    total = wave.sum(wave.read(long), dim=...)
    return (pooled * options[0]).to(options[2]), wave.argmax(wave.read(x), dim=N), total

arguments = torch.ones(20, 6), torch.zeros(()), torch.ones(1 << 21)
sample.compile(*arguments, groups=2).save(path)
"""

scope = {"wave": wave, "torch": torch, "path": Path(__file__).with_name(f"format-{FORMAT}.wave")}
exec(compile(SOURCE, "sample.py", "exec"), scope)  # so that the MLIR's locations hold no folder
