"""Attention over dense keys."""

from torch import Tensor

from .. import Memory, Register, constexpr, dim, f32, i1, index, kernel, permute, read
from .arguments import FLOATS, check, needs_gradient, probability
from .attention_gradients import attention_backward
from .autocast import narrowed
from .common import working
from .online_softmax import (
    D,
    E,
    G,
    M,
    N,
    attend,
    average,
    dropped,
    group_size,
    masked,
    result_order,
    score,
    score_options,
    visible,
)
from .randomness import fresh_seed
from .views import batch_shape, broadcast, expanded, folded, in_even_shards, is_transposed, same


@kernel
def flash_attention(
    query: Memory[..., G, M, D], key: Memory[..., N, D], value: Memory[..., N, E],
    attn_mask: Memory[..., G, M, N] | None = None, seed: Memory[()] | None = None, *, scale: float,
    window: constexpr, softcap: constexpr, group: constexpr, order: constexpr, has_backward: constexpr,
    dropout_p: float = 0.0,
) -> tuple[Register, ...]:  # fmt: skip
    def tile() -> tuple[Register, Register]:
        return masked(score(read(query), read(key), scale, softcap, has_backward), attn_mask), read(value)

    def drop(weights: Register) -> Register:
        return dropped(weights, seed, dropout_p)

    rows = ..., dim("G", group), M
    peak, total, acc = attend(rows, working(query.dtype), tile, *visible(index(M), window), drop)
    return permute(average(total, acc), [acc.dims[i] for i in order]).to(query.dtype), peak, total


flash_attention.register_backward(attention_backward, "query", "key", "value", "attn_mask")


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
    order = result_order(tensors[0].dim(), 2 * by_token)
    has_backward = needs_gradient(*tensors)
    if dropout_p:
        options |= {"seed": fresh_seed(query), "dropout_p": dropout_p}
    out, _, _ = flash_attention(*tensors, group=group, order=order, has_backward=has_backward, **options)
    if by_token:
        return out.view(*batch[:-1], rows[-1], batch[-1], v[-1]).transpose(-2, -3)
    return out.view(*rows, v[-1])
