"""Norms: each row is scaled by its own statistics."""

from collections.abc import Sequence, Set
from math import inf, nan, prod
from typing import Any

import torch
from torch import Tensor

from .. import (
    Memory,
    Register,
    WaveError,
    constexpr,
    f32,
    fma,
    kernel,
    maximum,
    minimum,
    read,
    rsqrt,
    sum,
    symbols,
    where,
)
from .arguments import FLOATS, check, check_optional, integer, real
from .autocast import widened
from .common import read_wide, working
from .layers import bias_gradient
from .views import folded, reshaped, viewed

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


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`."""
    return _normalized(input, normalized_shape, weight, bias, real("eps", eps), centre=True)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`torch.nn.functional.rms_norm`."""
    return _normalized(input, normalized_shape, weight, None, eps, centre=False)


def _normalized(
    input: Tensor,
    sizes: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centre: bool,
) -> Tensor:
    if not isinstance(sizes, tuple | list) or not sizes:
        raise WaveError(f"`normalized_shape` cannot be {sizes!r}", "List the last sizes of `input`.")
    shape: list[Any] = [
        n if isinstance(n, torch.SymInt) else integer("normalized_shape", n, 0) for n in sizes
    ]
    input, weight, bias = widened(input, weight, bias, on_cpu=False)
    check("input", input, FLOATS, (..., *shape))
    check_optional("weight", weight, [input.dtype, f32], shape)
    check_optional("bias", bias, [input.dtype, f32], shape)
    eps = torch.finfo(working(input.dtype)).eps if eps is None else real("eps", eps)
    # This copies only if several dimensions are normalized and no one stride runs through them.
    rows = input
    if len(shape) > 1:
        rows = reshaped(input, input.dim() - len(shape), [prod(shape)])
        weight, bias = (x if x is None else reshaped(x, 0, [prod(shape)]) for x in (weight, bias))
    result = normalize_rows(*folded(input.dim() - len(shape), rows), eps, centre, weight, bias)
    result = viewed(result, rows.shape)
    return result if len(shape) == 1 else reshaped(result, rows.dim() - 1, shape)
