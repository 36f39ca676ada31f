"""The substitute for `scaled_dot_product_attention`, which follows the backend that PyTorch would pick."""

from functools import partial
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from ... import bf16, f16, f32, i1
from ...torch_internals import (
    DispatchKey,
    DispatchKeySet,
    attention_backend,
    attention_backend_op,
    has_every_attention_backend,
)
from .. import attention
from ..autocast import narrowed
from .gradients import with_fallback
from .obstacles import PLAIN, Declined, is_finite, is_readable, needs_gradient, require_full_precision

_MATH, _EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value
_GPU_ALIGNMENT = 8
"""PyTorch's GPU kernels pad rows to a multiple of this many elements, and save the padded copies."""
_SWAMPING = 1000
"""A mask's value past which the f32 score that is added to it keeps only four decimals."""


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
) -> Tensor:
    if dropout_p != 0:
        raise Declined("`dropout_p` needs PyTorch's mask")
    if not has_every_attention_backend():
        raise Declined("a backend was chosen, as by sdpa_kernel")
    if scale is not None and not 0 < scale < inf:
        raise Declined("`scale` is not a positive number")
    if not (query.numel() and key.numel() and value.numel()):
        raise Declined("an input is empty")  # PyTorch's choice of a backend would divide by zero heads
    require_full_precision(query)
    query, key, value, attn_mask = narrowed(query, key, value, attn_mask)
    backend = _backend(query, key, value, attn_mask, is_causal, enable_gqa)
    is_recorded = needs_gradient(query, key, value, attn_mask)
    if is_recorded and (backend == _MATH or (not query.is_cpu and query.shape[-1] % _GPU_ALIGNMENT)):
        raise Declined("PyTorch would not save these very tensors for its backward")
    if attn_mask is not None:
        if is_causal and (backend == _MATH or not query.is_cpu):
            raise Declined("it has both `attn_mask` and `is_causal`")
        attn_mask = _additive(attn_mask, query, is_recorded, is_causal)
    arguments = query, key, value, attn_mask, is_causal, scale, enable_gqa, backend
    if query.is_cpu and not is_readable(query):
        if is_recorded:
            raise Declined("a graph's backward pass could not follow a choice that the values decide")
        return torch.ops.wave.attention(*arguments)
    if not is_recorded:
        return _attend(*arguments)
    pytorchs = partial(
        F.scaled_dot_product_attention, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return with_fallback(_attend(*arguments), pytorchs, query, key, value, attn_mask, saves_result=True)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None,
    enable_gqa: bool, backend: int,
) -> Tensor:  # fmt: skip
    """How far a NaN or an infinity spreads depends on a kernel's tiles, so that is left to PyTorch's."""
    options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    result = attention.scaled_dot_product_attention(query, key, value, mask, **options)
    # The library skips the keys and values that `is_causal` hides, so the result may not show theirs.
    suspects = (result, query, key, value) if is_causal else (result,)
    if is_readable(query) and not all(map(is_finite, suspects)):
        raise Declined("an input or the result is not finite")
    return _laid_out(result, query, backend)


def _attend_in_graph(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None,
    enable_gqa: bool, backend: int,
) -> Tensor:  # fmt: skip
    """A graph's tensors have values only when it runs, so this op makes the choice then."""
    try:
        return _attend(query, key, value, mask, is_causal, scale, enable_gqa, backend)
    except Declined:
        options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return _laid_out(F.scaled_dot_product_attention(query, key, value, mask, **options), query, backend)


_library: Any = torch.library.Library("wave", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("attention" + torch.library.infer_schema(_attend_in_graph, mutates_args=()))
_library.impl("attention", _attend_in_graph, "CPU")
torch.library.register_fake("wave::attention", _attend, lib=_library)


def _backend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, enable_gqa: bool
) -> int:
    arguments = query, key, value, mask, 0.0, is_causal
    if type(query) in PLAIN:
        return attention_backend(*arguments, enable_gqa=enable_gqa)
    # A graph's tensors would be dispatched as meta tensors, so the device's own function is named.
    keys = DispatchKeySet(DispatchKey.CPU if query.is_cpu else DispatchKey.CUDA)
    return attention_backend_op.redispatch(keys, *arguments, enable_gqa=enable_gqa)


def _additive(mask: Tensor, query: Tensor, is_recorded: bool, is_causal: bool) -> Tensor:
    """PyTorch adds -inf to a hidden score, so a NaN there stays one. It saves this mask, not the bools."""
    if mask.dim() < 2:
        raise Declined("`attn_mask` has fewer than two dimensions")
    if mask.dtype == i1:
        return torch.where(mask, 0.0, -inf).to(query.dtype)
    if mask.dtype != query.dtype and not (mask.dtype == f32 and query.is_cpu and query.dtype in (f16, bf16)):
        raise Declined("`attn_mask` and `query` have different dtypes")
    if is_recorded and is_readable(mask) and _swamps_a_row(mask, is_causal):
        raise Declined("`attn_mask` hides a whole row with a finite number")
    if is_recorded and not mask.is_cpu and any(stride % _GPU_ALIGNMENT for stride in mask.stride()[:-1]):
        return mask.clone()
    return mask


def _swamps_a_row(mask: Tensor, is_causal: bool) -> bool:
    """PyTorch saves a row's peak and its total as one sum, so its backward loses the total of such a row."""
    # A causal row ends early, so any of its running peaks may be its last.
    peaks = mask.detach().cummax(-1).values if is_causal else mask.detach().amax(-1)
    return peaks.nan_to_num(neginf=0).abs().max().item() > _SWAMPING


def _laid_out(result: Tensor, query: Tensor, backend: int) -> Tensor:
    """A model may view the result wherever the layout of PyTorch's allows that."""
    if backend == _MATH:
        return result.contiguous()
    if backend == _EFFICIENT:
        return result.transpose(1, 2).contiguous().transpose(1, 2)
    if result.stride() == query.stride() or (query.shape[0] == 1 == query.shape[2] and query.stride(1)):
        return result
    if result.shape != query.shape:
        raise Declined("the values have another width than the queries")
    blank = torch.empty_like(query)  # the other backends follow the queries
    return result if blank.stride() == result.stride() else blank.copy_(result)
