"""Ordinary kernels that a plain schedule would make many times slower than they need be."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import irregular_kernels as own
import torch
import torch.nn.functional as F
from case import Case
from formula_cases import BesideTheLoop
from torch import Tensor, randn

from wave_dsl import kernels

BESIDE_WAVE = 0.8
"""The goal where the peer is the same kernel in a plainer form."""


class AdamStep(Case):
    def __init__(self, *shape: int) -> None:
        name = f"Adam, {'x'.join(map(str, shape))}"
        super().__init__(name, 1.0, own.adam, own.adam, (*torch.rand(4, *shape),), roofline_goal=None)

    def peers(self) -> dict[str, Callable[[], Any]]:
        weight = self.arguments[0].clone()
        weight.grad = self.arguments[1]
        return {"fused=True": torch.optim.Adam([weight], fused=True).step}

    def check(self, contenders: dict[str, Callable[[], Any]]) -> None:
        weight, grad, mean, square = (x.double() for x in self.arguments)
        mean, square = mean.lerp(grad, 0.1), square.lerp(grad * grad, 0.001)
        self.call_ours()
        want = weight - 1e-3 * mean / (square.sqrt() + 1e-8), grad, mean, square
        torch.testing.assert_close([*self.arguments], [x.float() for x in want])


class BesideAPlainerKernel(BesideTheLoop):
    """The peer computes something else, so `eager` checks only ours."""

    def check(self, contenders: dict[str, Callable[[], Any]]) -> None:
        Case.check(self, {"Wave": self.call_ours})


def _values(side: Any, k: int) -> Callable[[Tensor], Tensor]:
    return lambda x: side.topk(x, k).values


def irregular_cases() -> Iterator[Case]:
    case = partial(Case, goal=1.0, roofline_goal=None)
    arguments = own.segments(4096, 128, 40)
    bags = partial(own.bags, torch.arange(len(arguments[0])))
    for name, options in ("segment sums, 4096x128", {}), ("segment sums, any size", {"static": []}):
        # A kernel of its own, since one that has met another shape would take the version for any size.
        yield case(name, ours=own.segment_sums.with_options(**options), eager=bags, arguments=arguments)
    yield AdamStep(4_000_000)
    yield AdamStep(256, 256, 3, 3)
    ours, eager = partial(own.histogram, bins=256), partial(torch.bincount, minlength=256)
    yield case("histogram, 256 bins", ours=ours, eager=eager, arguments=(torch.randint(256, (4_000_000,)),))
    ours, eager = (partial(side.cumsum, dim=0) for side in (kernels, torch))
    yield case("cumsum of one row", ours=ours, eager=eager, arguments=(randn(8_000_000),))
    for k in 50, 1000:
        ours, eager = _values(kernels, k), _values(torch, k)
        yield case(f"top {k} of 8x50257", ours=ours, eager=eager, arguments=(randn(8, 50257),))
    ours, eager = (partial(side.conv2d, padding=3, groups=96) for side in (kernels, F))
    arguments = randn(4, 96, 56, 56), randn(96, 1, 7, 7)
    yield case("depthwise 7x7, 96 at 56", ours=ours, eager=eager, arguments=arguments)

    beside = partial(BesideAPlainerKernel, goal=BESIDE_WAVE, roofline_goal=None)
    x = randn(2048, 2048)
    for edge in "clamped", "wrapped":
        ours, eager = (partial(side, edge=edge) for side in (own.five_points, own.five_points_of_padded))
        masked = {"masked": partial(own.five_points, x, "masked")}
        yield beside(f"{edge} stencil", ours=ours, eager=eager, arguments=(x,), more_peers=masked)
    arguments = randn(1, 4096), torch.randint(16, (4096, 4096), dtype=torch.uint8), randn(16)
    formula = {"formula": partial(own.four_bit_product, *arguments[:2])}
    ours, eager = own.four_bit_product, own.product_of_decoded
    yield beside("4-bit table", ours=ours, eager=eager, arguments=arguments, more_peers=formula)
