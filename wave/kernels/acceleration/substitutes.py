"""Which substitute stands in for each of PyTorch's functions, in each spelling."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import WaveError
from ...torch_internals import is_view
from . import attention, gains, images, products, rows, sequences
from .obstacles import Declined, unusual_setting


class Substitute(NamedTuple):
    run: Callable[..., Any]
    why_no_gain: Callable[..., str | None]


def _both(name: str, *parts: Callable[..., Any]) -> dict[Any, Substitute]:
    return dict.fromkeys((getattr(torch, name), getattr(Tensor, name)), Substitute(*parts))


SUBSTITUTES: dict[Any, Substitute] = {
    **_both("addmm", products.addmm, gains.addmm),
    **_both("bmm", products.of_rank(3), gains.bmm),
    **_both("cumsum", sequences.cumsum, gains.cumsum),
    **_both("log_softmax", rows.log_softmax.method, gains.rows),
    **_both("matmul", products.matmul, gains.matmul),
    **_both("mm", products.of_rank(2), gains.bmm),
    **_both("softmax", rows.softmax.method, gains.rows),
    **_both("topk", sequences.topk, gains.never),
    torch.rms_norm: Substitute(rows.rms_norm, gains.rms_norm),
    F.conv2d: Substitute(images.conv2d, gains.conv2d),
    F.cross_entropy: Substitute(rows.cross_entropy, gains.rows),
    F.embedding: Substitute(sequences.embedding, gains.never),
    F.layer_norm: Substitute(rows.layer_norm, gains.layer_norm),
    F.linear: Substitute(products.linear, gains.linear),
    F.log_softmax: Substitute(rows.log_softmax.functional, gains.rows),
    F.max_pool2d: Substitute(images.max_pool2d, gains.max_pool2d),
    F.rms_norm: Substitute(rows.rms_norm, gains.rms_norm),
    F.scaled_dot_product_attention: Substitute(attention.scaled_dot_product_attention, gains.attention),
    F.softmax: Substitute(rows.softmax.functional, gains.rows),
}

# A substitute has no side effect, so whatever a bad argument makes it raise, PyTorch can still have its say.
_REFUSALS = (Declined, WaveError, TypeError, AttributeError, IndexError, ValueError, RuntimeError)


def why_no_gain(func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
    try:
        return SUBSTITUTES[func].why_no_gain(*args, **kwargs)
    except _REFUSALS:
        return "its arguments are not of the usual kind"


def attempt(func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], force: bool) -> Any:
    """The substitute's result, or else a string that says why the call stays with PyTorch."""
    if reason := (not force and why_no_gain(func, args, kwargs)) or unusual_setting():
        return reason
    try:
        result = SUBSTITUTES[func].run(*args, **kwargs)
    except _REFUSALS as error:
        return str(error.args[0]).partition("\n")[0] if error.args else repr(error)
    if type(result) is not Tensor:
        return result
    if not result.numel() or result.is_meta:
        return "the result has no elements to compute"
    # A view made under no_grad could not be changed in place outside it.
    return result.detach() if is_view(result) and not result.requires_grad else result
