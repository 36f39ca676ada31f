"""Runs a module on PyTorch's GPU memory through IREE's runtime, as `WAVE_LAUNCHER=iree` asks.

IREE enqueues a kernel on a stream of its own, from a thread of its own. To keep the order of PyTorch's
stream, a launch waits for that stream first, and for the kernel afterwards.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from ....errors import WaveError
from ....ir.launch import Interface
from ....runtime import torch_gpu
from ....targets.detection import HOW_TO_INSTALL, IREE_MOST_WORDS, Gpu
from ..rocm.driver import hip_library
from .dlpack import lend
from .executable import Binding
from .iree_device import Device, LoadedModule, iree, keep_forever, note_driver_use

_MOST_BINDINGS = 16
_DLPACK_DEVICES = {"cuda": 2, "rocm": 10}
_USE_THE_DRIVER = "Unset WAVE_LAUNCHER."

_opening = threading.Lock()


class IreeExecutable:
    def __init__(self, binary: bytes, interface: Interface, gpu: Gpu) -> None:
        words = interface.words_by_value
        if interface.pointer_count > _MOST_BINDINGS or words > IREE_MOST_WORDS:
            raise WaveError(
                f"this call needs {interface.pointer_count} buffers and {words} words of parameters, "
                f"but IREE's runtime takes {_MOST_BINDINGS} and {IREE_MOST_WORDS}",
                _USE_THE_DRIVER,
            )
        self._binary, self._gpu = binary, gpu
        self._module: LoadedModule | None = None

    def run(self, bindings: Sequence[Binding], workgroups: int, words: Sequence[int]) -> None:
        note_driver_use()
        family, index = self._gpu.family, self._gpu.index
        if torch_gpu.is_capturing(index):
            raise WaveError(
                "a launch through IREE's runtime waits for the GPU, so a CUDA graph cannot capture it",
                _USE_THE_DRIVER,
            )
        # IREE's CUDA driver works in whichever context is current, and both drivers change that.
        with torch_gpu.made_current(index):
            torch_gpu.synchronize_stream()  # On a new thread, this is also what makes the context current.
            with _opening:
                device = _open(family, index)
                self._module = self._module or LoadedModule(self._binary, device)
            capsules = [lend(binding.data, _DLPACK_DEVICES[family], index) for binding in bindings]
            self._module.call([device.hal.from_dlpack_capsule(x) for x in capsules], workgroups, words)


@cache
def _open(family: str, index: int) -> Device:
    try:
        driver = _driver(family)
        # PyTorch and IREE ask the same library, so they number the GPUs alike.
        device = Device(driver.create_device(driver.query_available_devices()[index]))
    except (RuntimeError, ValueError, IndexError) as error:
        needs = " IREE needs libcuda.so on LD_LIBRARY_PATH, not only libcuda.so.1." * (family == "cuda")
        raise WaveError(
            f"IREE could not open {family} GPU {index}: {error}", HOW_TO_INSTALL[family] + needs
        ) from None
    keep_forever(device)
    return device


@cache
def _driver(family: str) -> Any:
    if family == "cuda":
        return iree().get_driver("cuda")
    iree().flags.parse_flags(f"--hip_dylib_path=file:{hip_library()}")
    return iree().get_driver("hip")
