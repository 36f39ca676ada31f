"""Attention over dense, packed and paged keys. All three share one online softmax."""

from collections.abc import Callable
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from .. import (
    Memory,
    Register,
    WaveError,
    constexpr,
    dim,
    exp,
    f32,
    i1,
    i64,
    index,
    kernel,
    max,
    maximum,
    minimum,
    mma,
    read,
    reduction,
    sum,
    symbols,
    tanh,
    where,
    write,
)
from .arguments import FLOATS, INDICES, batch_shape, check, expanded, folded, integer, real
from .common import EDGES, segments, working

# Each of H heads of keys serves G heads of queries. Queries and keys have width D, and values E.
B, H, G, M, N, D, E = symbols("B H G M N D E")
T, P, S, PAGES, PART = symbols("T P S PAGES PART")

BLOCK = 64
"""How many packed queries go together."""
LEAST_SHARE, MOST_PARTS = 256, 32
"""How finely a paged sequence's keys are divided."""


def attend(rows: tuple[Any, ...], dtype: torch.dtype, tile: Callable[[], Any], start: Any, stop: Any) -> Any:
    """The greatest score, the weights' sum and the weighted values' sum. `tile` gives scores and values."""
    lowest = torch.finfo(dtype).min  # finite, so that a tile of -inf gives no NaN
    empty = [Register[*rows, dtype](lowest), Register[*rows, dtype](0), Register[*rows, E, dtype](0)]

    @reduction(N, init_args=empty, start=start, stop=stop)
    def online(peak: Register, total: Register, acc: Register) -> tuple[Register, ...]:
        scores, values = tile()
        top = max(scores, peak, dim=N)
        weights, decay = exp(scores - top), exp(peak - top)
        return top, sum(weights, total * decay, dim=N), mma(weights.to(values.dtype), values, acc * decay)

    return online


def score(queries: Register, keys: Register, scale: float, softcap: Any) -> Register:
    products = mma(queries, keys, dim=D)
    return products * scale if softcap is None else tanh(products * (scale / softcap)) * softcap


def visible(position: Register, window: Any) -> tuple[Any, Any]:
    left, right = window
    return 0 if left is None else position - left, N if right is None else position + right + 1


def average(total: Register, acc: Register) -> Register:
    return acc / where(total == 0, 1, total)  # as in PyTorch, a row that sees no key is zero


@kernel
def flash_attention(
    query: Memory[..., G, M, D], key: Memory[..., N, D], value: Memory[..., N, E], out: Memory[..., G, M, E],
    attn_mask: Memory[..., G, M, N] | None = None, *, scale: float, window: constexpr, softcap: constexpr,
) -> None:  # fmt: skip
    def tile() -> tuple[Register, Register]:
        scores = score(read(query), read(key), scale, softcap)
        if attn_mask is not None:
            mask = read(attn_mask)
            scores = where(mask, scores, -inf) if mask.dtype == i1 else scores + mask
        return scores, read(value)

    _, total, acc = attend((..., G, M), working(query.dtype), tile, *visible(index(M), window))
    write(average(total, acc), out)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, without dropout.

    With `window_size=(left, right)`, query i sees keys i - left to i + right; -1 is no limit.
    With `softcap`, a scaled score s becomes `softcap * tanh(s / softcap)` before it is masked.
    """
    if real("dropout_p", dropout_p) != 0:
        raise WaveError("`dropout_p` is not supported", "Pass 0, or call PyTorch's own function.")
    heads = ("heads",) if enable_gqa else ()
    check("query", query, FLOATS, (..., *heads, "queries", "width"))
    check("key", key, [query.dtype], (..., *heads, "keys", query.shape[-1]))
    check("value", value, [query.dtype], (..., *heads, key.shape[-2], "width"))
    options = _options(query, scale, is_causal, window_size, softcap)

    outer = -2 - len(heads)
    batch = shared = batch_shape(query=query.shape[:outer], key=key.shape[:outer], value=value.shape[:outer])
    group = 1
    if enable_gqa:
        (key_heads,) = batch_shape(key=key.shape[-3:-2], value=value.shape[-3:-2])
        group = _group(query.shape[-3], key_heads)
        shared, batch = (*batch, key_heads), (*batch, query.shape[-3])
    rows = (*batch, query.shape[-2])
    shape = (*rows, value.shape[-1])
    # In the order of the queries, as PyTorch's is, so that a model's next transpose needs no copy.
    alike = query.shape == shape and query.stride(-1) == 1
    out = torch.empty_like(query) if alike else query.new_empty(shape)

    def grouped(x: Tensor) -> Tensor:
        return x.view(*shared, group, *x.shape[-2:])

    if attn_mask is not None:
        check("attn_mask", attn_mask, [i1, query.dtype, f32])
        attn_mask = grouped(expanded("attn_mask", attn_mask, (*rows, key.shape[-2])))
    query = grouped(query.expand(*rows, -1))
    key, value = key.expand(*shared, -1, -1), value.expand(*shared, -1, -1)
    flash_attention(*folded(len(shared), query, key, value, grouped(out), attn_mask), **options)
    return out


@kernel
def packed_attention(
    query: Memory[T, H, G, D], key: Memory[N, H, D], value: Memory[N, H, E], out: Memory[T, H, G, E],
    query_offsets: Memory[EDGES], key_offsets: Memory[EDGES], scale: float, window: constexpr,
    softcap: constexpr,
) -> None:  # fmt: skip
    first_query, queries_valid = segments(query_offsets, T)
    first_key, keys_valid = segments(key_offsets, N)
    # A block of queries lies in one sequence, so it never reads another's keys.
    # Sequence s begins at block first_query(s) // BLOCK + s, which leaves room for its ragged end.
    block, row = dim("block", T // BLOCK + EDGES), dim("row", BLOCK)
    sequence = sum(first_query(index(EDGES)) // BLOCK + index(EDGES) <= index(block), dim=EDGES) - 1
    begin, end = first_query(sequence), first_query(sequence + 1)
    token = begin + (index(block) - sequence - begin // BLOCK) * BLOCK + index(row)
    offset, length = first_key(sequence), first_key(sequence + 1) - first_key(sequence)

    def tile() -> tuple[Register, Register]:
        own = {N: offset + index(N)}
        return score(read(query, at={T: token}), read(key, at=own), scale, softcap), read(value, at=own)

    start, stop = visible(token - end + length, window)
    stop = where(token < end, minimum(stop, length), 0)
    _, total, acc = attend((block, H, G, row), working(query.dtype), tile, start, stop)
    write(where(queries_valid & keys_valid, average(total, acc), nan), out, at={T: token}, mask=token < end)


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
    if not len(query_offsets):
        raise WaveError("`query_offsets` is empty", "Pass one offset more than there are sequences.")
    check("key_offsets", key_offsets, INDICES, query_offsets.shape)
    options = _options(query, scale, is_causal, window_size, softcap)
    heads = key.shape[1], _group(query.shape[1], key.shape[1])
    out = query.new_empty(*query.shape[:2], value.shape[2])
    queries, outs = torch.unflatten(query, 1, heads), torch.unflatten(out, 1, heads)
    packed_attention(queries, key, value, outs, query_offsets, key_offsets, **options)
    return out


@kernel
def attend_in_parts(
    query: Memory[B, H, G, D], key_cache: Memory[P, S, H, D], value_cache: Memory[P, S, H, E],
    page_table: Memory[B, PAGES], lengths: Memory[B], parts: int, scale: float, window: constexpr,
    softcap: constexpr,
) -> tuple[Register, ...]:  # fmt: skip
    capacity, part, length = dim("N", PAGES * S), dim("PART", parts), read(lengths).to(i64)
    first = maximum(visible(length - 1, window)[0], 0)
    share = -((first - length) // (parts * LEAST_SHARE)) * LEAST_SHARE
    begin = first + index(part) * share

    def tile() -> tuple[Register, Register]:
        token = begin + index(N)
        slot = {P: read(page_table, at={PAGES: token // S}), S: token % S}
        keys, values = read(key_cache, at=slot), read(value_cache, at=slot, fill=nan)
        return score(read(query), keys, scale, softcap), values

    peak, total, acc = attend((B, H, part, G), working(query.dtype), tile, 0, minimum(share, length - begin))
    return peak, where((length >= 0) & (length <= capacity), total, nan), acc


@kernel
def combine_parts(
    peaks: Memory[B, H, PART, G],
    totals: Memory[B, H, PART, G],
    accs: Memory[B, H, PART, G, E],
    dtype: constexpr,
) -> Register:
    decay = exp(read(peaks) - max(read(peaks), dim=PART))
    return average(sum(read(totals) * decay, dim=PART), sum(read(accs) * decay, dim=PART)).to(dtype)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
) -> Tensor:
    """Attention of each sequence's last token, `query` [batch, heads, width], to its `lengths[b]` keys.

    The caches are [pages, slots, heads, width], and `page_table[b]` lists the pages of sequence b in order.
    A sequence with a length or a page in use that is out of range gives NaN.
    """
    check("query", query, FLOATS, ("batch", "heads", "width"))
    check("key_cache", key_cache, [query.dtype], ("pages", "slots", "heads", query.shape[2]))
    check("value_cache", value_cache, [query.dtype], (*key_cache.shape[:3], "width"))
    check("page_table", page_table, INDICES, (len(query), "pages"))
    check("lengths", lengths, INDICES, (len(query),))
    options = _options(query, scale, False, window_size, softcap)
    queries = torch.unflatten(query, 1, (key_cache.shape[2], _group(query.shape[1], key_cache.shape[2])))
    parts = min(page_table.shape[1] * key_cache.shape[1] // LEAST_SHARE, MOST_PARTS) or 1
    partial = attend_in_parts(queries, key_cache, value_cache, page_table, lengths, parts, **options)
    return combine_parts(*partial, query.dtype).flatten(1, 2)


def _group(query_heads: int, key_heads: int) -> int:
    group = query_heads // (key_heads or 1)
    if group * key_heads != query_heads:
        raise WaveError(
            f"`query` has {query_heads} heads, and the keys have {key_heads}",
            "Give each head of keys the same number of heads of queries.",
        )
    return group


def _options(
    query: Tensor, scale: float | None, is_causal: bool, window_size: tuple[int, int], softcap: float | None
) -> dict[str, Any]:
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise WaveError(
            f"`window_size` cannot be {window_size!r}", "Pass (left, right), with -1 for no limit."
        )
    sides = [integer("window_size", side, -1) for side in window_size]
    left, right = (side if 0 <= side < 2**62 else None for side in sides)  # more would overflow
    if softcap is not None and not 0 < (softcap := real("softcap", softcap)) < inf:
        raise WaveError(f"`softcap` cannot be {softcap}", "Pass a positive number, or None for no cap.")
    scale = (query.shape[-1] or 1) ** -0.5 if scale is None else real("scale", scale)
    return {"scale": scale, "window": (left, 0 if is_causal else right), "softcap": softcap}
