"""The thread team that kernels run on: PyTorch's own OpenMP pool.

Its threads spin for a while after each PyTorch op. A second pool would fight them for the cores;
on theirs, a kernel that follows an op starts at once.
"""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cache

import torch

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@ctypes.CFUNCTYPE(None, _Work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)  # type: ignore[untyped-decorator]
def _plain_threads(work: _Work, data: int, count: int, _flags: int) -> None:  # type: ignore[valid-type]
    """Stands in for `GOMP_parallel` where that is missing or, after a `fork`, would hang."""
    helpers = [threading.Thread(target=work, args=(data,)) for _ in range(count - 1)]
    for helper in helpers:
        helper.start()
    work(data)  # type: ignore[misc]
    for helper in helpers:
        helper.join()


_first_process = os.getpid()


def team_address() -> int:
    """That of a C function `(work, data, count, flags)` that runs `work(data)` on `count` threads."""
    return _address(os.getpid() == _first_process)


@cache
def _address(openmp_is_usable: bool) -> int:
    # Looking through PyTorch's extension finds the OpenMP library that PyTorch itself is linked to.
    openmp = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None) if openmp_is_usable else None
    return ctypes.cast(openmp or _plain_threads, ctypes.c_void_p).value or 0
