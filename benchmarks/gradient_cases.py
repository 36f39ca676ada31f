"""Formulas with derived backwards. Each call is a forward and a backward pass.

Run by itself, it prints attention's peak memory, and how long its first call takes with no cache.
"""

import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import hand_written
import torch
import torch.nn.functional as F
from case import TOLERANCES, Case
from growth import mib
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import wave_dsl as wave
from wave_dsl import Memory, index, read

B, H, M, N, D, E, V = wave.symbols("B H M N D E V")
CAP, EPS = 30.0, 1e-5
Function = Callable[..., Tensor]


@wave.kernel
def attention(
    q: Memory[B, H, M, D], k: Memory[B, H, N, D], v: Memory[B, H, N, E], variant: wave.constexpr = "causal"
):
    scores = wave.mma(read(q), read(k), dim=D) * D**-0.5
    if variant == "ALiBi":
        scores += wave.exp2(-8 * (index(H) + 1) / H) * (index(N) - index(M))
    if variant == "soft-capped":
        scores = CAP * wave.tanh(scores / CAP)
    scores = wave.where(index(N) <= index(M), scores, -math.inf)
    weights = wave.exp(scores - wave.max(scores, dim=N))
    return wave.mma(weights, read(v), dim=N) / wave.sum(weights, dim=N)


@wave.kernel
def rms_norm(x: Memory[M, N], weight: Memory[N]):
    return read(x) * wave.rsqrt(wave.sum(read(x) * read(x), dim=N) / N + EPS) * read(weight)


@wave.kernel
def layer_norm(x: Memory[M, N], weight: Memory[N], bias: Memory[N]):
    centred = read(x) - wave.sum(read(x), dim=N) / N
    return centred * wave.rsqrt(wave.sum(centred * centred, dim=N) / N + EPS) * read(weight) + read(bias)


@wave.kernel
def swiglu(gate: Memory[M, N], up: Memory[M, N]):
    return read(gate) * wave.sigmoid(read(gate)) * read(up)


@wave.kernel
def linear_cross_entropy(x: Memory[M, D], w: Memory[V, D], labels: Memory[M]):
    logits = wave.mma(read(x), read(w), dim=D)
    peak = wave.max(logits, dim=V)
    chosen = wave.sum(read(x) * read(w, at={V: read(labels)}), dim=D)
    return wave.sum(peak + wave.log(wave.sum(wave.exp(logits - peak), dim=V)) - chosen, dim=M) / M


def trained(function: Function, arguments: tuple[Tensor, ...], grad: Tensor) -> tuple[Tensor, ...]:
    result = function(*arguments)
    return result, *torch.autograd.grad(result, [x for x in arguments if x.requires_grad], grad)


class Training(Case):
    """The peers are `rivals`, if there are any, and otherwise `eager` with and without `torch.compile`."""

    def __init__(
        self,
        name: str,
        goal: float,
        ours: Function,
        eager: Function,
        /,
        *arguments: Tensor,
        **rivals: Function,
    ) -> None:
        arguments = tuple(x.detach().requires_grad_(x.is_floating_point()) for x in arguments)
        super().__init__(name, goal, ours, eager, arguments, roofline_goal=None)
        self.rivals, self.grad = rivals, None

    def step(self, function: Function) -> tuple[Tensor, ...]:
        if self.grad is None:
            self.grad = torch.randn_like(self.ours(*self.arguments))
        return trained(function, self.arguments, self.grad)

    def call_ours(self) -> Tensor:
        return self.step(self.ours)[0]

    def peers(self) -> dict[str, Callable[[], Any]]:
        torch.compiler.reset()
        rivals = self.rivals or with_compiled(self.eager)
        return {name: partial(self.step, rival) for name, rival in rivals.items() if self._runs(rival)}

    def _runs(self, rival: Function) -> bool:
        """`flex_attention` may have no backward on a CPU."""
        try:
            self.step(rival)
        except NotImplementedError:
            return False
        return True

    def check(self, contenders: dict[str, Callable[[], Any]]) -> None:
        results = {name: call() for name, call in contenders.items()} | {"Wave": self.step(self.ours)}
        wide = (x.detach().double().requires_grad_() if x.requires_grad else x for x in self.arguments)
        exact = trained(self.eager, tuple(wide), self.grad.double())
        for name, found in results.items():
            for got, want in zip(found, exact, strict=True):
                error = (got.double() - want).abs().max()
                assert error <= TOLERANCES[got.dtype] * want.abs().max(), (self.name, name, error)


def with_compiled(eager: Function) -> dict[str, Function]:
    return {"eager": eager, "torch.compile": torch.compile(eager, dynamic=False)}


def flex(score_mod: Function, tokens: int) -> Function:
    mask = create_block_mask(lambda b, h, m, n: n <= m, None, None, tokens, tokens, device="cpu")
    return partial(flex_attention, score_mod=score_mod, block_mask=mask)


def attention_cases(batch: int, heads: int, tokens: int, width: int) -> Iterator[Case]:
    tensors, shape = torch.randn(3, batch, heads, tokens, width), f"{batch * heads}x{tokens}x{width}"
    slopes, distance = 2 ** (-8 * torch.arange(1, heads + 1) / heads), torch.arange(tokens)
    distance = distance - distance[:, None]
    bias = (slopes[:, None, None] * distance).masked_fill(distance > 0, -math.inf)[None]

    def ours(variant: str) -> Function:
        return partial(attention.with_options(), variant=variant)

    def biased(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))

    def capped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = CAP * torch.tanh(q @ k.mT * (width**-0.5 / CAP))
        return scores.masked_fill(distance > 0, -math.inf).softmax(3) @ v

    causal, by_hand = partial(F.scaled_dot_product_attention, is_causal=True), hand_written.causal_attention
    yield Training(f"causal, {shape}", 1.2, ours("causal"), causal, *tensors)
    yield Training(f"causal, {shape}, by hand", 0.95, ours("causal"), causal, *tensors, by_hand=by_hand)
    for variant, eager, score_mod in [
        ("ALiBi", biased, lambda score, b, h, m, n: score + slopes[h] * (n - m)),
        ("soft-capped", capped, lambda score, b, h, m, n: CAP * torch.tanh(score / CAP)),
    ]:
        rivals = with_compiled(eager) | {"flex_attention": flex(score_mod, tokens)}
        yield Training(f"{variant}, {shape}", 2.0, ours(variant), eager, *tensors, **rivals)


def row_cases(rows: int, width: int) -> Iterator[Case]:
    x, y, weight, bias = *torch.randn(2, rows, width), *torch.randn(2, width)

    def norm(name: str) -> Function:
        return lambda x, *rest: getattr(F, name)(x, [width], *rest, eps=EPS)

    for ours, eager, by_hand, tensors in [
        (rms_norm, norm("rms_norm"), partial(hand_written.rms_norm, eps=EPS), (x, weight)),
        (layer_norm, norm("layer_norm"), partial(hand_written.layer_norm, eps=EPS), (x, weight, bias)),
        (swiglu, lambda gate, up: F.silu(gate) * up, hand_written.swiglu, (x, y)),
    ]:
        name, fresh = f"{ours.__name__} {rows}x{width}", ours.with_options()
        compiled = {"torch.compile": torch.compile(eager, dynamic=False)}
        yield Training(name, 1.0, fresh, eager, *tensors, **compiled)
        yield Training(f"{name}, by hand", 0.95, fresh, eager, *tensors, by_hand=by_hand)


def loss_case(rows: int, classes: int, width: int) -> Case:
    def eager(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(x @ w.T, labels)

    tensors = (
        torch.randn(rows, width),
        torch.randn(classes, width) / width**0.5,
        torch.randint(classes, [rows]),
    )
    name = f"linear + loss {rows}x{classes}x{width}"
    return Training(name, 0.85, linear_cross_entropy.with_options(), eager, *tensors)


def gradient_cases() -> Iterator[Case]:
    yield from attention_cases(1, 8, 1024, 64)
    yield from attention_cases(1, 2, 4096, 64)
    yield from row_cases(4096, 768)
    yield from row_cases(512, 4096)
    yield loss_case(1024, 16384, 768)


def first_call() -> None:
    q, k, v, grad = (x.requires_grad_() for x in torch.randn(4, 1, 8, 1024, 64).unbind())
    start = time.perf_counter()
    trained(attention, (q, k, v), grad)
    seconds = time.perf_counter() - start
    print(
        f"first call of attention and its backward: {seconds:.1f} s   {'met' if seconds <= 6 else 'MISSED'}"
    )


def peak_memory() -> None:
    def tensors() -> list[Tensor]:
        return [torch.randn(1, 1, 16384, 64, requires_grad=True) for _ in range(4)]

    *arguments, grad = tensors()
    needed = 2 * sum(x.nbytes for x in (*arguments, grad)) / 2**20
    kept = trained(
        attention, tuple(arguments), grad
    )  # compiles, and its memory is not there to be used again
    before = mib("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    *arguments, grad = tensors()
    assert len(trained(attention, tuple(arguments), grad)) == len(kept)
    ratio = (mib("VmHWM") - before) / needed
    verdict = "met" if ratio <= 3 else "MISSED"
    print(
        f"peak memory at 16k tokens: {ratio:.2f}x the {needed:.0f} MiB of arguments and results   {verdict}"
    )


if __name__ == "__main__":
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 17)  # so that what is freed leaves the process
    for measure in (first_call, peak_memory):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["WAVE_CACHE_DIR"] = folder
            process = multiprocessing.get_context("spawn").Process(target=measure)
            process.start()
            process.join()
        assert process.exitcode == 0
