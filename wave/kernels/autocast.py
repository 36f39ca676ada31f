"""Under `torch.autocast`, a function casts its arguments as PyTorch's function of that name does."""

from typing import Any

import torch
from torch import Tensor

from .. import f32, f64
from ..torch_internals import is_any_autocast_enabled


def narrowed(*tensors: Any) -> tuple[Any, ...]:
    """The tensors in autocast's dtype, as a product takes them."""
    if not is_any_autocast_enabled():
        return tensors
    return tuple([x.to(torch.get_autocast_dtype(x.device.type)) if is_cast(x) else x for x in tensors])


def widened(*tensors: Any, on_cpu: bool) -> tuple[Any, ...]:
    """The tensors in f32. PyTorch widens them for more functions on a GPU than on the CPU."""
    if not is_any_autocast_enabled():
        return tensors
    return tuple([x.to(f32) if is_cast(x) and (on_cpu or not x.is_cpu) else x for x in tensors])


def is_cast(x: object) -> bool:
    return (
        isinstance(x, Tensor)
        and x.is_floating_point()
        and x.dtype != f64
        and x.device.type in ("cpu", "cuda")
        and torch.is_autocast_enabled(x.device.type)
    )
