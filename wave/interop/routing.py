"""Sends each call of a kernel the way that its arguments and PyTorch's modes ask for."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..errors import WaveError
from ..jit.watching.dependencies import Changes
from ..torch_internals import (
    fake_mode,
    is_recording,
    is_under_func_transform,
    version_counter,
)
from .arrays import wait_for_arrays, with_arrays_as_tensors
from .contract import Values
from .custom_op import call_as_op
from .gradients import differentiably
from .operator import Operator

_SYMBOLIC: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def route(kernel: Operator, values: Values, outside: Sequence[torch.Tensor] = ()) -> Any:
    """Makes the call. A graph is told that the call also reads the tensors in `outside`."""
    if is_recording():
        values = {**values, **{name: _specialised(values[name]) for name in kernel.signature.constexprs}}
    viewed = with_arrays_as_tensors(kernel, values)
    arrays = [name for name, x in viewed.items() if x is not values[name]]
    result = _route_tensors(kernel, viewed, arrays, outside)
    if arrays:
        wait_for_arrays([viewed[name] for name in arrays])
    return result


def _route_tensors(
    kernel: Operator, values: Values, arrays: list[str], outside: Sequence[torch.Tensor]
) -> Any:
    tensors = [x for x in values.values() if isinstance(x, torch.Tensor)]
    if is_under_func_transform():
        raise WaveError(
            f"kernel `{kernel.signature.name}` cannot run under a transform of torch.func",
            "Use .backward() or torch.autograd.grad, and in place of vmap give the kernel a `...`.",
        )
    if any(x.is_vulkan for x in tensors):
        return _run_on_vulkan(kernel, values, tensors)
    if not is_recording() and not any(map(_dispatches_in_python, tensors)):
        return differentiably(kernel, values, partial(_run, values), arrays)
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed and any(isinstance(x, distributed.DTensor) for x in tensors):
        from .sharding import call_sharded

        return call_sharded(kernel, values, outside)
    return call_as_op(kernel, values, outside)


def _run(values: Values, kernel: Operator) -> Any:
    result = kernel.jit.run(*kernel.signature.unbind(values))
    return call_as_op(kernel, values) if result is NotImplemented else result


def _run_on_vulkan(kernel: Operator, values: Values, tensors: Sequence[torch.Tensor]) -> Any:
    """PyTorch cannot compute on such tensors, so neither autograd nor a graph could use the call."""
    if is_recording() or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        raise WaveError(
            f"kernel `{kernel.signature.name}` has tensors on the Vulkan device, "
            f"which {'a graph or a dispatch mode' if is_recording() else 'autograd'} cannot follow",
            'Call it on CPU tensors with target="vulkan".',
        )
    return kernel.jit.run(*kernel.signature.unbind(values))


def check_order_for_export(kernel: Operator, values: Values) -> None:
    """Refuses a call that must see a write which the exported graph does not tie it to.

    Once a program is functionalized, its writes to buffers come last, after any kernel has read them.
    """
    mode = fake_mode()
    if mode is None:
        return
    converter = mode.fake_tensor_converter.meta_converter
    pairs = [(x, converter.tensor_memo.get(key)) for x, key in converter.describer.lookup_tensor.items()]
    # While a module is exported, its own attributes hold the fakes.
    written = [x for real, fake in pairs if _is_written(fake) for x in (real, fake)]
    constexprs = {name: values[name] for name in kernel.signature.constexprs}
    if written and kernel.may_read(Changes(set(), set(), written), constexprs):
        raise WaveError(
            f"kernel `{kernel.signature.name}` may read from outside what this model has just written",
            "To export the model, pass that to the kernel as an argument.",
        )


def _is_written(fake: torch.Tensor | None) -> bool:
    return fake is not None and not fake.is_inference() and version_counter(fake) > 0


def _specialised(constexpr: Any) -> Any:
    """A constexpr that PyTorch has made symbolic gets a graph for each of its values."""
    if type(constexpr) in (tuple, torch.Size) and any(type(x) in (tuple, *_SYMBOLIC) for x in constexpr):
        return tuple(map(_specialised, constexpr))
    return _SYMBOLIC[type(constexpr)](constexpr) if type(constexpr) in _SYMBOLIC else constexpr


def _dispatches_in_python(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
