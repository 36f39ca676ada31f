"""Kernels that ask different things of a launch, each with its arguments and its result in PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, read

M, N, K = wave.symbols("M N K")
LOWEST = torch.finfo(f32).min
GAINS, SHIFTS = torch.tensor([[1.0, -2, 3, -4, 5], [6, 7, 8, 9, 10]])


@wave.kernel
def logsumexp(x: Memory[M, N]):
    @wave.reduction(N, init_args=[Register[M, f32](LOWEST), Register[M, f32](0)])
    def stats(peak, total):
        tile = read(x).to(f32)
        new_peak = wave.max(tile, peak, dim=N)
        return new_peak, wave.sum(wave.exp(tile - new_peak), total * wave.exp(peak - new_peak), dim=N)

    peak, total = stats
    return peak + wave.log(total)


@wave.kernel
def gemm(a: Memory[M, K], b: Memory[K, N]):
    return wave.mma(read(a), read(b), dim=K)


@wave.kernel
def affine(x: Memory[M, N], gain: float, shift: wave.i8):
    gains, shifts = (read(wave.constant(table, (N,))) for table in (GAINS, SHIFTS))
    return read(x) * gains * gain + shifts + shift


@wave.kernel
def highest_total(x: Memory[M, N]):
    """It keeps whole rows: in shared memory if they fit, and otherwise in a workspace."""
    return wave.max(wave.cumsum(read(x), dim=N), dim=N)


@wave.kernel(dynamic=[M, N])
def many(x: Memory[M, N], count: wave.constexpr):
    return [read(x) + i for i in range(count)]


@wave.kernel
def offset_sums(x: Memory[M, N], start: Memory[M]):
    return wave.sum(read(x), read(start), dim=N)


class Case(NamedTuple):
    kernel: wave.Kernel
    draw: Callable
    reference: Callable

    def arguments(self, machine):
        return [machine.place(x) if torch.is_tensor(x) else x for x in self.draw()]

    def check(self, got, arguments):
        on_host = [x.cpu() if torch.is_tensor(x) else x for x in arguments]
        torch.testing.assert_close(got, self.reference(*on_host), check_device=False)


def whole(*shape, dtype=f32):
    """Small integers add up exactly in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


def exact_product(a, b):
    return a.float() @ b.float()


CASES = {
    "logsumexp": Case(logsumexp, lambda: [torch.randn(11, 813)], lambda x: x.logsumexp(1)),
    "split-K": Case(gemm, lambda: [whole(16, 16384).half(), whole(16384, 16).half()], exact_product),
    "constants": Case(
        affine, lambda: [whole(7, 5), 0.5, -3], lambda x, gain, shift: x * GAINS * gain + SHIFTS + shift
    ),
    "workspace": Case(highest_total, lambda: [whole(2, 42_000)], lambda x: x.cumsum(1).amax(1)),
    "shared memory": Case(
        highest_total.with_options(), lambda: [whole(2, 7000)], lambda x: x.cumsum(1).amax(1)
    ),
    "40 buffers": Case(many, lambda: [whole(3, 20), 39], lambda x, count: [x + i for i in range(count)]),
    "empty": Case(offset_sums, lambda: [whole(5, 0), whole(5)], lambda x, start: start),
}
