"""Attention of one query for each sequence, to keys that lie in pages."""

from math import nan

import torch
from torch import Tensor

from .. import (
    Memory,
    Register,
    constexpr,
    dim,
    i64,
    index,
    kernel,
    read,
    symbols,
    where,
)
from .arguments import FLOATS, INDICES, check
from .common import working
from .online_softmax import D, E, G, H, N, attend, average, group_size, score, score_options

B, P, S, PAGES = symbols("B P S PAGES")


@kernel(static=[])
def attend_to_pages(
    query: Memory[B, H, G, D], key_cache: Memory[P, S, H, D], value_cache: Memory[P, S, H, E],
    page_table: Memory[B, PAGES], lengths: Memory[B], scale: float, window: constexpr, softcap: constexpr,
) -> Register:  # fmt: skip
    capacity, length = dim("N", PAGES * S), read(lengths).to(i64)

    def tile() -> tuple[Register, Register]:
        at = {P: read(page_table, at={PAGES: index(N) // S}), S: index(N) % S}
        keys, values = read(key_cache, at=at), read(value_cache, at=at, fill=nan)
        return score(read(query), keys, scale, softcap), values

    start = 0 if window[0] is None else length - 1 - window[0]
    _, total, acc = attend((B, H, G), working(query.dtype), tile, start, length)
    return average(where((length >= 0) & (length <= capacity), total, nan), acc).to(query.dtype)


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
    check("page_table", page_table, INDICES, (query.shape[0], "pages"))
    check("lengths", lengths, INDICES, (query.shape[0],))
    options = score_options(query, scale, False, window_size, softcap)
    queries = torch.unflatten(query, 1, (key_cache.shape[2], group_size(query.shape[1], key_cache.shape[2])))
    return attend_to_pages(queries, key_cache, value_cache, page_table, lengths, **options).flatten(1, 2)
