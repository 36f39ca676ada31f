"""Drawing a token from each row of logits."""

from math import inf

import torch
from torch import Tensor

from .. import (
    Memory,
    Register,
    WaveError,
    clamp,
    constexpr,
    cumsum,
    dim,
    exp,
    index,
    kernel,
    max,
    maximum,
    min,
    rand,
    read,
    sort,
    symbols,
    take,
    topk,
    where,
)
from .arguments import FLOATS, check, integer, probability, real
from .common import read_wide
from .randomness import fresh_seed
from .views import folded, viewed

(V,) = symbols("V")


@kernel(static=[])
def draw_tokens(
    logits: Memory[..., V], seed: Memory[()], temperature: float, top_p: float, top_k: constexpr,
    has_nucleus: constexpr,
) -> Register:  # fmt: skip
    row, tokens, along = read_wide(logits), None, V
    if top_k:
        along = dim("K", top_k)
        row, tokens = topk(row, dim=V, into=along)
    elif has_nucleus:
        row, tokens = sort(row, dim=V, descending=True)
    limits = torch.finfo(row.dtype)  # a temperature that rounds to 0 or to infinity would give NaN
    weights = exp((row - max(row, dim=along)) / clamp(temperature, limits.tiny, limits.max))
    # A scan's rounding may let the sum rise at a weight of zero, and such a token must never be drawn.
    running = where(weights > 0, cumsum(weights, dim=along), -1)
    mass = max(running, dim=along)
    if has_nucleus:
        mass = min(where(running >= top_p * mass, running, inf), dim=along)
    share = maximum(rand(read(seed), ...), 2**-25)  # 0 would take the first token, however unlikely
    place = min(where(running >= share * mass, index(along), V), dim=along)
    token = place if tokens is None else take(tokens, at={along: place})
    return where((mass > 0) & (mass < inf), token, -1)


def sample(logits: Tensor, *, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """Draws a position of each row of `logits` [..., V], from `softmax(logits / temperature)`.

    Only the `top_k` greatest count, if that is not 0, and of those the fewest that have `top_p` of their
    probability. A temperature of 0 takes the greatest. A row that has no distribution gives -1.
    """
    check("logits", logits, FLOATS, (..., "tokens"))
    if not (size := logits.shape[-1]):
        raise WaveError("`logits` has no tokens to draw from", "Give its last dimension at least one.")
    if not 0 <= (temperature := real("temperature", temperature)) < inf:
        raise WaveError(f"`temperature` cannot be {temperature}", "Pass a finite number, from 0 up.")
    top_k, top_p = integer("top_k", top_k, 0), probability("top_p", top_p)
    if temperature == 0:
        temperature, top_k = 1.0, 1
    rows = folded(logits.dim() - 1, logits.detach())
    tokens = draw_tokens(*rows, fresh_seed(logits), temperature, top_p, top_k * (top_k < size), top_p < 1)
    return viewed(tokens, logits.shape[:-1])
