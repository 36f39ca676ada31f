"""Spares a model the slow paths that PyTorch takes inside any mode, while a thread is inside `accelerate`.

`nn.TransformerEncoder`, its layers and `nn.MultiheadAttention` ask `torch.overrides.has_torch_function`, and
then leave their fused path, which has other results: it gives zeros at padded positions. So the name `torch`
in their two files stands for a module whose answer overlooks our mode. The function itself must stay in its
place, since Dynamo and TorchScript know it by its identity.

The Python functions of `torch.nn.functional` search their arguments before they call a mode. Ours has no use
for that, and the search takes a twentieth of a small convolutional model's time.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.modules import activation, transformer
from torch.overrides import handle_torch_function, has_torch_function

from ...torch_internals import (
    function_mode_at,
    function_mode_count,
    innermost_function_mode,
    pop_function_mode,
    push_function_mode,
    register_torchscript_builtin,
    without_innermost_function_mode,
)
from .obstacles import TransparentMode


def _has_torch_function(arguments: Sequence[object]) -> bool:
    # Dynamo's own answer overlooks all modes.
    if not torch.compiler.is_dynamo_compiling() and isinstance(innermost_function_mode(), TransparentMode):
        with without_innermost_function_mode():
            return _has_torch_function(arguments)
    return has_torch_function(arguments)


def _handle_torch_function(function: Any, arguments: Any, /, *args: Any, **kwargs: Any) -> Any:
    count = 0 if torch.compiler.is_dynamo_compiling() else function_mode_count()
    if not (count and isinstance(function_mode_at(count - 1), TransparentMode)):
        return handle_torch_function(function, arguments, *args, **kwargs)
    mode = pop_function_mode()
    try:
        return mode.__torch_function__(function, (), args, kwargs)
    finally:
        push_function_mode(mode)


def _altered(module: ModuleType, **changes: object) -> ModuleType:
    altered = ModuleType(module.__name__)
    vars(altered).update(changes, __getattr__=partial(getattr, module))
    return altered


register_torchscript_builtin(_has_torch_function, "aten::has_torch_function")
_TORCH = _altered(torch, overrides=_altered(torch.overrides, has_torch_function=_has_torch_function))
_lock = threading.Lock()
_open_blocks = 0


@contextmanager
def fast_paths_kept() -> Iterator[None]:
    if torch.compiler.is_dynamo_compiling():
        yield
        return
    _count(+1)
    try:
        yield
    finally:
        _count(-1)


def _count(change: int) -> None:
    global _open_blocks
    with _lock:
        _open_blocks += change
        for module in (activation, transformer):
            vars(module)["torch"] = _TORCH if _open_blocks else torch
        vars(F)["handle_torch_function"] = _handle_torch_function if _open_blocks else handle_torch_function
