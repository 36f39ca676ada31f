"""Looking up, accumulating and selecting along one dimension."""

from math import nan

import torch
from torch import Tensor

from .. import (
    Memory,
    Register,
    WaveError,
    abs,
    atomic_add,
    bf16,
    bitcast,
    constexpr,
    cumsum as running_sum,
    detach,
    dim as new_dim,
    f16,
    f32,
    f64,
    i1,
    i32,
    i64,
    kernel,
    maximum,
    permute,
    read,
    sum,
    symbols,
    topk as greatest,
    where,
    zeros,
)
from .arguments import INDICES, NUMBERS, axis, check, check_choice, integer, needs_gradient, refuse
from .autocast import widened
from .common import read_wide
from .views import around, folded, viewed

N, V = symbols("N V")

# As in PyTorch. A running sum's error grows with its length, unless it has digits to spare.
ACCUMULATORS = {f16: f32, bf16: f32, f32: f64}


def _rows_at(input: Memory[...], weight: Memory[V, N], padding: int | None) -> Register:
    rows = read(weight, at={V: read(input)}, fill=nan if weight.dtype.is_floating_point else 0)
    return rows if padding is None else where(read(input) == padding, detach(rows), rows)


@kernel(static=[])
def look_up(input: Memory[...], weight: Memory[V, N], padding: constexpr) -> Register:
    return _rows_at(input, weight, padding)


@kernel(static=[])
def look_up_by_frequency(input: Memory[...], weight: Memory[V, N], padding: constexpr) -> Register:
    """The same rows. Each one's gradient is the mean over its occurrences, and not their sum."""
    return _rows_at(input, weight, padding)


@kernel(static=[])
def count_occurrences(input: Memory[...], weight: Memory[V, N]) -> Memory:
    counts = zeros(V, i32)
    atomic_add(1, counts, at={V: read(input)})
    return counts


@kernel(static=[])
def per_occurrence(sums: Memory[V, N], counts: Memory[V]) -> Register:
    return (read_wide(sums) / maximum(read(counts), 1)).to(sums.dtype)


def _mean_gradient(grad: Tensor, input: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    return per_occurrence(look_up.backward(grad, input, weight, padding), count_occurrences(input, weight))


look_up_by_frequency.register_backward(_mean_gradient, "weight")


@kernel(static=[])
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
        padding_idx = integer("padding_idx", padding_idx, -size, size - 1) % size
    (ids,) = folded(input.dim(), input)
    if not weight.is_floating_point() and count_outside(ids, size):
        raise WaveError("`input` has an index out of range", f"`weight` has {size} rows: stay within them.")
    if not needs_gradient(weight):
        return look_up(ids, weight, None).view(*input.shape, width)
    rows = (look_up_by_frequency if scale_grad_by_freq else look_up)(ids, weight, padding_idx)
    return rows.view(*input.shape, width)


@kernel(static=[])
def cumsum_along(input: Memory[...], place: constexpr, dtype: constexpr) -> Register:
    row = read(input).to(dtype).to(ACCUMULATORS.get(dtype, dtype))
    return running_sum(row, dim=input.dims[place]).to(dtype)


def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: None = None) -> Tensor:
    """`torch.cumsum`."""
    refuse(out=out)
    if dtype is None:
        (input,) = widened(input, on_cpu=False)
    check("input", input, (*NUMBERS, i1))
    check_choice("dtype", dtype, (None, *NUMBERS))
    dtype = dtype or (input.dtype if input.is_floating_point() else i64)
    return viewed(cumsum_along(*around(axis(dim, input), input), dtype), input.shape)


@kernel(static=[])
def topk_along(input: Memory[...], place: constexpr, k: int, largest: constexpr) -> tuple[Register, Register]:
    along, best = input.dims[place], new_dim("K", k)
    order = [best if i == place else x for i, x in enumerate(input.dims)]
    _, positions = greatest(read(input) if largest else _reversed_order(input), dim=along, into=best)
    return permute(read(input, at={along: positions}), order), permute(positions, order)


def _reversed_order(input: Memory[...]) -> Register:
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
    values, indices = topk_along(*around(dim, input), int(k), bool(largest))
    return torch.return_types.topk((viewed(values, shape), viewed(indices, shape)))
