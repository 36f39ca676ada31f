"""Attention within sequences of different lengths, which are packed end to end."""

from collections.abc import Set
from functools import partial
from math import nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import (
    Memory,
    Register,
    WaveError,
    constexpr,
    dim,
    exp,
    index,
    kernel,
    minimum,
    mma,
    read,
    reduction,
    sum,
    symbols,
    where,
    write,
    zeros,
)
from .arguments import FLOATS, INDICES, check, needs_gradient
from .common import EDGES, read_wide, segments, working
from .online_softmax import D, E, G, H, N, attend, average, group_size, score, score_options

(T,) = symbols("T")

BLOCK = 64
"""How many of a sequence's packed queries go through its keys together."""


class _Blocks:
    """The tokens of packed sequences, in blocks that each lie in one sequence.

    So a block never reads the `others`, the keys of its queries or the queries of its keys, of another one.
    """

    def __init__(
        self, tokens: Any, offsets: Memory[EDGES], others: Any, other_offsets: Memory[EDGES]
    ) -> None:
        (first, valid), (other_first, other_valid) = (
            segments(offsets, tokens),
            segments(other_offsets, others),
        )
        # Sequence s begins at block first(s) // BLOCK + s, which leaves room for its ragged end.
        self.block, self.row = block, row = dim("block", tokens // BLOCK + EDGES), dim("row", BLOCK)
        sequence = sum(first(index(EDGES)) // BLOCK + index(EDGES) <= index(block), dim=EDGES) - 1
        begin, end = first(sequence), first(sequence + 1)
        token = begin + (index(block) - sequence - begin // BLOCK) * BLOCK + index(row)
        self.at, self.is_live, self.valid = {tokens: token}, token < end, valid & other_valid
        self._others, self._offset = others, other_first(sequence)
        self._length = other_first(sequence + 1) - self._offset
        self._place = token - end + self._length

    def others(self) -> dict[Any, Register]:
        """In a loop over the others, where to read them."""
        return {self._others: self._offset + index(self._others)}

    def bounds(self, before: int | None, after: int | None) -> dict[str, Any]:
        """For that loop. Each side's last token stands at the other's."""
        stop = self._length if after is None else minimum(self._place + after + 1, self._length)
        return {"start": 0 if before is None else self._place - before, "stop": where(self.is_live, stop, 0)}

    def stored(self, value: Register, dims: tuple[Any, ...], dtype: torch.dtype) -> Memory:
        write(where(self.valid, value, nan), result := zeros(dims, dtype), at=self.at, mask=self.is_live)
        return result


@kernel(static=[])
def packed_attention(
    query: Memory[T, H, G, D], key: Memory[N, H, D], value: Memory[N, H, E], query_offsets: Memory[EDGES],
    key_offsets: Memory[EDGES], scale: float, window: constexpr, softcap: constexpr, has_backward: constexpr,
) -> tuple[Memory, ...]:  # fmt: skip
    queries, dtype = _Blocks(T, query_offsets, N, key_offsets), working(query.dtype)

    def tile() -> tuple[Register, Register]:
        keys, values = (read(x, at=queries.others()) for x in (key, value))
        return score(read(query, at=queries.at), keys, scale, softcap, has_backward), values

    peak, total, acc = attend((queries.block, H, G, queries.row), dtype, tile, **queries.bounds(*window))
    statistics = [queries.stored(x, (T, H, G), dtype) for x in (peak, total) if has_backward]
    return queries.stored(average(total, acc), (T, H, G, E), query.dtype), *statistics


class _Forward(NamedTuple):
    """A forward call's memories and options, with each row's statistics."""

    grad: Memory
    query: Memory
    key: Memory
    value: Memory
    peak: Memory
    inverse_total: Memory
    delta: Memory
    scale: float
    softcap: float | None

    def tile(self, queries: dict[Any, Register], keys: dict[Any, Register]) -> tuple[Register, Register]:
        """The weights of the queries and keys at these positions, and the gradients of their scores."""
        grad, query, peak, inverse_total, delta = (
            read(x, at=queries) for x in (self.grad, self.query, self.peak, self.inverse_total, self.delta)
        )
        # Where scores are large, one ulp between these and the forward pass's would change the weights.
        scores = score(query, read(self.key, at=keys), self.scale, self.softcap, reproducible=True)
        weights = exp(scores - peak) * inverse_total
        d_scores = weights * (mma(grad, read(self.value, at=keys), dim=E) - delta)
        if self.softcap is None:
            return weights, d_scores
        return weights, d_scores * (1 - scores * scores * self.softcap**-2)


@kernel(static=[])
def row_statistics(
    grad: Memory[T, H, G, E], out: Memory[T, H, G, E], totals: Memory[T, H, G], d_totals: Memory[T, H, G]
) -> tuple[Register, Register]:
    """Each row's 1 / total, and FlashAttention's delta: the weighted mean of its weights' gradients."""
    total = read(totals)
    delta = sum(read_wide(grad) * read_wide(out), dim=E) - read(d_totals) * total
    return where(total == 0, 0, 1 / total), delta


@kernel(static=[])
def packed_gradients(
    grad: Memory[T, H, G, E], query: Memory[T, H, G, D], key: Memory[N, H, D], value: Memory[N, H, E],
    peak: Memory[T, H, G], inverse_total: Memory[T, H, G], delta: Memory[T, H, G],
    query_offsets: Memory[EDGES], key_offsets: Memory[EDGES], scale: float, window: constexpr,
    softcap: constexpr, of: constexpr,
) -> Any:  # fmt: skip
    forward = _Forward(grad, query, key, value, peak, inverse_total, delta, scale, softcap)
    return of(forward, query_offsets, key_offsets, window)


def _of_query(forward: _Forward, query_offsets: Memory, key_offsets: Memory, window: Any) -> Memory:
    queries, dtype = _Blocks(T, query_offsets, N, key_offsets), forward.query.dtype
    empty = Register[queries.block, H, G, queries.row, D, working(dtype)](0)

    @reduction(N, init_args=[empty], **queries.bounds(*window))
    def total(acc: Register) -> Register:
        d_scores = forward.tile(queries.at, queries.others())[1]
        return mma(d_scores.to(dtype), read(forward.key, at=queries.others()), acc)

    return queries.stored(total * forward.scale, (T, H, G, D), dtype)


def _of_key_and_value(
    forward: _Forward, query_offsets: Memory, key_offsets: Memory, window: Any
) -> tuple[Memory, Memory]:
    keys, dtype = _Blocks(N, key_offsets, T, query_offsets), forward.query.dtype
    empty = [Register[keys.block, H, keys.row, width, working(dtype)](0) for width in (D, E)]

    @reduction(G, init_args=empty, step=1)
    def groups(*accs: Register) -> Any:
        @reduction(T, init_args=accs, **keys.bounds(*window[::-1]))
        def queries(of_key: Register, of_value: Register) -> tuple[Register, Register]:
            weights, d_scores = forward.tile(keys.others(), keys.at)
            query, grad = (read(x, at=keys.others()) for x in (forward.query, forward.grad))
            return mma(d_scores.to(dtype), query, of_key), mma(weights.to(dtype), grad, of_value)

        return tuple(queries)

    return keys.stored(groups[0] * forward.scale, (N, H, D), dtype), keys.stored(groups[1], (N, H, E), dtype)


@packed_attention.register_backward
def _packed_backward(
    grad0: Tensor, grad2: Tensor, result0: Tensor, result1: Tensor, result2: Tensor, query: Tensor,
    key: Tensor, value: Tensor, query_offsets: Tensor, key_offsets: Tensor, scale: float, window: Any,
    softcap: float | None, needed: Set[str],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """A derived backward would add the gradients of the keys with atomics, once for each block of queries."""
    # In a second derivative the totals have a gradient. The peaks need none, since any shift would do.
    tensors = grad0, query, key, value, result1.detach(), *row_statistics(grad0, result0, result2, grad2)
    gradients = partial(packed_gradients, *tensors, query_offsets, key_offsets, scale, window, softcap)
    both = gradients(_of_key_and_value) if needed & {"key", "value"} else (None, None)
    return gradients(_of_query) if "query" in needed else None, *both


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
) -> Tensor:
    """Attention within each of several sequences, packed end to end as [tokens, heads, width].

    Sequence s has tokens `offsets[s]` up to `offsets[s + 1]`, and its last query stands at its last key.
    Unless both offsets rise from 0 to the number of tokens, the whole result is NaN.
    """
    check("query", query, FLOATS, ("tokens", "heads", "width"))
    check("key", key, [query.dtype], ("tokens", "heads", query.shape[2]))
    check("value", value, [query.dtype], (*key.shape[:2], "width"))
    check("query_offsets", query_offsets, INDICES, ("sequences + 1",))
    if not query_offsets.shape[0]:
        raise WaveError("`query_offsets` is empty", "Pass one offset more than there are sequences.")
    check("key_offsets", key_offsets, INDICES, query_offsets.shape)
    options = score_options(query, scale, is_causal, window_size, softcap)
    heads = key.shape[1], group_size(query.shape[1], key.shape[1])
    tensors = torch.unflatten(query, 1, heads), key, value
    results = packed_attention(
        *tensors, query_offsets, key_offsets, **options, has_backward=needs_gradient(*tensors)
    )
    return results[0].flatten(1, 2)
