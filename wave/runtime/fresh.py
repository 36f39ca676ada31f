"""Memory for a call's results."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from ..ir.dtypes import DType

# What torch.compile's code calls. It takes a fifth of the time of `torch.empty`.
_EMPTY_ON_CPU = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)


def allocator(shape: tuple[int, ...], dtype: DType, device: torch.device) -> Callable[[], torch.Tensor]:
    empty = partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type == "cpu" and _EMPTY_ON_CPU is not None:
        empty = partial(_EMPTY_ON_CPU, shape, torch.empty(shape, device="meta").stride(), dtype)
    return empty
