"""What stays on a GPU between launches: kernels' code and their constants."""

from __future__ import annotations

import threading
import weakref
from ctypes import c_void_p
from functools import cache

from ....errors import WaveError
from ....targets.detection import HOW_TO_INSTALL
from ..cuda.driver import CudaDriver
from ..rocm.driver import HipDriver
from .device_code import DeviceCode
from .driver import Driver


class Constant:
    """Its memory is the driver's. PyTorch's could come from a graph's pool, which replays overwrite."""

    def __init__(self, address: int) -> None:
        self.address = address


class LoadedOnGpu:
    """What one GPU has loaded. Kernels with the same code, or the same constant, share it."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._lock = threading.RLock()
        self._functions: dict[DeviceCode, c_void_p] = {}
        """They are never unloaded, since a graph may hold any of them."""
        self._constants: weakref.WeakValueDictionary[bytes, Constant] = weakref.WeakValueDictionary()
        self._unused: list[int] = []
        """Freeing waits for the GPU and would spoil a capture, so a finalizer only lists the address."""
        self.captured: set[Constant] = set()
        """A graph may read these for as long as the process lives."""

    def function(self, code: DeviceCode) -> c_void_p:
        with self._lock:
            if code not in self._functions:
                self._functions[code] = self.driver.load(code)
            return self._functions[code]

    def constant(self, contents: bytes, stream: int) -> Constant:
        """`stream` is the caller's current one."""
        with self._lock:
            if (constant := self._constants.get(contents)) is None:
                while self._unused and not self.driver.is_capturing(stream):
                    self.driver.free(self._unused.pop())
                constant = Constant(self.driver.allocate(len(contents)))
                weakref.finalize(constant, self._unused.append, constant.address)
                self.driver.upload(constant.address, contents)
                self._constants[contents] = constant
            return constant


_opening = threading.Lock()


def loaded_on(family: str, index: int) -> LoadedOnGpu:
    with _opening:
        return _loaded_on(family, index)


@cache
def _loaded_on(family: str, index: int) -> LoadedOnGpu:
    return LoadedOnGpu(open_driver(family, index))


def open_driver(family: str, index: int) -> Driver:
    try:
        return CudaDriver(index) if family == "cuda" else HipDriver(index)
    except (OSError, AttributeError) as error:  # the latter for a function that an old library lacks
        raise WaveError(f"the {family} driver cannot be loaded: {error}", HOW_TO_INSTALL[family]) from None
