"""Keeps the fused inference paths of `nn.TransformerEncoder`, its layers and `nn.MultiheadAttention`.

Those modules ask `torch.overrides.has_torch_function`, which is true inside any mode, and then take a slower
path with other results: the fused one gives zeros at padded positions. So while any thread is inside
`accelerate`, the name `torch` in their two files stands for a module whose answer overlooks our mode.
The function itself must stay in its place, since Dynamo and TorchScript know it by its identity.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType

import torch
from torch.nn.modules import activation, transformer
from torch.overrides import has_torch_function

from ...torch_internals import (
    innermost_function_mode,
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
