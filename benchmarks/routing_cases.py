"""Cases that put things in order: sorting, sampling, and a mixture of experts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from case import Case
from torch import Tensor, randn

from wave_dsl import kernels

TOP_P = 0.9


def sample_nucleus(logits: Tensor) -> Tensor:
    ordered, tokens = logits.sort(descending=True)
    weights = ordered.softmax(1)
    return tokens.gather(1, (weights * (weights.cumsum(1) - weights < TOP_P)).multinomial(1))[:, 0]


class Sampling(Case):
    def check(self, contenders: dict[str, Callable[[], Any]]) -> None:
        """The probability of the likelier tokens is spread evenly below `TOP_P`."""
        weights = self.arguments[0].double().softmax(1)
        for name, call in contenders.items():
            drawn = (weights.gather(1, call()[:, None]) for _ in range(16))
            before = torch.stack([(weights * (weights > x)).sum(1) for x in drawn])
            assert before.max() < TOP_P + 1e-4 and abs(before.mean() - TOP_P / 2) < 0.1, name


def expert_by_expert(x: Tensor, router: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    best, experts = F.linear(x, router).topk(2)
    weights, out = best.softmax(1), torch.zeros_like(x)
    for e in range(len(router)):
        tokens, choices = torch.where(experts == e)
        rows = x[tokens]
        hidden = F.silu(F.linear(rows, gate[e])) * F.linear(rows, up[e])
        out.index_add_(0, tokens, F.linear(hidden, down[e]) * weights[tokens, choices, None])
    return out


def routing_cases() -> Iterator[Case]:
    for shape in (2000, 512), (4, 131072):
        ours, eager = (lambda x, side=side: side.sort(x).values for side in (kernels, torch))
        yield Case("sort {}x{}".format(*shape), 1.5, ours, eager, (randn(shape),))
    ours = partial(kernels.sample, top_p=TOP_P)
    yield Sampling("top-p 8x128256", 2.0, ours, sample_nucleus, (2 * randn(8, 128256),))
    weights = randn(8, 512) / 23, *randn(2, 8, 1024, 512) / 23, randn(8, 512, 1024) / 32
    for tokens in 16, 1024:
        ours, arguments = partial(kernels.mixture_of_experts, top_k=2), (randn(tokens, 512), *weights)
        flops = 2 * tokens * 2 * 3 * 512 * 1024
        name = f"8 experts, top 2, {tokens} tokens"
        yield Case(name, 1.2, ours, expert_by_expert, arguments, flops, roofline_goal=float("inf"))
