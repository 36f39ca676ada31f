"""Substitutes for the functions of whole rows: the softmaxes, the norms and cross entropy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import bf16, f16, f32, i64
from ...torch_internals import has_kernel_for, is_any_autocast_enabled, log_softmax_backward, softmax_backward
from .. import losses, normalization, softmaxes
from ..arguments import axis
from ..autocast import is_cast, widened
from ..common import working
from ..views import around
from .fusion import ops
from .gradients import suits_the_library, with_fallback, without_base
from .obstacles import PLAIN, Declined, is_finite, is_readable, needs_gradient

_AUTOCAST_WIDENS_RMS_NORM = has_kernel_for("aten::rms_norm", "AutocastCUDA")


class Softmax(NamedTuple):
    """The substitute for `softmax` or `log_softmax`."""

    forward: Callable[..., Tensor]
    backward: Callable[..., Tensor]
    pytorchs_backward: Callable[..., Tensor]

    def method(self, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        if needs_gradient(input):
            return _Softmax.apply(input, self, dim, dtype)  # type: ignore[no-untyped-call]
        if self is softmax and type(input) not in PLAIN and axis(dim, input) == input.dim() - 1:
            return ops.softmax(input, f32 if dtype is None and not input.is_cpu and is_cast(input) else dtype)
        return self.forward(input, dim, dtype=dtype)

    def functional(
        self, input: Tensor, dim: Any = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
    ) -> Tensor:
        if isinstance(dim, bool):
            raise Declined("`dim` is a bool")
        return self.method(input, dim, dtype)


softmax = Softmax(softmaxes.softmax, softmaxes.softmax_backward, softmax_backward)
log_softmax = Softmax(softmaxes.log_softmax, softmaxes.log_softmax_backward, log_softmax_backward)


class _Softmax(torch.autograd.Function):
    """A softmax that, like PyTorch's, saves only its result."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, kind: Softmax, dim: int, dtype: torch.dtype | None) -> Tensor:
        result = without_base(kind.forward(input, dim, dtype=dtype))
        ctx.kind, ctx.dim, ctx.is_in_graph = kind, axis(dim, input), type(result) is not Tensor
        ctx.save_for_backward(result)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        (result,) = ctx.saved_tensors
        if grad is not None and suits_the_library(grad, ctx.is_in_graph):
            rows, place = around(ctx.dim, result)
            grad = ctx.kind.backward(grad.reshape(rows.shape), rows, place).view(result.shape)
        elif grad is not None:
            grad = ctx.kind.pytorchs_backward(grad, result, ctx.dim, result.dtype)
        return grad, None, None, None


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    input, weight, bias = widened(input, weight, bias, on_cpu=False)
    dtypes = {x.dtype for x in (weight, bias) if x is not None}
    may_be_wider = input.is_cpu and input.dtype in (f16, bf16) and weight is not None
    if dtypes - {input.dtype} and not (may_be_wider and dtypes == {f32}):
        raise Declined("its tensors have different dtypes")
    if weight is not None and needs_gradient(input) and is_readable(weight) and not is_finite(weight):
        raise Declined("`weight` is not finite")  # nor is the gradient that it scales
    result = normalization.layer_norm(input, normalized_shape, weight, bias, eps)
    if not result.requires_grad:
        return result
    shape = tuple(normalized_shape)
    return with_fallback(result, lambda x, w, b: F.layer_norm(x, shape, w, b, eps), input, weight, bias)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if not input.is_cpu and is_any_autocast_enabled():
        if not _AUTOCAST_WIDENS_RMS_NORM:
            raise Declined("this release of PyTorch does not widen it under autocast")
        input, weight = widened(input, weight, on_cpu=False)
    if input.dim() in (4, 5) and input.stride(1) <= input.stride(-1):
        raise Declined("PyTorch may keep the input's channels-last layout")
    if not needs_gradient(input, weight):
        return normalization.rms_norm(input, normalized_shape, weight, eps)
    if not input.is_cpu and (weight is None or weight.dtype == input.dtype):
        return _recorded_rms_norm(input.contiguous(), tuple(normalized_shape), weight, eps)
    # Here PyTorch takes these steps one by one, and what it saves follows from them.
    if weight is not None and weight.shape != tuple(normalized_shape):
        raise Declined("`weight` does not have the normalized shape")
    wide = input.to(working(input.dtype)) if input.is_floating_point() else input
    rows = _recorded_rms_norm(wide, tuple(normalized_shape), None, eps)
    return (rows if weight is None else rows * weight).to(input.dtype).contiguous()


def _recorded_rms_norm(
    input: Tensor, shape: tuple[int, ...], weight: Tensor | None, eps: float | None
) -> Tensor:
    result = normalization.rms_norm(input, shape, weight, eps)
    if not result.requires_grad:
        return result
    return with_fallback(result, lambda x, w: F.rms_norm(x, shape, w, eps), input, weight)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if not input.numel():
        raise Declined("`input` is empty")
    if size_average is not None or reduce is not None:
        raise Declined("`size_average` and `reduce` are not supported")
    if not (target.is_floating_point() or (target.dtype == i64 and target.dim() < input.dim())):
        raise Declined("`target` has neither classes of dtype i64 nor probabilities")
    if is_readable(input) and not needs_gradient(input, target, weight):
        loss = losses.cross_entropy(
            input, target, weight, None, ignore_index, None, reduction, label_smoothing
        )
        if not is_finite(loss):
            raise Declined("the loss is not finite, as for a class out of range")
        return loss
    if target.is_floating_point() or label_smoothing != 0:
        raise Declined("the target is smoothed or made of probabilities")
    # The fused kernel would save the logits, which the model may change, and would not raise for a bad class.
    input, weight = widened(input, weight, on_cpu=True)
    logarithms = log_softmax.method(input, min(input.dim() - 1, 1))
    return F.nll_loss(logarithms, target, weight, ignore_index=ignore_index, reduction=reduction)
