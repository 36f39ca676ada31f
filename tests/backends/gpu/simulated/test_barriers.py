"""What one thread writes to global memory ahead of a barrier, the others see after it."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory
from wave_dsl.backends.gpu.codegen.vendor import Vendor
from wave_dsl.backends.gpu.rocm.codegen import Rocm

M, N = wave.symbols("M N")


@pytest.mark.parametrize("target", ["sim:sm_80", "sim:gfx942", "sim:gfx1100"])
@pytest.mark.parametrize("size,width", [(16, 64), (25, 256)])
def test_a_thread_that_skipped_a_store_reads_again_after_the_barrier(target, size, width, monkeypatch):
    # AMD's tensors are then plain pointers, as those past 2 GiB are.
    monkeypatch.setattr(Rocm, "bind", Vendor.bind)

    @wave.kernel(target=target)
    def update_then_slide(x: Memory[N]):
        wave.dim("M", width)
        wave.write(wave.read(x) + 100, x)
        first = wave.read(x)
        # Without the minimum, which changes no value, LLVM happens to load again.
        return wave.minimum(first, first) + wave.read(x, at={N: wave.index(N) + wave.index(M)})

    x = torch.arange(float(size))
    windows = torch.cat([x + 100, torch.zeros(width - 1)]).unfold(0, width, 1)
    assert torch.equal(update_then_slide(x), windows[:, :1] + windows)
