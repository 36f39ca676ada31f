"""The thread team that kernels run on: PyTorch's own OpenMP pool.

Its threads spin for a while after each PyTorch op. A second pool would fight them for the cores;
on theirs, a kernel that follows an op starts at once.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache

from ....torch_internals import EXTENSION_FILE

_first_process = os.getpid()
_SUBNORMAL = sys.float_info.min / 2


def team_address() -> int:
    """The address of `GOMP_parallel`; 0 where it is missing or, after a `fork`, would hang."""
    return openmp_address("GOMP_parallel") if os.getpid() == _first_process else 0


@cache
def openmp_address(name: str) -> int:
    # Looking through PyTorch's extension finds the OpenMP library that PyTorch itself is linked to.
    function = getattr(ctypes.CDLL(EXTENSION_FILE), name, None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def flushes_subnormals() -> bool:
    """Whether this thread does, as after `torch.set_flush_denormal(True)`."""
    return _SUBNORMAL == 0


def on_plain_threads(work: Callable[[], None], count: int) -> None:
    """Stands in for the team. Each thread calls `work`, which releases the GIL."""
    helpers = [threading.Thread(target=work) for _ in range(count - 1)]
    for helper in helpers:
        helper.start()
    try:
        work()
    finally:
        for helper in helpers:
            helper.join()
