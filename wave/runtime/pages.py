"""What Wave asks of the operating system about the pages that a tensor lies in."""

from __future__ import annotations

import ctypes
import errno
import math
import mmap
from contextlib import suppress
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
    """Whether a written buffer is so large that faulting in small pages can outlast the kernel's work."""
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


def is_read_only(tensor: torch.Tensor, length: int) -> bool:
    """Whether the first or the last of the tensor's `length` bytes lies in a page that cannot be written.

    PyTorch keeps no such flag. Only memory that it borrowed, and so cannot resize, may be read-only.
    """
    if tensor.untyped_storage().resizable() or not tensor.is_cpu or not length or not _can_tell():
        return False
    first = tensor.data_ptr()
    pages = {address - address % mmap.PAGESIZE for address in (first, first + length - 1)}
    return any(_refuses_advice(page) and _is_mapped_read_only(page) for page in pages)


def _refuses_advice(page: int) -> bool:
    """A quick test for a read-only page. A driver's memory, such as pinned pages, fails it too."""
    return bool(_madvise(page, 1, _POPULATE_FOR_WRITING)) and ctypes.get_errno() == errno.EINVAL


def _is_mapped_read_only(address: int) -> bool:
    with suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for addresses, permissions, *_ in map(bytes.split, mappings):
            start, end = (int(number, 16) for number in addresses.split(b"-"))
            if start <= address < end:
                return b"w" not in permissions
    return False


@cache
def _can_tell() -> bool:
    """A system that lacks the advice refuses it for any page, and reading the mappings each time is slow."""
    writable = ctypes.c_int()
    address = ctypes.addressof(writable)
    return not _refuses_advice(address - address % mmap.PAGESIZE)
