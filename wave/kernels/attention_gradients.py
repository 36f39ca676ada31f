"""Attention's backward pass. Weights are computed again tile by tile, so its memory is linear."""

from collections.abc import Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import Memory, Register, constexpr, exp, index, kernel, mma, permute, read, reduction, sum, where
from .common import read_wide, working
from .online_softmax import D, E, G, M, N, dropped, masked, result_order, score, visible


class Forward(NamedTuple):
    """A forward call's memories and options, with each row's statistics."""

    grad: Memory
    query: Memory
    key: Memory
    value: Memory
    peak: Memory
    inverse_total: Memory
    delta: Memory
    attn_mask: Memory | None
    seed: Memory | None
    scale: float
    softcap: float | None
    dropout_p: float

    def tile(self, queries: Any = None, keys: Any = None) -> tuple[Register, Register, Register]:
        """The weights after dropout, and the gradients of the masked scores and of the plain scores.

        `queries` and `keys` are the positions to read those at, unless they are their own.
        """
        grad, query, peak, inverse_total, delta = (
            read(x, at=queries) for x in (self.grad, self.query, self.peak, self.inverse_total, self.delta)
        )
        # Where scores are large, one ulp between these and the forward pass's would change the weights.
        scores = score(query, read(self.key, at=keys), self.scale, self.softcap, reproducible=True)
        weights = exp(masked(scores, self.attn_mask) - peak) * inverse_total
        d_weights = dropped(mma(grad, read(self.value, at=keys), dim=E), self.seed, self.dropout_p)
        d_scores = weights * (d_weights - delta)
        weights = dropped(weights, self.seed, self.dropout_p)
        if self.softcap is None:
            return weights, d_scores, d_scores
        return weights, d_scores, d_scores * (1 - scores * scores * self.softcap**-2)


@kernel
def row_statistics(
    grad: Memory[..., G, M, E], out: Memory[..., G, M, E], totals: Memory[..., G, M]
) -> tuple[Register, Register]:
    """Each row's 1 / total, and FlashAttention's delta: the weighted mean of its weights' gradients."""
    total = read(totals)
    return where(total == 0, 0, 1 / total), sum(read_wide(grad) * read_wide(out), dim=E)


@kernel
def attention_gradients(
    grad: Memory[..., G, M, E], query: Memory[..., G, M, D], key: Memory[..., N, D], value: Memory[..., N, E],
    peak: Memory[..., G, M], inverse_total: Memory[..., G, M], delta: Memory[..., G, M],
    attn_mask: Memory[..., G, M, N] | None = None, seed: Memory[()] | None = None, *, scale: float,
    window: constexpr, softcap: constexpr, by_token: constexpr, of: constexpr, dropout_p: float = 0.0,
) -> Any:  # fmt: skip
    forward = Forward(
        grad, query, key, value, peak, inverse_total, delta, attn_mask, seed, scale, softcap, dropout_p
    )
    return of(forward, window, by_token)


def _in_order(gradient: Register, dtype: torch.dtype, head_dims: int) -> Register:
    order = result_order(len(gradient.dims), head_dims)
    return permute(gradient, [gradient.dims[i] for i in order]).to(dtype)


def of_query(forward: Forward, window: Any, by_token: bool) -> Register:
    (start, stop), dtype = visible(index(M), window), forward.query.dtype

    @reduction(N, init_args=[Register[..., G, M, D, working(dtype)](0)], start=start, stop=stop)
    def total(acc: Register) -> Register:
        return mma(forward.tile()[2].to(dtype), read(forward.key), acc)

    return _in_order(total * forward.scale, dtype, 2 * by_token)


def of_key_and_value(forward: Forward, window: Any, by_token: bool) -> tuple[Register, Register]:
    (left, right), dtype = window, forward.query.dtype
    start, stop = 0 if right is None else index(N) - right, M if left is None else index(N) + left + 1

    @reduction(G, init_args=[Register[..., N, width, working(dtype)](0) for width in (D, E)], step=1)
    def groups(*accs: Register) -> Any:
        @reduction(M, init_args=accs, start=start, stop=stop)
        def queries(keys: Register, values: Register) -> tuple[Register, Register]:
            weights, _, d_scores = forward.tile()
            keys = mma(d_scores.to(dtype), read(forward.query), keys)
            return keys, mma(weights.to(dtype), read(forward.grad), values)

        return tuple(queries)

    keys, values = groups
    return _in_order(keys * forward.scale, dtype, by_token), _in_order(values, dtype, by_token)


def of_mask(forward: Forward, window: Any, by_token: bool) -> Register:
    start, stop = visible(index(M), window)
    return where((index(N) >= start) & (index(N) < stop), forward.tile()[1], 0)


def attention_backward(
    grad0: Tensor, result0: Tensor, result1: Tensor, result2: Tensor, query: Tensor, key: Tensor,
    value: Tensor, attn_mask: Tensor | None, seed: Tensor | None, scale: float, window: Any,
    softcap: float | None, dropout_p: float, order: tuple[int, ...], needed: Set[str],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    def by_head(x: Tensor, head_dims: int) -> Tensor:
        return x.movedim(-2 - head_dims, -2) if by_token else x

    def gradients(of: Any) -> Any:
        options = {"scale": scale, "window": window, "softcap": softcap, "by_token": by_token}
        tensors = grad, query, key, value, result1, *rows, attn_mask, seed
        return attention_gradients(*tensors, **options, dropout_p=dropout_p, of=of)

    by_token = order != result_order(len(order), 0)
    grad = by_head(grad0, 2)
    rows = row_statistics(grad, by_head(result0, 2), result2)
    both = [by_head(x, 1) for x in gradients(of_key_and_value)] if needed & {"key", "value"} else [None] * 2
    return (
        by_head(gradients(of_query), 2) if "query" in needed else None,
        *both,
        gradients(of_mask) if "attn_mask" in needed else None,
    )
