"""What `Kernel` and `CompiledKernel` share: the call itself, and its backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, Generic, Self, TypeVar

import torch

from ..interop.gradients import attach_backward
from ..interop.operator import Operator
from ..interop.routing import check_order_for_export, route
from ..jit.compiled import Compiled
from ..jit.kernel import JitKernel
from ..torch_internals import any_requires_grad, forward_ad_level, is_recording, is_under_func_transform
from ..tracing.session import is_tracing

Function = TypeVar("Function", bound=Callable[..., Any])
Jit = TypeVar("Jit", JitKernel, Compiled)

_ORDINARY = frozenset(
    (torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, tuple, torch.dtype, FunctionType)
)


def are_plain(arguments: Sequence[Any]) -> bool:
    """Whether neither autograd, a graph nor a subclass of tensors needs to see a call with these."""
    return (
        _ORDINARY.issuperset(map(type, arguments))
        and not (any_requires_grad(*arguments) and torch.is_grad_enabled())
        and forward_ad_level() < 0
        and not (is_recording() or is_under_func_transform())
    )


class KernelBase(Generic[Jit]):
    _jit: Jit
    _operator: Operator

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from ..interop.dynamo import call_in_graph  # it imports Dynamo, which takes seconds

            return call_in_graph(self._operator, args, kwargs)
        given = (*args, *kwargs.values()) if kwargs else args
        # PyTorch's dispatcher would double the time of a small call.
        if (are_plain(given) or is_tracing()) and (
            result := self._jit.run(args, kwargs)
        ) is not NotImplemented:
            return result
        values = self._jit.signature.bind(args, kwargs)
        if torch.compiler.is_exporting():
            check_order_for_export(self._operator, values)
        return route(self._operator, values)

    def register_backward(self, backward: Function, /, *of: str) -> Function:
        """Attaches a kernel or function that returns the gradients of the named arguments, or of all tensors.

        It takes, by name, any of this kernel's arguments, its `result`, and `grad`, the result's gradient.
        With several results those are `result0`, `grad0` and so on. `needed` names the gradients in demand.
        """
        operator = backward._operator if isinstance(backward, KernelBase) else None
        attach_backward(self._operator, backward, operator, of)
        return backward

    def __deepcopy__(self, memo: object) -> Self:
        return self
