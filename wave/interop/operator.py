"""Sends each call of a kernel the way that its arguments and PyTorch's modes ask for."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

import torch

from ..errors import WaveError
from ..torch_internals import any_requires_grad, forward_ad_level, is_recording, is_under_func_transform
from ..tracing.session import is_tracing
from .arrays import wait_for_arrays, with_arrays_as_tensors
from .contract import Values
from .custom_op import call_as_op
from .exporting import check_order
from .gradients import checked_backward, differentiably
from .runnable import Runnable

Function = TypeVar("Function", bound=Callable[..., Any])

_ORDINARY = frozenset(
    (torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, tuple, torch.dtype, FunctionType)
)
_SYMBOLIC: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Operator(Runnable):
    """A kernel as PyTorch sees it."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from .dynamo import call_in_graph  # it imports Dynamo, which takes seconds

            return call_in_graph(self, args, kwargs)
        given = (*args, *kwargs.values()) if kwargs else args
        # PyTorch's dispatcher would double the time of a small call.
        if (
            _ORDINARY.issuperset(map(type, given))
            and not (any_requires_grad(*given) and torch.is_grad_enabled())
            and forward_ad_level() < 0
            and not (is_recording() or is_under_func_transform())
        ) or is_tracing():
            return self._run(args, kwargs)
        values = self._signature.bind(args, kwargs)
        if torch.compiler.is_exporting():
            check_order(self, values)
        return route(self, values)

    def register_backward(self, backward: Function, /, *of: str) -> Function:
        """Attaches a kernel or function that returns the gradients of the named arguments, or of all tensors.

        It takes, by name, any of this kernel's arguments, its `result`, and `grad`, the result's gradient.
        With several results those are `result0`, `grad0` and so on. `needed` names the gradients in demand.
        """
        checked = checked_backward(self._signature, backward, of)
        self._backwards.update(dict.fromkeys(checked.of, checked))
        return backward


def route(kernel: Runnable, values: Values, outside: Sequence[torch.Tensor] = ()) -> Any:
    """A graph takes the call to read the tensors in `outside` too."""
    if is_recording():
        values = {**values, **{name: _specialised(values[name]) for name in kernel._signature.constexprs}}
    viewed = with_arrays_as_tensors(kernel, values)
    arrays = [name for name, x in viewed.items() if x is not values[name]]
    result = _route_tensors(kernel, viewed, arrays, outside)
    if arrays:
        wait_for_arrays([viewed[name] for name in arrays])
    return result


def _route_tensors(
    kernel: Runnable, values: Values, arrays: list[str], outside: Sequence[torch.Tensor]
) -> Any:
    tensors = [x for x in values.values() if isinstance(x, torch.Tensor)]
    if is_under_func_transform():
        raise WaveError(
            f"kernel `{kernel._signature.name}` cannot run under a transform of torch.func",
            "Use .backward() or torch.autograd.grad, and in place of vmap give the kernel a `...`.",
        )
    if not is_recording() and not any(map(_dispatches_in_python, tensors)):
        return differentiably(kernel, values, partial(kernel._run, *kernel._signature.unbind(values)), arrays)
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed and any(isinstance(x, distributed.DTensor) for x in tensors):
        from .sharding import call_sharded

        return call_sharded(kernel, values, outside)
    return call_as_op(kernel, values, outside)


def _specialised(constexpr: Any) -> Any:
    """One that PyTorch has made symbolic gets a graph for each of its values."""
    if type(constexpr) in (tuple, torch.Size) and any(type(x) in (tuple, *_SYMBOLIC) for x in constexpr):
        return tuple(map(_specialised, constexpr))
    return _SYMBOLIC[type(constexpr)](constexpr) if type(constexpr) in _SYMBOLIC else constexpr


def _dispatches_in_python(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
