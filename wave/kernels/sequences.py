"""Looking up, accumulating and selecting along one dimension."""

from math import nan

import torch
from torch import Tensor

from .. import (
    Memory,
    Register,
    WaveError,
    abs,
    bf16,
    bitcast,
    constexpr,
    cumsum as running_sum,
    f16,
    f32,
    f64,
    i1,
    i32,
    i64,
    kernel,
    read,
    sum,
    symbols,
    topk as greatest,
    where,
    write,
)
from .arguments import INDICES, NUMBERS, axis, check, check_choice, integer, refuse
from .autocast import widened
from .common import read_wide
from .views import folded, gathered, rows_along

N, K, V = symbols("N K V")

# As in PyTorch. A running sum's error grows with its length, unless it has digits to spare.
ACCUMULATORS = {f16: f32, bf16: f32, f32: f64}


@kernel
def look_up(input: Memory[...], weight: Memory[V, N]) -> Register:
    return read(weight, at={V: read(input)}, fill=nan if weight.dtype.is_floating_point else 0)


@kernel
def count_outside(input: Memory[...], size: int) -> Register:
    return sum((read(input) < 0) | (read(input) >= size), dim=...)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`torch.nn.functional.embedding`. An index out of range gives NaN, or for integers an error."""
    refuse(max_norm=max_norm)
    check("input", input, INDICES)
    check("weight", weight, (*NUMBERS, i1), ("rows", "features"))
    size, width = weight.shape
    if padding_idx is not None:
        integer("padding_idx", padding_idx, -size, size - 1)
    (ids,) = folded(input.dim(), input)
    if not weight.is_floating_point() and count_outside(ids, size):
        raise WaveError("`input` has an index out of range", f"`weight` has {size} rows: stay within them.")
    return look_up(ids, weight).view(*input.shape, width)


@kernel
def cumsum_rows(input: Memory[..., N], out: Memory[..., N]) -> None:
    row = read(input).to(out.dtype)
    write(running_sum(row.to(ACCUMULATORS.get(out.dtype, out.dtype)), dim=N), out)


def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: None = None) -> Tensor:
    """`torch.cumsum`."""
    refuse(out=out)
    if dtype is None:
        (input,) = widened(input, on_cpu=False)
    check("input", input, (*NUMBERS, i1))
    check_choice("dtype", dtype, (None, *NUMBERS))
    input = gathered(input)
    sums = input.new_empty(input.shape, dtype=dtype or (input.dtype if input.is_floating_point() else i64))
    cumsum_rows(*rows_along(axis(dim, input), input, sums))
    return sums


@kernel
def topk_rows(
    input: Memory[..., N], values: Memory[..., K], indices: Memory[..., K], largest: constexpr
) -> None:
    _, positions = greatest(read(input) if largest else _reversed_order(input), dim=N, into=K)
    write(read(input, at={N: positions}), values)
    write(positions, indices)


def _reversed_order(input: Memory[..., N]) -> Register:
    """Negating would not do: NaN must come last, and the least integer has no negative."""
    if not input.dtype.is_floating_point:
        return ~read(input)
    x = read_wide(input)
    size = bitcast(abs(x), i64 if x.dtype == f64 else i32)
    return where(x < 0, size, where(x >= 0, -size, torch.iinfo(size.dtype).min))


def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, *, out: None = None
) -> torch.return_types.topk:
    """`torch.topk`. The result is always sorted, and the first of equals comes first."""
    refuse(out=out)
    check("input", input, NUMBERS)
    dim, shape = axis(dim, input), list(input.shape)
    if shape:
        shape[dim] = integer("k", k, 0, shape[dim])
    else:
        integer("k", k, 1, 1)
    input = gathered(input)
    values, indices = input.new_empty(shape), input.new_empty(shape, dtype=i64)
    topk_rows(*rows_along(dim, input, values, indices), bool(largest))
    return torch.return_types.topk((values, indices))
