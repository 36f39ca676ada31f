"""The two limits on any kernel: the peak rate of multiply-adds, and that of moving bytes."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import torch

import wave_dsl as wave
from wave_dsl import Memory, f32
from wave_dsl.targets.names import find_target

M, N, WIDTH = wave.symbols("M N WIDTH")
CHAINS = 12  # more than the units times their latency, and fewer than the registers
TRIPS = 1 << 20


@wave.kernel([wave.WorkgroupConstraint(M, WIDTH)])
def multiply_adds(x: Memory[M, f32], trips: Memory[N], factor: f32):
    @wave.reduction(N, init_args=[wave.read(x) + chain for chain in range(CHAINS)], step=1)
    def chains(*values):
        return [value * factor + factor for value in values]

    return sum(chains)


def peak_run(threads: int, dtype: torch.dtype) -> tuple[Callable[[], object], int]:
    """A call that keeps every thread busy with independent multiply-adds, and the operations it stands for.

    A dot-product instruction for `dtype` is taken to issue as often as a multiply-add, which none exceeds.
    """
    target = find_target(os.environ.get("WAVE_TARGET", "cpu"))
    terms, width = (
        max((dot.terms for dot in target.dots if dot.takes({dtype})), default=1),
        target.vector_bytes // 4,
    )
    x = torch.rand(4 * threads * width)
    call = partial(multiply_adds.with_options(subs={WIDTH: width}), x, torch.empty(1).expand(TRIPS), 0.5)
    torch.testing.assert_close(call(), torch.full_like(x, CHAINS))
    return call, 2 * terms * CHAINS * TRIPS * len(x)


# Of the ways to read memory, this was the fastest: a product takes several rows at once and fetches ahead.
@wave.kernel
def row_products(x: Memory[M, N], weights: Memory[N]):
    return wave.mma(wave.read(x), wave.read(weights), dim=N)


def memory_run(inputs: Sequence[torch.Tensor], result: torch.Tensor) -> Callable[[], object]:
    """A call that reads and writes as many bytes as a case must, so that the same caches hold them."""
    read = sum(x.nbytes for x in inputs if x is not result) // 4
    copied = min(read, result.nbytes // 4)
    source, target = torch.ones(copied), torch.ones(result.nbytes // 4)
    rest = torch.ones((read - copied) // 4096, 4096)
    read_rest = partial(row_products.with_options(dynamic=[M]), rest, torch.ones(4096))
    return lambda: (target[:copied].copy_(source), target[copied:].zero_(), read_rest())
