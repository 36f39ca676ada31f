"""Which substitute stands in for each of PyTorch's functions, in each spelling."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import WaveError
from ...torch_internals import is_view
from . import attention, products, rows, sequences
from .obstacles import Declined, unusual_setting


def _both(name: str, substitute: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    return {getattr(torch, name): substitute, getattr(Tensor, name): substitute}


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **_both("addmm", products.addmm),
    **_both("bmm", products.of_rank(3)),
    **_both("cumsum", sequences.cumsum),
    **_both("log_softmax", rows.log_softmax.method),
    **_both("matmul", products.matmul),
    **_both("mm", products.of_rank(2)),
    **_both("softmax", rows.softmax.method),
    **_both("topk", sequences.topk),
    torch.rms_norm: rows.rms_norm,
    F.conv2d: products.conv2d,
    F.cross_entropy: rows.cross_entropy,
    F.embedding: sequences.embedding,
    F.layer_norm: rows.layer_norm,
    F.linear: products.linear,
    F.log_softmax: rows.log_softmax.functional,
    F.rms_norm: rows.rms_norm,
    F.scaled_dot_product_attention: attention.scaled_dot_product_attention,
    F.softmax: rows.softmax.functional,
}

# A substitute has no side effect, so whatever a bad argument makes it raise, PyTorch can still have its say.
_REFUSALS = (Declined, WaveError, TypeError, AttributeError, IndexError, ValueError, RuntimeError)


def attempt(func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The substitute's result, or else a string that says why the call stays with PyTorch."""
    if reason := unusual_setting():
        return reason
    try:
        result = SUBSTITUTES[func](*args, **kwargs)
    except _REFUSALS as error:
        return str(error.args[0]).partition("\n")[0] if error.args else repr(error)
    if type(result) is not Tensor:
        return result
    if not result.numel() or result.is_meta:
        return "the result has no elements to compute"
    # A view made under no_grad could not be changed in place outside it.
    return result.detach() if is_view(result) and not result.requires_grad else result
