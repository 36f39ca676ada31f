"""What Wave asks of the operating system about the pages that a tensor lies in."""

from __future__ import annotations

import ctypes
import errno
import math
import mmap
import sys
from functools import cache

import torch

from ..ir.core import Buffer
from ..ir.launch import round_up
from .geometry import Geometry

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_POPULATE_FOR_WRITING = 23  # Linux has it from 5.14
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, use_errno=True)(
    ("madvise", ctypes.CDLL(None))
)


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


def is_read_only(tensor: torch.Tensor) -> bool:
    """PyTorch keeps no such flag. Only memory that it borrowed, and so cannot resize, may be."""
    return (
        not tensor.untyped_storage().resizable()
        and tensor.is_cpu
        and tensor.numel() > 0
        and _can_tell()
        and _refuses_writes(tensor.data_ptr())
    )


def _refuses_writes(address: int) -> bool:
    failed = _madvise(address - address % mmap.PAGESIZE, 1, _POPULATE_FOR_WRITING)
    return bool(failed) and ctypes.get_errno() == errno.EINVAL


@cache
def _can_tell() -> bool:
    """A system that lacks the advice gives the same error for any page."""
    writable = ctypes.c_int()
    return sys.platform == "linux" and not _refuses_writes(ctypes.addressof(writable))
