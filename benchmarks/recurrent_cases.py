"""Recurrences, against loops of PyTorch's ops. `torch.compile` gets one step: it would unroll a loop."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from case import Case
from torch import Tensor, randn

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, kernels, mma, read, rename, sigmoid, tanh, write

B, T, D, G, K, S = wave.symbols("B T D G K S")

Prepare = Callable[[Callable[..., Any]], Callable[..., Any]]
"""What a loop does to its step before it calls it."""


class Recurrence(Case):
    def peers(self) -> dict[str, Callable[[], Any]]:
        torch.compiler.reset()
        compiled = partial(self.eager, *self.arguments, prepare=partial(torch.compile, dynamic=False))
        return self.more_peers or {"eager": partial(self.eager, *self.arguments), "torch.compile": compiled}


@wave.kernel
def rnn(x: Memory[B, T, D], w: Memory[D, K]):
    states = wave.zeros((B, T, D), f32)

    @wave.loop(T, init_args=[Register[B, D, f32](0)])
    def _(h):
        write(h := tanh(read(x) + mma(rename(h, {D: K}), read(w), dim=K)), states)
        return h

    return states


def rnn_step(h: Tensor, x: Tensor, w: Tensor) -> Tensor:
    return torch.addmm(x, h, w.T).tanh()


def rnn_loop(x: Tensor, w: Tensor, prepare: Prepare = lambda step: step) -> Tensor:
    step, h = prepare(rnn_step), torch.zeros_like(x[:, 0])
    return torch.stack([h := step(h, now, w) for now in x.unbind(1)], 1)


@wave.kernel
def lstm(x: Memory[B, T, S], from_x: Memory[G, S], from_h: Memory[G, K]):
    gate, D = wave.dim("gate", 4), wave.dim("D", K)
    from_x, from_h = (wave.split(weight, G, (gate, D)) for weight in (from_x, from_h))
    states = wave.zeros((B, T, D), f32)

    @wave.loop(T, init_args=[Register[B, D, f32](0), Register[B, D, f32](0)])
    def _(h, c):
        gates = mma(read(x), read(from_x), dim=S) + mma(rename(h, {D: K}), read(from_h), dim=K)
        i, f, g, o = wave.unbind(gates, gate)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        write(h := sigmoid(o) * tanh(c), states)
        return h, c

    return states


def lstm_step(h: Tensor, c: Tensor, inflow: Tensor, from_h: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = torch.addmm(inflow, h, from_h.T).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def lstm_loop(x: Tensor, from_x: Tensor, from_h: Tensor, prepare: Prepare = lambda step: step) -> Tensor:
    step, states = prepare(lstm_step), []
    h, c = x.new_zeros(2, len(x), from_h.shape[1])
    for inflow in (x @ from_x.T).unbind(1):
        h, c = step(h, c, inflow, from_h)
        states.append(h)
    return torch.stack(states, 1)


def scan_step(state: Tensor, a: Tensor, u: Tensor, delta: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    state = (delta[..., None] * a).exp() * state + (delta * u)[..., None] * b[:, None]
    return state, (state * c[:, None]).sum(2)


def scan_loop(
    u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, prepare: Prepare = lambda step: step
) -> Tensor:
    step, state, ys = prepare(scan_step), u.new_zeros(len(u), *a.shape), []
    for now in zip(*(x.movedim(2, 0).contiguous() for x in (u, delta, b, c))):
        state, y = step(state, a, *now)
        ys.append(y)
    return torch.stack(ys, 1).mT


def chunk_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
    so_far = g.cumsum(2)
    decay = (so_far - so_far.mT).tril().exp().tril()
    errors = beta * (v - so_far.exp() * (k @ state))
    fixes = torch.linalg.solve_triangular(beta * (k @ k.mT) * decay, errors, upper=False, unitriangular=True)
    out, whole = so_far.exp() * (q @ state) + (q @ k.mT * decay) @ fixes, so_far[:, :, -1:]
    return state * whole.exp() + k.mT @ (fixes * (whole - so_far).exp()), out * q.shape[3] ** -0.5


def chunk_loop(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, prepare: Prepare = lambda step: step
) -> Tensor:
    step, state, outs = prepare(chunk_step), q.new_zeros(len(q), *q.shape[2:], v.shape[3]), []
    for chunk in zip(*(x.transpose(1, 2).split(64, 2) for x in (q, k, v, g[..., None], beta[..., None]))):
        state, out = step(state, *chunk)
        outs.append(out.transpose(1, 2))
    return torch.cat(outs, 1)


def recurrences() -> Iterator[Case]:
    x, module = randn(32, 256, 256), torch.nn.LSTM(256, 256, bias=False, batch_first=True)
    yield Recurrence("RNN 32x256x256", 1.5, rnn, rnn_loop, (x, randn(256, 256) / 32))
    arguments = x, *module.requires_grad_(False).parameters()
    yield Recurrence("LSTM 32x256x256", 1.5, lstm, lstm_loop, arguments)
    fused = {"nn.LSTM": lambda: module(x)[0]}
    yield Recurrence("the same, against nn.LSTM", 1.0, lstm, lstm_loop, arguments, more_peers=fused)

    mamba = randn(2, 1536, 512), torch.rand(2, 1536, 512), -torch.rand(1536, 16), *randn(2, 2, 16, 512)
    yield Recurrence("selective scan 2x1536x512x16", 3.0, kernels.selective_scan, scan_loop, mamba)

    (q, k), (g, beta) = F.normalize(randn(2, 1, 1024, 8, 128), dim=-1), torch.rand(2, 1, 1024, 8)
    arguments = q, k, randn(1, 1024, 8, 128), -g / 8, beta
    yield Recurrence(
        "delta rule 1024x8x128", 1.5, lambda *x: kernels.gated_delta_rule(*x)[0], chunk_loop, arguments
    )
