"""Kernels that the library does not have, as a user would write them: with no constraints."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from case import Case
from torch import randn

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, read

H, M, N, K = wave.symbols("H M N K")


@wave.kernel
def nearest(points: Memory[M, K], centres: Memory[N, K]):
    squares = wave.sum(read(centres) * read(centres), dim=K)
    return wave.argmax(2 * wave.mma(read(points), read(centres), dim=K) - squares, dim=N)


@wave.kernel
def column_norms(x: Memory[M, N]):
    return wave.sqrt(wave.sum(read(x) * read(x), dim=M))


@wave.kernel
def transpose(x: Memory[M, N]):
    return wave.permute(read(x), (N, M))


@wave.kernel
def biased_attention(q: Memory[H, M, K], k: Memory[H, N, K], v: Memory[H, N, K], bias: Memory[H, M, N]):
    start = [Register[H, M, f32](torch.finfo(f32).min), Register[H, M, f32](0), Register[H, M, K, f32](0)]

    @wave.reduction(N, init_args=start)
    def online(peak, total, acc):
        scores = wave.mma(read(q), read(k), dim=K) * K**-0.5 + read(bias)
        top = wave.max(scores, peak, dim=N)
        weights, decay = wave.exp(scores - top), wave.exp(peak - top)
        return top, wave.sum(weights, total * decay, dim=N), wave.mma(weights, read(v), acc * decay)

    return online[2] / online[1]


@wave.kernel
def manhattan(a: Memory[M, K], b: Memory[N, K]):
    return wave.sum(abs(read(a) - read(b)), dim=K)


@wave.kernel
def log_cumsum_exp(x: Memory[M, N]):
    return wave.log(wave.cumsum(wave.exp(read(x)), dim=N))


def eager_nearest(points: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    return torch.addmm(-centres.square().sum(1), points, centres.T, alpha=2).argmax(1)


def eager_biased_attention(*tensors: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(*(x[None] for x in tensors))[0]


def custom_cases() -> Iterator[Case]:
    # Whole numbers, so that every side finds the same nearest centre.
    points, centres = (torch.randint(-50, 50, (count, 64)).float() for count in (4096, 1000))
    flops = 2 * points.numel() * len(centres)
    yield Case("nearest of 1000, 4096x64", 1.0, nearest, eager_nearest, (points, centres), flops)
    x = randn(2000, 1500)
    yield Case("column norms 2000x1500", 1.0, column_norms, lambda x: x.square().sum(0).sqrt(), (x,))
    yield Case("transpose 2000x1500", 1.0, transpose, lambda x: x.T.contiguous(), (x,))
    tensors, flops = (*randn(3, 12, 512, 64), randn(12, 512, 512)), 4 * 12 * 512 * 512 * 64
    yield Case(
        "biased attention 12x512x64", 1.0, biased_attention, eager_biased_attention, tensors, flops, 0.75
    )
    pair = (*randn(2, 512, 128),)
    yield Case("L1 distances 512x512x128", 1.0, manhattan, lambda a, b: (a[:, None] - b).abs().sum(2), pair)
    yield Case("log, cumsum, exp 2000x1500", 1.0, log_cumsum_exp, lambda x: x.exp().cumsum(1).log(), (x,))
