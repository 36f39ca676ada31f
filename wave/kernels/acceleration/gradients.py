"""Lets each backward pass choose between the library's kernels and PyTorch's formulas.

The forward call cannot know whether its gradient will be batched, or differentiated in turn. The library's
backwards allow neither, so the choice waits until the gradient arrives.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...torch_internals import has_storage, is_recording, is_zero_tensor
from .obstacles import PLAIN, is_finite, is_readable, unusual_setting


def suits_the_library(grad: Tensor, is_in_graph: bool) -> bool:
    """Whether this is an ordinary backward pass: of first order, and with a dense gradient of its own."""
    if torch.is_grad_enabled():  # in a backward pass, that means create_graph=True
        return False
    return is_in_graph or (
        type(grad) in PLAIN
        and has_storage(grad)  # a batched or sparse one has none
        and not (is_zero_tensor(grad) or grad.is_neg() or is_recording() or unusual_setting())
    )


def without_base(result: Tensor) -> Tensor:
    """What a `Function` may return: if that were a view, the model could not change it in place.

    A graph would repeat a `detach` on its outputs and lose their gradients. Inductor removes the copy.
    """
    return result.detach() if type(result) is Tensor else result.clone()


def with_fallback(
    result: Tensor, function: Callable[..., Tensor], *inputs: Tensor | None, saves_result: bool = False
) -> Tensor:
    """`result`, which the library computed in place of PyTorch's `function(*inputs)`.

    An ordinary gradient flows on into the library's backward. For any other, PyTorch repeats the call and
    differentiates it. The `inputs` are saved, so they must be tensors that PyTorch saves too.
    """
    return _Fallback.apply(function, saves_result, result, *inputs)  # type: ignore[no-untyped-call]


def _has_overflowed(grad: Tensor) -> bool:
    """If a gradient is not finite, a backward's formula decides which results are infinite and which NaN."""
    return is_readable(grad) and not is_finite(grad)


class _Fallback(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: Callable[..., Tensor], saves_result: bool, result: Tensor, *inputs: Tensor | None
    ) -> Tensor:
        result = without_base(result)
        ctx.function, ctx.is_in_graph = function, type(result) is not Tensor
        ctx.save_for_backward(result if saves_result else None, *inputs)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        _, *inputs = ctx.saved_tensors  # this raises if one of them was changed in place
        if grad is None or (suits_the_library(grad, ctx.is_in_graph) and not _has_overflowed(grad)):
            return None, None, grad, *[None] * len(inputs)
        needed, create_graph = ctx.needs_input_grad[3:], torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            # Views keep the inputs' hooks from running twice, and tell apart inputs that are one tensor.
            inputs = [x.view_as(x) if is_needed else x for x, is_needed in zip(inputs, needed)]
            result = ctx.function(*inputs)
        wanted = [x for x, is_needed in zip(inputs, needed) if is_needed]
        found = iter(torch.autograd.grad(result, wanted, grad, create_graph=create_graph))
        return None, None, None, *[next(found) if is_needed else None for is_needed in needed]
