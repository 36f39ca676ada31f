"""What the attentions share: their scores and options, and the ragged ones' online softmax."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from .. import (
    Register,
    WaveError,
    exp,
    max,
    mma,
    reduction,
    sum,
    symbols,
    tanh,
    where,
)
from .arguments import integer, real

# Each of H heads of keys serves G heads of queries. Queries and keys have width D, and values E.
H, G, M, N, D, E = symbols("H G M N D E")


def attend(rows: tuple[Any, ...], dtype: torch.dtype, tile: Callable[[], Any], start: Any, stop: Any) -> Any:
    """The greatest score, the weights' sum and the weighted values' sum. `tile` gives scores and values."""
    lowest = torch.finfo(dtype).min  # finite, so that a tile of -inf gives no NaN
    empty = [Register[*rows, dtype](lowest), Register[*rows, dtype](0), Register[*rows, E, dtype](0)]

    @reduction(N, init_args=empty, start=start, stop=stop)
    def online(peak: Register, total: Register, acc: Register) -> tuple[Register, ...]:
        scores, values = tile()
        top = max(scores, peak, dim=N)
        weights, decay = exp(scores - top), exp(peak - top)
        total = sum(weights, total * decay, dim=N)
        return top, total, mma(weights.to(values.dtype), values, acc * decay)

    return online


def score(query: Register, key: Register, scale: float, softcap: Any, reproducible: bool = False) -> Register:
    products = mma(query, key, dim=D, reproducible=reproducible)
    return products * scale if softcap is None else tanh(products * (scale / softcap)) * softcap


def average(total: Register, acc: Register) -> Register:
    return acc / where(total == 0, 1, total)  # as in PyTorch, a row that sees no key is zero


def group_size(query_heads: int, key_heads: int) -> int:
    group = query_heads // (key_heads or 1)
    if group * key_heads != query_heads:
        raise WaveError(
            f"`query` has {query_heads} heads, and the keys have {key_heads}",
            "Give each head of keys the same number of heads of queries.",
        )
    return group


def score_options(
    query: Tensor, scale: float | None, is_causal: bool, window_size: tuple[int, int], softcap: float | None
) -> dict[str, Any]:
    left, right = (None, None) if window_size == (-1, -1) else _sides(window_size)
    if softcap is not None and not 0 < (softcap := real("softcap", softcap)) < inf:
        raise WaveError(f"`softcap` cannot be {softcap}", "Pass a positive number, or None for no cap.")
    scale = (query.shape[-1] or 1) ** -0.5 if scale is None else real("scale", scale)
    return {"scale": scale, "window": (left, 0 if is_causal else right), "softcap": softcap}


def _sides(window_size: object) -> list[int | None]:
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise WaveError(
            f"`window_size` cannot be {window_size!r}", "Pass (left, right), with -1 for no limit."
        )
    sides = [integer("window_size", side, -1) for side in window_size]
    return [side if 0 <= side < 2**62 else None for side in sides]  # more would overflow
