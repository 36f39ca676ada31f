"""NVIDIA's driver API."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int, c_void_p

from ..launch.driver import Driver, DriverFunctions

_MOST_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute


class CudaDriver(Driver):
    _NAMES = DriverFunctions(
        "cuCtxGetCurrent", "cuCtxSetCurrent", "cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernel",
        "cuMemAlloc_v2", "cuMemFree_v2", "cuMemcpyHtoDAsync_v2", "cuMemsetD32Async",
        "cuStreamCreate", "cuStreamDestroy_v2", "cuStreamSynchronize",
        "cuStreamIsCapturing", "cuThreadExchangeStreamCaptureMode",
    )  # fmt: skip

    def __init__(self, index: int) -> None:
        library, device = ctypes.CDLL("libcuda.so.1"), c_int()
        super().__init__(library, index)
        self._handle = c_void_p()
        self._call(library.cuInit, 0)
        self._call(library.cuDeviceGet, byref(device), index)
        # The primary context is the one in which PyTorch's memory and streams live.
        self._call(library.cuDevicePrimaryCtxRetain, byref(self._handle), device)

    def _allow_shared_memory(self, function: c_void_p, size: int) -> None:
        """Without this, a launch may ask for only 48 KiB."""
        self._call(self._library.cuFuncSetAttribute, function, _MOST_DYNAMIC_SHARED_BYTES, size)

    def _describe(self, status: int) -> str:
        name, text = c_char_p(), c_char_p()
        self._library.cuGetErrorName(status, byref(name))
        self._library.cuGetErrorString(status, byref(text))
        return f"{name.value.decode()}: {text.value.decode()}" if name.value and text.value else str(status)
