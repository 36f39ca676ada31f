"""The reasons for which a call stays with PyTorch, as far as several functions share them."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import f16, f32
from ...torch_internals import (
    DeviceMode,
    allows_fp16_accumulation,
    any_requires_grad,
    forward_ad_level,
    fp32_precision,
    function_mode_at,
    function_mode_count,
    is_deterministic,
    is_under_func_transform,
)
from ..autocast import is_cast

PLAIN = (Tensor, torch.nn.Parameter)
_FULL_PRECISION = ("none", "ieee")


class Declined(Exception):
    """The library cannot promise PyTorch's behaviour for this call. The argument says why."""


class TransparentMode(TorchFunctionMode):
    """A mode that changes no result, so that it does not matter which calls it sees."""


def subclass_among(arguments: Iterable[object]) -> str | None:
    """A subclass of `Tensor`, or anything else that PyTorch lets stand for one, such as a proxy of FX."""
    for x in arguments:
        # In PyTorch 2.11, Dynamo cannot trace `hasattr` on the type of None.
        if x is not None and type(x) not in PLAIN and hasattr(type(x), "__torch_function__"):
            return f"an argument is a {type(x).__name__}, which has its own way"
    return None


def outer_mode() -> str | None:
    """A mode that was entered before `accelerate` would never see a call that the library takes."""
    for place in range(function_mode_count()):
        if not isinstance(function_mode_at(place), (TransparentMode, DeviceMode)):
            return "another mode of PyTorch's functions is active"
    return None


def unusual_setting() -> str | None:
    if is_deterministic():
        return "deterministic algorithms were asked for"
    if is_under_func_transform():
        return "it is under a transform of torch.func"
    if forward_ad_level() >= 0:
        return "forward-mode differentiation is on"
    # AOTAutograd traces in anomaly mode, without the check.
    if torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled():
        return "anomalies are being looked for"
    if torch.is_grad_enabled() and torch.is_inference_mode_enabled():
        return "gradients were turned on in inference mode"
    return None


def allows_less_precision(x: Tensor, operation: str = "matmul") -> bool:
    """Whether the user lets PyTorch multiply `x` in TF32 or bf16, or add in f16."""
    if x.is_cpu:
        setting = fp32_precision("mkldnn", operation)
    elif allows_fp16_accumulation() and (x.dtype == f16 or is_cast(x)):
        return True
    else:
        setting = fp32_precision("cuda", operation)
    return setting not in _FULL_PRECISION and x.dtype == f32 and not is_cast(x)


def require_full_precision(x: Tensor, operation: str = "matmul") -> None:
    if allows_less_precision(x, operation):
        raise Declined("PyTorch is allowed less precision, such as TF32")


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any_requires_grad(*tensors)


def require_no_gradient(*tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise Declined("it needs a gradient")


def is_readable(x: Tensor) -> bool:
    """Whether the host can look at the values. A graph's tensors have none, and a GPU's need a wait."""
    return x.is_cpu and type(x) in PLAIN


def is_finite(x: Tensor) -> bool:
    """Whether all elements are finite, in one pass. A sum that overflows gives False too."""
    x = x.detach() if x.requires_grad else x
    return math.isfinite((x.sum(dtype=f32) if x.dtype == f16 else x.sum()).item())
