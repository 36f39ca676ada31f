"""Cases whose result is no function of their arguments: an optimizer's step, and dropout."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from case import Case

from wave_dsl import kernels


def gpt2_shapes(width: int = 768, layers: int = 12, words: int = 50257, context: int = 1024) -> list[tuple]:
    """The 148 parameters of the smallest GPT-2, with 124 million elements."""
    norm, sizes = [(width,)] * 2, [(1, 3), (1, 1), (1, 4), (4, 1)]
    linears = [shape for a, b in sizes for shape in ((a * width, b * width), (b * width,))]
    return [(words, width), (context, width), *(norm * 2 + linears) * layers, *norm]


class Step(Case):
    """`ours` and `eager` make an optimizer of the `arguments`. Both step the very same tensors."""

    def __init__(self, name: str, params: list[torch.Tensor]) -> None:
        super().__init__(name, 1.0, kernels.AdamW, partial(torch.optim.AdamW, fused=True), (*params,))
        self.roofline_goal = None  # the limit knows nothing of the optimizer's state
        for param in params:
            param.grad = torch.randn_like(param)
        self.optimizer, self.peer = self.ours(params), self.eager(params)
        self.peer.state = self.optimizer.state

    def call_ours(self) -> torch.Tensor:
        self.optimizer.step()
        return self.arguments[0]

    def peers(self) -> dict[str, Callable[[], Any]]:
        return {"fused=True": self.peer.step}

    def check(self, contenders: dict[str, Callable[[], Any]]) -> None:
        copies = [param.clone() for param in self.arguments]
        for copy, param in zip(copies, self.arguments):
            copy.grad = param.grad
        reference = self.eager(copies)
        for _ in range(2):
            reference.step(), self.call_ours()
        torch.testing.assert_close([*self.arguments], copies)


@dataclass
class Dropout(Case):
    p: float = 0.1

    def check(self, contenders: dict[str, Callable[[], Any]]) -> None:
        (x,) = self.arguments
        for name, call in contenders.items():
            got = call()
            torch.testing.assert_close(got, x * (got != 0) / (1 - self.p))
            assert abs((got == 0).double().mean() - self.p) < 0.002, name


def training_cases() -> Iterator[Case]:
    ours, eager = (partial(side.dropout, p=Dropout.p) for side in (kernels, F))
    yield Dropout("dropout 4096x768", 1.0, ours, eager, (torch.randn(4096, 768),))
    yield Step("AdamW, GPT-2's 148 tensors", [torch.randn(shape) for shape in gpt2_shapes()])
