"""What the library's functions compute, in PyTorch's own operations."""

import math
from functools import partial

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    None: lambda y: y,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def linear(*args, activation=None):
    return ACTIVATIONS[activation](F.linear(*args))


def grouped_matmul(x, weight, offsets):
    return torch.cat([rows @ w for rows, w in zip(x.split(offsets.diff().tolist()), weight)])


def int4_linear(x, weight, scales, bias=None):
    levels = torch.stack([weight & 15, weight >> 4], -1).flatten(1).to(x.dtype) - 8
    return F.linear(x, levels * scales.repeat_interleave(x.shape[-1] // scales.shape[1], 1), bias)


def quantized_matmul(
    a, b, input_zero_point=0, other_zero_point=0, multiplier=None, shift=0, output_zero_point=0
):
    exact = (a.long() - input_zero_point) @ (b.long() - other_zero_point)
    if multiplier is None:
        return exact.int()
    rounded = (exact * multiplier + 2**shift // 2) // 2**shift
    return (rounded + output_zero_point).clamp(-128, 127).to(torch.int8)


def rope(x, cos, sin, interleaved=False):
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.tensor_split(2, -1)
    turned = [a * cos - b * sin, b * cos + a * sin]
    return torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)


def attention(q, k, v, attn_mask=None, *, window_size=(-1, -1), softcap=None, first_position=0, **options):
    if (window_size, softcap, first_position) == ((-1, -1), None, 0):
        return F.scaled_dot_product_attention(q, k, v, attn_mask, **options)
    left, right = (math.inf if side < 0 else side for side in window_size)
    ahead = torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None] - first_position
    seen = (ahead >= -left) & (ahead <= (0 if options.pop("is_causal", False) else right))
    seen = seen if attn_mask is None else seen & attn_mask
    if softcap is None:
        return F.scaled_dot_product_attention(q, k, v, seen, **options)
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = softcap * torch.tanh(q @ k.mT * options.get("scale", q.shape[-1] ** -0.5) / softcap)
    return scores.masked_fill(~seen, -math.inf).softmax(-1).nan_to_num(0) @ v


def one_sequence(q, k, v, **options):
    """Of [tokens, heads, width], with the last query at the last key."""
    heads_first = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = attention(*heads_first, first_position=len(k) - len(q), enable_gqa=True, **options)
    return out[0].transpose(0, 1)


def varlen_attention(q, k, v, query_offsets, key_offsets, **options):
    queries, keys = query_offsets.diff().tolist(), key_offsets.diff().tolist()
    return torch.cat(
        [one_sequence(*s, **options) for s in zip(q.split(queries), k.split(keys), v.split(keys))]
    )


def paged_attention(q, keys, values, table, lengths, **options):
    out = q.new_empty(*q.shape[:2], values.shape[-1])
    for b, length in enumerate(lengths):
        k, v = (cache[table[b]].flatten(0, 1)[:length] for cache in (keys, values))
        out[b] = one_sequence(q[b, None], k, v, **options)[0]
    return out


def topk(x, k, dim=-1, largest=True):
    """torch.topk leaves the order of equals open."""
    ordered = x.sort(stable=True, dim=dim, descending=largest)
    return torch.return_types.topk([part.narrow(dim, 0, k) for part in ordered])


def mixture_of_experts(x, router, gate, up, down, top_k, renormalize=True):
    probabilities = (x @ router.T).softmax(-1)
    best, experts = probabilities.topk(top_k)
    shares = best / best.sum(-1, keepdim=True) if renormalize else best
    weights = torch.zeros_like(probabilities).scatter(-1, experts, shares)
    gates, ups = (torch.einsum("...k,efk->...ef", x, weight) for weight in (gate, up))
    return torch.einsum("...ef,ekf,...e->...k", F.silu(gates) * ups, down, weights)


def mamba(u, delta, a, b, c, state):
    y = torch.empty_like(u)
    for t in range(u.shape[2]):
        state = (delta[..., t, None] * a).exp() * state + (delta * u)[..., t, None] * b[:, None, :, t]
        y[..., t] = (state * c[:, None, :, t]).sum(2)
    return y, state


def delta_rule(inputs, state, dtype=torch.float64):
    q, k, v, g, beta = (x.to(dtype) for x in inputs)
    out, state = torch.empty_like(v), state.to(dtype)
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        error = v[:, t] - (k[:, t, :, None] @ state).squeeze(2)
        state = state + k[:, t, :, :, None] * (beta[:, t, :, None] * error)[:, :, None]
        out[:, t] = (q[:, t, :, None] @ state).squeeze(2) * q.shape[3] ** -0.5
    return out, state


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def from_mxfp4(weight, scales):
    powers = (2.0 ** (scales.double() - 127)).where(scales < 255, math.nan)
    return E2M1[torch.stack([weight & 15, weight >> 4], -1).flatten(1).long()] * powers.repeat_interleave(
        32, 1
    )


def selective_scan(u, delta, a, b, c, skip, z, bias, *, delta_softplus):
    delta = delta + bias[:, None]
    y, _ = mamba(u, F.softplus(delta) if delta_softplus else delta, a, b, c, 0)
    return (y + skip[:, None] * u) * F.silu(z)


def gated_delta_rule(q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False):
    first = q.new_zeros(len(q), *q.shape[2:], v.shape[3]) if initial_state is None else initial_state
    out, state = delta_rule((q, k, v, g, beta), first, q.dtype)
    return out, state if output_final_state else None


REFERENCES = {
    "cumsum": torch.cumsum,
    "gated_delta_rule": gated_delta_rule,
    "grouped_matmul": grouped_matmul,
    "int4_linear": int4_linear,
    "linear": linear,
    "matmul": torch.matmul,
    "mixture_of_experts": mixture_of_experts,
    "mxfp4_linear": lambda x, weight, scales, bias: F.linear(x, from_mxfp4(weight, scales).to(x.dtype), bias),
    "paged_attention": paged_attention,
    "quantized_matmul": quantized_matmul,
    "rope": rope,
    "scaled_dot_product_attention": attention,
    "selective_scan": selective_scan,
    "sort": partial(torch.sort, stable=True),
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "topk": topk,
    "varlen_attention": varlen_attention,
}
