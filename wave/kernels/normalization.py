"""Softmaxes and norms: each row is scaled by its own statistics."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import (
    Kernel,
    Memory,
    Register,
    WaveError,
    constexpr,
    exp,
    f32,
    i1,
    kernel,
    max,
    read,
    rsqrt,
    sum,
    symbols,
    write,
)
from .arguments import (
    FLOATS,
    NUMBERS,
    axis,
    check,
    check_choice,
    check_optional,
    folded,
    integer,
    real,
    rows_along,
    viewed,
)
from .common import log_normalizer, read_wide, working

(N,) = symbols("N")


@kernel
def softmax_rows(input: Memory[..., N], out: Memory[..., N]) -> None:
    row = read(input).to(out.dtype).to(working(out.dtype))
    weights = exp(row - max(row, dim=N))
    write(weights * (1 / sum(weights, dim=N)), out)


@kernel
def log_softmax_rows(input: Memory[..., N], out: Memory[..., N]) -> None:
    row = read(input).to(out.dtype).to(working(out.dtype))
    peak, rest = log_normalizer(row, N)
    write(row - peak - rest, out)


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.softmax`. `dim` must be given."""
    return _along(softmax_rows, input, dim, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.log_softmax`. `dim` must be given."""
    return _along(log_softmax_rows, input, dim, dtype)


def _along(rows: Kernel, input: Tensor, dim: int | None, dtype: torch.dtype | None) -> Tensor:
    check_choice("dtype", dtype, (None, *FLOATS))
    check("input", input, FLOATS if dtype is None else (*NUMBERS, i1))
    out = input.new_empty(input.shape, dtype=dtype)
    rows(*rows_along(axis(dim, input), input, out))
    return out


@kernel
def normalize_rows(
    input: Memory[..., N], eps: float, centre: constexpr, weight: Memory[N] | None = None,
    bias: Memory[N] | None = None,
) -> Register:  # fmt: skip
    row = read_wide(input)
    if centre:
        row -= sum(row, dim=N) / N
    row *= rsqrt(sum(row * row, dim=N) / N + eps)
    if weight is not None:
        row *= read(weight)
    return (row if bias is None else row + read(bias)).to(input.dtype)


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
    shape = [integer("normalized_shape", size, 0) for size in sizes]
    check("input", input, FLOATS, (..., *shape))
    check_optional("weight", weight, [input.dtype, f32], shape)
    check_optional("bias", bias, [input.dtype, f32], shape)
    eps = torch.finfo(working(input.dtype)).eps if eps is None else real("eps", eps)
    # This copies only if several dimensions are normalized and no one stride runs through them.
    rows, weight, bias = (
        x if x is None or len(shape) == 1 else x.flatten(-len(shape)) for x in (input, weight, bias)
    )
    result = normalize_rows(*folded(input.dim() - len(shape), rows), eps, centre, weight, bias)
    return viewed(result, input.shape)
