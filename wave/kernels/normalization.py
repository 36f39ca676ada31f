"""Norms: each row is scaled by its own statistics."""

from collections.abc import Sequence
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
from .views import folded, reshaped, viewed

(N,) = symbols("N")


def centred(row: Register) -> Register:
    """The row less its mean, which is taken out in two steps.

    The first is rounded at the size of the row. The second takes out what that left in every element, so a
    constant row becomes exactly zero. So does a constant gradient, which goes through both steps too.
    """
    largest = torch.finfo(row.dtype).max
    row -= maximum(minimum(sum(row * (1 / N), dim=N), largest), -largest)
    return row - sum(row, dim=N) / N


@kernel(static=[])
def normalize_rows(
    input: Memory[..., N], eps: float, centre: constexpr, weight: Memory[N] | None = None,
    bias: Memory[N] | None = None,
) -> Register:  # fmt: skip
    row = centred(read_wide(input)) if centre else read_wide(input)
    variance = sum(row * row, dim=N) / N
    scale = rsqrt(variance + eps)
    if centre:  # as in PyTorch, a row that overflows is NaN, where a scale of 0 would hide that
        scale = where(variance < inf, scale, nan)
    row, gain = row * scale, 1 if weight is None else read(weight)
    return (row * gain if bias is None else fma(row, gain, read(bias))).to(input.dtype)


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
