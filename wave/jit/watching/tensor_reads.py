"""Sees which tensors' elements a trace reads. A tensor that is only made a constant needs no comparing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode

from ...elements import memory_key
from ...torch_internals import (
    allowing_a_new_function_mode,
    function_mode_at,
    function_mode_count,
    is_any_autocast_enabled,
)
from ...tracing.memory import copy_tables_in
from .guards import Guards

_METADATA = frozenset(
    {"__len__", "device", "dim", "dtype", "element_size", "is_complex", "is_contiguous", "is_cpu", "is_cuda"}
    | {"is_floating_point", "itemsize", "layout", "nbytes", "ndim", "numel", "requires_grad", "shape"}
    | {"size", "stride"}
)
_VIEWS = frozenset(
    {"__getitem__", "T", "bfloat16", "contiguous", "cpu", "cuda", "data", "detach", "double", "expand"}
    | {"flatten", "float", "half", "long", "mT", "narrow", "permute", "reshape", "select", "squeeze", "t"}
    | {"to", "transpose", "unflatten", "unsqueeze", "view"}
)
"""Methods that read nothing of their first argument if their result shares its memory."""

# Methods that reach more than the tensor's own elements.
_BEYOND = frozenset(("as_strided", "as_strided_", "data_ptr", "set_", "storage", "untyped_storage"))

_HOLDS_NO_TENSOR = (
    *(type(None), type(...), int, float, complex, str, range, numpy.ndarray, numpy.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class TensorReads(TorchFunctionMode):
    """Guards what is read of the tensors from outside the trace."""

    def __init__(self, guards: Guards, is_outside: Callable[[torch.Tensor], bool]) -> None:
        super().__init__()
        self._guards, self._is_outside = guards, is_outside
        self._read: set[object] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with allowing_a_new_function_mode():
            before = _random_state()
            with self:
                yield
            self._guards.are_complete &= _random_state() == before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_attribute = name in ("__get__", "__set__")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _METADATA:
            return func(*args, **kwargs)
        if name in _VIEWS and args and isinstance(args[0], torch.Tensor):
            result = func(*args, **kwargs)
            is_view = memory_key(result) == memory_key(args[0])
            self._note((args[is_view:], kwargs))
            return result
        if (is_attribute or name in _BEYOND) and (not args or self._is_outside(args[0])):
            self._guards.are_complete = False
        self._note((args, kwargs))  # first, since the op may write
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not result.is_cpu and _may_be_random(func, name):
            self._guards.are_complete = False  # a GPU's generator cannot be asked while a graph is captured
        return result

    def _note(self, value: object) -> None:
        if isinstance(value, torch.Tensor):
            if self._is_outside(value):
                self._note_elements(value)
        elif isinstance(value, tuple | list):
            for item in value:
                self._note(item)
        elif isinstance(value, dict):
            self._note([*value.values()])
        elif isinstance(value, slice):
            self._note((value.start, value.stop, value.step))
        elif not isinstance(value, _HOLDS_NO_TENSOR):
            self._guards.are_complete = False

    def _note_elements(self, tensor: torch.Tensor) -> None:
        # Comparing would wait for the GPU. Tracing again only waits where the user's own code does.
        if not tensor.is_cpu:
            self._guards.are_complete = False
            copy_tables_in(tensor)
        elif self._guards.are_complete:
            key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if key not in self._read:
                self._read.add(key)
                self._guards.keep_elements(tensor)


def _random_state() -> bytes:
    return torch.default_generator.get_state().numpy().tobytes()


def _may_be_random(func: object, name: str) -> bool:
    if name.startswith("__"):
        return False
    if isinstance(func, FunctionType):  # the ops that it calls are not seen
        return True
    op: Any = getattr(torch.ops.aten, name, None)
    overloads = op.overloads() if hasattr(op, "overloads") else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(op, x).tags for x in overloads)


def torch_settings() -> object:
    """What PyTorch's ops depend on beside their arguments."""
    return (
        torch.get_default_dtype(),
        is_any_autocast_enabled()
        and [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")],
        (count := function_mode_count()) and [*map(function_mode_at, range(count))],
    )
