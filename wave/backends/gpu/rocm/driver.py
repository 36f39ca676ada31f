"""AMD's HIP runtime."""

from __future__ import annotations

import ctypes
import re
from ctypes import c_char_p, c_int, c_void_p
from pathlib import Path

from ..launch.driver import Driver, DriverFunctions


class HipDriver(Driver):
    _NAMES = DriverFunctions(
        "hipGetDevice", "hipSetDevice", "hipModuleLoadData", "hipModuleGetFunction", "hipModuleLaunchKernel",
        "hipMalloc", "hipFree", "hipMemcpyHtoDAsync", "hipMemsetD32Async",
        "hipStreamCreateWithFlags", "hipStreamDestroy", "hipStreamSynchronize",
        "hipStreamIsCapturing", "hipThreadExchangeStreamCaptureMode",
    )  # fmt: skip

    def __init__(self, index: int) -> None:
        library = ctypes.CDLL(hip_library())
        super().__init__(library, index)
        self._handle = c_int(index)
        library.hipGetErrorName.restype = library.hipGetErrorString.restype = c_char_p

    def _allow_shared_memory(self, function: c_void_p, size: int) -> None:
        """The code object declares it."""

    def _describe(self, status: int) -> str:
        library = self._library
        library.hipGetLastError()  # clears it, or PyTorch would report it for its own next kernel
        return f"{library.hipGetErrorName(status).decode()}: {library.hipGetErrorString(status).decode()}"


def hip_library() -> str:
    """PyTorch brings its own copy. Its streams and pointers would mean nothing to the system's."""
    loaded = re.search(r"/.*/libamdhip64\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return loaded[0] if loaded else "libamdhip64.so"
