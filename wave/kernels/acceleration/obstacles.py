"""The reasons for which a call stays with PyTorch, as far as several functions share them."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from ... import f16, f32
from ..autocast import is_cast

PLAIN = (Tensor, torch.nn.Parameter)
_FULL_PRECISION = ("none", "ieee")
_C: Any = torch._C
_PRE_DISPATCH = _C.DispatchKey.PreDispatch


class Declined(Exception):
    """The library cannot promise PyTorch's behaviour for this call. The argument says why."""


class TransparentMode(TorchFunctionMode):
    """A mode that changes no result, so that it does not matter which calls it sees."""


def subclass_among(arguments: Iterable[object]) -> str | None:
    """A subclass of `Tensor`, or anything else that PyTorch lets stand for one, such as a proxy of FX."""
    for x in arguments:
        if type(x) not in PLAIN and hasattr(type(x), "__torch_function__"):
            return f"an argument is a {type(x).__name__}, which has its own way"
    return None


def outer_mode() -> str | None:
    """A mode that was entered before `accelerate` would never see a call that the library takes."""
    for place in range(_C._len_torch_function_stack()):
        mode = _C._get_function_stack_at(place)
        if not isinstance(mode, (TransparentMode, DeviceContext)):
            return "another mode of PyTorch's functions is active"
    return None


def has_saved_tensor_hooks() -> bool:
    """A checkpoint's hooks replace each saved tensor by one that PyTorch saves when it repeats the call."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_watched() -> bool:
    """Whether something records or counts PyTorch's ops, as `torch.export` and `FlopCounterMode` do."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def unusual_setting() -> str | None:
    if _C._get_deterministic_algorithms():
        return "deterministic algorithms were asked for"
    if _C._are_functorch_transforms_active():
        return "it is under a transform of torch.func"
    if forward_ad._current_level >= 0:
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
        setting = _C._get_fp32_precision_getter("mkldnn", operation)
    elif _C._get_cublas_allow_fp16_accumulation() and (x.dtype == f16 or is_cast(x)):
        return True
    else:
        setting = _C._get_fp32_precision_getter("cuda", operation)
    return setting not in _FULL_PRECISION and x.dtype == f32 and not is_cast(x)


def require_full_precision(x: Tensor, operation: str = "matmul") -> None:
    if allows_less_precision(x, operation):
        raise Declined("PyTorch is allowed less precision, such as TF32")


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and _C._any_requires_grad(*tensors)


def require_no_gradient(*tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise Declined("the library has no backward for it")


def is_readable(x: Tensor) -> bool:
    """Whether the host can look at the values. A graph's tensors have none, and a GPU's need a wait."""
    return x.is_cpu and type(x) in PLAIN


def is_finite(x: Tensor) -> bool:
    """In one pass. A sum that overflows gives False too."""
    x = x.detach() if x.requires_grad else x
    return math.isfinite((x.sum(dtype=f32) if x.dtype == f16 else x.sum()).item())
