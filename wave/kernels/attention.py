"""Attention over dense keys, as a formula. The compiler finds its loops and its backward."""

from math import inf

import torch
from torch import Tensor

from .. import (
    Memory,
    Register,
    constexpr,
    dim,
    exp,
    f32,
    i1,
    index,
    kernel,
    max,
    maximum,
    mma,
    permute,
    read,
    sum,
    where,
)
from .arguments import FLOATS, check, needs_gradient, probability
from .autocast import narrowed
from .online_softmax import D, E, G, M, N, average, group_size, score, score_options
from .randomness import fresh_seed, survival
from .views import batch_shape, broadcast, expanded, folded, in_even_shards, is_transposed, same


@kernel(static=[])
def flash_attention(
    query: Memory[..., G, M, D], key: Memory[..., N, D], value: Memory[..., N, E],
    attn_mask: Memory[..., G, M, N] | None = None, seed: Memory[()] | None = None, *, scale: float,
    window: constexpr, softcap: constexpr, group: constexpr, by_token: constexpr, has_backward: constexpr,
    has_usual_scale: constexpr, dropout_p: float = 0.0,
) -> Register:  # fmt: skip
    dim("G", group)
    # The sign of a scale that comes with the call would cost a GPU a pass over the queries.
    factor = D**-0.5 if has_usual_scale else scale
    scores, (left, right) = score(read(query), read(key), factor, softcap, has_backward), window
    if attn_mask is not None:
        scores = where(read(attn_mask), scores, -inf) if attn_mask.dtype == i1 else scores + read(attn_mask)
    if left is not None:
        scores = where(index(N) >= index(M) - left, scores, -inf)
    if right is not None:
        scores = where(index(N) <= index(M) + right, scores, -inf)
    # A finite peak, so that a row of -inf gives no NaN.
    weights = exp(scores - maximum(max(scores, dim=N), torch.finfo(scores.dtype).min))
    # The mask is the one that `dropout` would draw for the whole tensor of weights.
    kept = weights if seed is None else weights * survival(seed, (..., G, M, N), dropout_p, weights.dtype)
    out = average(sum(weights, dim=N), mma(kept.to(value.dtype), read(value), dim=N))
    heads = query.dims[:-3]
    order = (*heads[:-1], M, heads[-1], G, E) if by_token else (*heads, G, M, E)
    return permute(out, order).to(query.dtype)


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
    """`torch.nn.functional.scaled_dot_product_attention`.

    With `window_size=(left, right)`, query i sees keys i - left to i + right; -1 is no limit.
    With `softcap`, a scaled score s becomes `softcap * tanh(s / softcap)` before it is masked.
    """
    dropout_p = probability("dropout_p", dropout_p)
    query, key, value, attn_mask = narrowed(query, key, value, attn_mask)
    heads = ("heads",) if enable_gqa else ()
    check("query", query, FLOATS, (..., *heads, "queries", "width"))
    check("key", key, [query.dtype], (..., *heads, "keys", query.shape[-1]))
    check("value", value, [query.dtype], (..., *heads, key.shape[-2], "width"))
    options = score_options(query, scale, is_causal, window_size, softcap)

    outer = -2 - len(heads)
    q, k, v = tuple(query.shape), tuple(key.shape), tuple(value.shape)  # a torch.Size is slow to slice
    batch = shared = batch_shape(query=q[:outer], key=k[:outer], value=v[:outer])
    group = 1
    if enable_gqa:
        (key_heads,) = batch_shape(key=k[-3:-2], value=v[-3:-2])
        group = group_size(q[-3], key_heads)
        shared, batch = (*batch, key_heads), (*batch, q[-3])
        query, key, value, attn_mask = (
            in_even_shards(x, -3, key_heads) for x in (query, key, value, attn_mask)
        )
    rows = (*batch, q[-2])
    # In the order of the queries, as PyTorch's result is, so that a model's next transpose needs no copy.
    by_token = is_transposed(query)

    def grouped(x: Tensor) -> Tensor:
        return x.unsqueeze(-3) if group == 1 else x.view(*shared, group, *x.shape[-2:])

    if attn_mask is not None:
        check("attn_mask", attn_mask, [i1, query.dtype, f32])
        attn_mask = grouped(expanded("attn_mask", attn_mask, (*rows, k[-2])))
    query = grouped(query if same(q[:-1], rows) else broadcast(query, (*rows, -1)))
    if not (same(k[:-2], shared) and same(v[:-2], shared)):
        key, value = broadcast(key, (*shared, -1, -1)), broadcast(value, (*shared, -1, -1))
    tensors = folded(len(shared) - by_token, query, key, value, attn_mask)
    if dropout_p:
        options |= {"seed": fresh_seed(query), "dropout_p": dropout_p}
    has_backward = needs_gradient(*tensors)
    options["has_usual_scale"] = q[-1] > 0 and (scale is None or options["scale"] == q[-1] ** -0.5)
    out = flash_attention(*tensors, group=group, by_token=by_token, has_backward=has_backward, **options)
    if by_token:
        return out.view(*batch[:-1], rows[-1], batch[-1], v[-1]).transpose(-2, -3)
    return out.view(*rows, v[-1])
