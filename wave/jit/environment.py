"""Environment variables, read from the C library, to which `os.environ` passes every change.

`os.environ.get` raises and catches two exceptions for a missing name, which is a tenth of a warm call.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from itertools import takewhile
from typing import Any

_libc = ctypes.PyDLL(None)  # it keeps the GIL, so no Python thread changes a variable during a read
_environ: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(_libc, "environ")
_libc.getenv.restype = ctypes.c_char_p

getenv: Callable[[bytes], bytes | None] = _libc.getenv


def all_variables() -> list[bytes]:
    return list(takewhile(bool, _environ))  # a null pointer ends the array
