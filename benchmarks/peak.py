"""The CPU's peak rate of f32 multiply-adds: a loop of independent ones that touches no memory."""

from collections.abc import Callable
from functools import partial

import torch

import wave_dsl as wave
from wave_dsl import Memory, f32

M, N = wave.symbols("M N")
WIDTH = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
CHAINS = 12  # more than the units times their latency, and fewer than the registers
TRIPS = 1 << 20


@wave.kernel([wave.WorkgroupConstraint(M, WIDTH)])
def multiply_adds(x: Memory[M, f32], trips: Memory[N], factor: f32):
    @wave.reduction(N, init_args=[wave.read(x) + chain for chain in range(CHAINS)], step=1)
    def chains(*values):
        return [value * factor + factor for value in values]

    return sum(chains)


def peak_run(threads: int) -> tuple[Callable[[], object], int]:
    """A call that keeps every thread busy, and the floating-point operations that it does."""
    x = torch.rand(4 * threads * WIDTH)
    call = partial(multiply_adds.with_options(), x, torch.empty(1).expand(TRIPS), 0.5)
    torch.testing.assert_close(call(), torch.full_like(x, CHAINS))
    return call, 2 * CHAINS * TRIPS * len(x)
