"""Memory for a call's results."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Callable
from functools import partial

import torch

from ..ir.core import Buffer
from ..ir.dtypes import DType
from ..ir.launch import round_up
from .geometry import Geometry

# What torch.compile's code calls. It takes a fifth of the time of `torch.empty`.
_EMPTY_ON_CPU = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)
_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def allocator(shape: tuple[int, ...], dtype: DType, device: torch.device) -> Callable[[], torch.Tensor]:
    empty = partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type == "cpu" and _EMPTY_ON_CPU is not None:
        empty = partial(_EMPTY_ON_CPU, shape, torch.empty(shape, device="meta").stride(), dtype)
    return empty


def wants_huge_pages(geometry: Geometry, buffer: Buffer) -> bool:
    """For one that is written. Faulting in small pages can take longer than a kernel's work."""
    elements = math.prod(geometry.shape(buffer))
    is_large = elements * buffer.dtype.itemsize >= 2 * _HUGE_PAGE  # where NumPy draws the line
    return (
        _ADVICE is not None
        and geometry.device.type == "cpu"
        and is_large
        and geometry.span(buffer) == elements
    )


def ask_for_huge_pages(tensor: torch.Tensor) -> None:
    first = round_up(tensor.data_ptr(), _HUGE_PAGE)
    _madvise(first, (tensor.data_ptr() + tensor.nbytes - first) // _HUGE_PAGE * _HUGE_PAGE, _ADVICE)
