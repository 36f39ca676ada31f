"""The norms and SwiGLU with backwards written by hand, which the derived ones are timed against."""

from collections.abc import Set
from math import inf, nan

import torch
from torch import Tensor

from wave_dsl import (
    Memory,
    Register,
    constexpr,
    exp,
    fma,
    kernel,
    maximum,
    minimum,
    read,
    rsqrt,
    sigmoid,
    sum,
    symbols,
    where,
)
from wave_dsl.kernels.common import read_wide, working

(N,) = symbols("N")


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
