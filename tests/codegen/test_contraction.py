"""What is fused in the machine code. The simulator stops before instruction selection, so it cannot tell."""

import re

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read

M, N = wave.symbols("M N")

# In PTX, the assembler may fuse whatever does not name its rounding.
FUSED = r"(?m)^\s+(vfn?m(add|sub)|fml[as]|fn?m(add|sub)|v_\w*(fma|mac|mad)\w*_f|fma\.|(mul|add|sub)\.f\d)"


@wave.kernel
def written_apart(a: Memory[M, N], b: Memory[M, N]):
    return read(a) * read(a) - read(b) * read(b)


@wave.kernel
def written_fused(a: Memory[M, N], b: Memory[M, N]):
    return wave.fma(read(a), read(a), read(b))


@wave.kernel
def summed(a: Memory[M, N], b: Memory[M, N]):
    return wave.sum(read(a) * read(b), dim=N)


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cpu:neoverse-n1", "cuda:sm_80", "rocm:gfx942"])
@pytest.mark.parametrize("kernel", [written_apart, written_fused, summed], ids=lambda x: x.__name__)
def test_only_sums_and_fma_are_fused(kernel, target):
    asm = kernel.with_options(target=target).compile(*torch.empty(2, 256, 4096)).asm
    assert bool(re.search(FUSED, asm)) == (kernel is not written_apart)
