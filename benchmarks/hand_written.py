"""Norms, SwiGLU and attention with hand-written backwards, which derived ones are timed against."""

from collections.abc import Set
from math import inf, nan

import torch
from torch import Tensor

from wave_dsl import (
    Memory,
    Register,
    constexpr,
    exp,
    f32,
    fma,
    index,
    kernel,
    max,
    maximum,
    minimum,
    mma,
    read,
    reduction,
    rsqrt,
    sigmoid,
    sum,
    symbols,
    where,
)
from wave_dsl.kernels.common import read_wide, working

M, N, D, E = symbols("M N D E")


def centred(row: Register) -> tuple[Register, Register, Register]:
    """The row less its mean, then two terms that add up to that mean.

    The first term is rounded at the size of the row. The second takes out what that left in every element,
    so a constant row becomes exactly zero.
    """
    largest = torch.finfo(row.dtype).max
    estimate = maximum(minimum(sum(row * (1 / N), dim=N), largest), -largest)
    correction = sum(row - estimate, dim=N) / N
    return row - estimate - correction, estimate, correction


def standardized(input: Memory[..., N], eps: float, centre: bool) -> tuple[Register, ...]:
    """The rows less their means and times their scales; then the means' two terms, and the scales."""
    zero = Register[..., working(input.dtype)](0)
    row, *mean = centred(read_wide(input)) if centre else (read_wide(input), zero, zero)
    variance = sum(row * row, dim=N) / N
    scale = rsqrt(variance + eps)
    if centre:  # as in PyTorch, a row that overflows is NaN, where a scale of 0 would hide that
        scale = where(variance < inf, scale, nan)
    return row * scale, *mean, scale


@kernel
def normalize_rows(
    input: Memory[..., N], eps: float, centre: constexpr, weight: Memory[N] | None = None,
    bias: Memory[N] | None = None,
) -> Register:  # fmt: skip
    row, *_ = standardized(input, eps, centre)
    gain = 1 if weight is None else read(weight)
    return (row * gain if bias is None else fma(row, gain, read(bias))).to(input.dtype)


@kernel
def norm_input_gradient(
    grad: Memory[..., N],
    input: Memory[..., N],
    eps: float,
    centre: constexpr,
    weight: Memory[N] | None = None,
) -> tuple[Register, ...]:
    row, estimate, correction, scale = standardized(input, eps, centre)
    d_row = read_wide(grad) if weight is None else read_wide(grad) * read(weight)
    if centre:
        d_row, _, _ = centred(d_row)
    along_row = row * (sum(d_row * row, dim=N) / N)
    return ((d_row - along_row) * scale).to(input.dtype), estimate, correction, scale


@kernel
def norm_weight_gradient(
    grad: Memory[..., N], input: Memory[..., N], estimate: Memory[...], correction: Memory[...],
    scale: Memory[...],
) -> Register:  # fmt: skip
    row = read_wide(input) - read(estimate) - read(correction)
    return sum(read_wide(grad) * (row * read(scale)), dim=...)


@kernel
def bias_gradient(grad: Memory[..., N]) -> Register:
    return sum(read_wide(grad), dim=...)


@normalize_rows.register_backward
def _norm_backward(
    grad: Tensor, input: Tensor, eps: float, centre: bool, weight: Tensor | None, needed: Set[str]
) -> tuple[Tensor | None, ...]:
    of_input, *statistics = norm_input_gradient(grad, input, eps, centre, weight)
    return (
        of_input,
        norm_weight_gradient(grad, input, *statistics) if "weight" in needed else None,
        bias_gradient(grad) if "bias" in needed else None,
    )


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return normalize_rows(x, eps, False, weight)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return normalize_rows(x, eps, True, weight, bias)


@kernel
def swiglu(gate: Memory[...], up: Memory[...]) -> Register:
    x = read_wide(gate)
    return (x / (1 + exp(-x)) * read_wide(up)).to(gate.dtype)


@swiglu.register_backward
@kernel
def swiglu_backward(grad: Memory[...], gate: Memory[...], up: Memory[...]) -> tuple[Register, Register]:
    x, dy = read_wide(gate), read_wide(grad)
    s = sigmoid(x)
    return (dy * read_wide(up) * (s + x * (s * (1 - s)))).to(gate.dtype), (dy * (x * s)).to(gate.dtype)


@kernel
def causal_loop(q: Memory[..., M, D], k: Memory[..., N, D], v: Memory[..., N, E]) -> tuple[Register, ...]:
    empty = [Register[..., M, f32](-inf), Register[..., M, f32](0), Register[..., M, E, f32](0)]

    @reduction(N, init_args=empty, stop=index(M) + 1)
    def online(peak: Register, total: Register, acc: Register) -> tuple[Register, ...]:
        scores = mma(read(q), read(k), dim=D, reproducible=True) * D**-0.5
        top = max(scores, peak, dim=N)
        weights, decay = exp(scores - top), exp(peak - top)
        return top, sum(weights, total * decay, dim=N), mma(weights, read(v), acc * decay)

    peak, total, acc = online
    return acc / total, peak, 1 / total


@kernel
def row_deltas(grad: Memory[..., E], out: Memory[..., E]) -> Register:
    return sum(read(grad) * read(out), dim=E)


@kernel
def causal_gradients(
    grad: Memory[..., M, E], q: Memory[..., M, D], k: Memory[..., N, D], v: Memory[..., N, E],
    peak: Memory[..., M], inverse_total: Memory[..., M], delta: Memory[..., M], of_query: constexpr,
) -> tuple[Register, ...]:  # fmt: skip
    def tile() -> tuple[Register, Register]:
        scores = mma(read(q), read(k), dim=D, reproducible=True) * D**-0.5
        weights = exp(scores - read(peak)) * read(inverse_total)
        return weights, weights * (mma(read(grad), read(v), dim=E) - read(delta))

    if of_query:

        @reduction(N, init_args=[Register[..., M, D, f32](0)], stop=index(M) + 1)
        def d_q(acc: Register) -> Register:
            return mma(tile()[1], read(k), acc)

        return (d_q * D**-0.5,)

    @reduction(M, init_args=[Register[..., N, width, f32](0) for width in (D, E)], start=index(N))
    def both(d_k: Register, d_v: Register) -> tuple[Register, Register]:
        weights, d_scores = tile()
        return mma(d_scores, read(q), d_k), mma(weights, read(grad), d_v)

    return both[0] * D**-0.5, both[1]


@causal_loop.register_backward
def _causal_backward(
    grad0: Tensor, result0: Tensor, result1: Tensor, result2: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, ...]:
    tensors = grad0, q, k, v, result1, result2, row_deltas(grad0, result0)
    return *causal_gradients(*tensors, True), *causal_gradients(*tensors, False)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return causal_loop(q, k, v)[0]
