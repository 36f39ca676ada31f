"""Attention as a plain formula, beside the loop that a person would write for it."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from case import Case

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, index, read

H, M, N, D, E = wave.symbols("H M N D E")
GOAL = 0.95
WINDOW = 256
MASKS = "full", "causal", "windowed"


@wave.kernel
def by_formula(q: Memory[H, M, D], k: Memory[H, N, D], v: Memory[H, N, E], mask: wave.constexpr):
    scores = wave.mma(read(q), read(k), dim=D) * D**-0.5
    if mask != "full":
        scores = wave.where(index(N) <= index(M), scores, -math.inf)
    if mask == "windowed":
        scores = wave.where(index(M) - index(N) < WINDOW, scores, -math.inf)
    weights = wave.exp(scores - wave.max(scores, dim=N))
    return (wave.mma(weights.to(v.dtype), read(v), dim=N) / wave.sum(weights, dim=N)).to(q.dtype)


@wave.kernel
def by_loop(q: Memory[H, M, D], k: Memory[H, N, D], v: Memory[H, N, E], mask: wave.constexpr):
    empty = [Register[H, M, f32](torch.finfo(f32).min), Register[H, M, f32](0), Register[H, M, E, f32](0)]
    start = index(M) + 1 - WINDOW if mask == "windowed" else None

    @wave.reduction(N, init_args=empty, start=start, stop=None if mask == "full" else index(M) + 1)
    def online(peak, total, acc):
        scores = wave.mma(read(q), read(k), dim=D) * D**-0.5
        top = wave.max(scores, peak, dim=N)
        weights, decay = wave.exp(scores - top), wave.exp(peak - top)
        total = wave.sum(weights, total * decay, dim=N)
        return top, total, wave.mma(weights.to(v.dtype), read(v), acc * decay)

    return (online[2] / online[1]).to(q.dtype)


def visible(queries: int, keys: int, mask: str) -> torch.Tensor:
    seen = torch.ones(queries, keys, dtype=torch.bool)
    return seen if mask == "full" else seen.tril().triu(1 - (WINDOW if mask == "windowed" else queries))


def eager(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: str) -> torch.Tensor:
    return F.scaled_dot_product_attention(q[None], k[None], v[None], visible(q.shape[1], k.shape[1], mask))[0]


class BesideTheLoop(Case):
    def peers(self) -> dict[str, Callable[[], Any]]:
        return self.more_peers


def attention(name: str, mask: str, heads: int, queries: int, keys: int, width: int) -> Case:
    tensors = torch.randn(heads, queries, width), *torch.randn(2, heads, keys, width)
    return BesideTheLoop(
        name,
        GOAL,
        partial(by_formula.with_options(), mask=mask),
        partial(eager, mask=mask),
        tensors,
        flops=4 * heads * width * int(visible(queries, keys, mask).sum()),
        roofline_goal=math.inf,
        more_peers={"the loop": partial(by_loop.with_options(), *tensors, mask)},
    )


def formula_cases() -> Iterator[Case]:
    for heads, tokens in (8, 1024), (2, 8192):
        for mask in MASKS:
            yield attention(f"{mask}, {heads}x{tokens}x64", mask, heads, tokens, tokens, 64)
    yield attention("decoding, 32x1x2048x128", "full", 32, 1, 2048, 128)
    yield attention("decoding, 1x1x65536x128", "full", 1, 1, 65536, 128)
