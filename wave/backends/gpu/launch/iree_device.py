"""One of IREE's GPU devices, and a module loaded on it."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from ....errors import WaveError

_has_used_drivers = _inherited_drivers = False


def iree() -> ModuleType:
    import iree.runtime  # most of a second, so not before it is needed

    api: ModuleType = iree.runtime
    return api


def note_driver_use() -> None:
    """Comes before any use of a driver, whose threads a forked child would wait for in vain."""
    global _has_used_drivers
    _has_used_drivers = True
    if _inherited_drivers:
        raise WaveError(
            "this process was forked from one that had used a GPU driver, so it cannot use one",
            'Start it with multiprocessing.get_context("spawn"), or fork before the first GPU kernel runs.',
        )


def _note_fork() -> None:
    global _inherited_drivers
    _inherited_drivers = _has_used_drivers


os.register_at_fork(after_in_child=_note_fork)


def keep_forever(owner: object) -> None:
    """For what owns a device. At exit, Python might free it before a buffer of its, which is a crash;
    in a forked child, freeing it would wait for threads that are not there."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    iree()._binding.disable_leak_checker()


class Device:
    def __init__(self, hal: Any) -> None:
        self.hal = hal
        self.instance = iree().VmInstance()
        self.hal_module = iree().create_hal_module(self.instance, hal)


class LoadedModule:
    def __init__(self, binary: bytes, device: Device) -> None:
        module = iree().VmModule.copy_buffer(device.instance, binary)
        self._main = module.lookup_function("main")
        self._context = iree().VmContext(device.instance, [device.hal_module, module])
        self._one_call_at_a_time = threading.Lock()

    def call(self, views: Sequence[Any], workgroups: int, words: Sequence[int]) -> None:
        """Returns when the kernel is done."""
        arguments = iree().VmVariantList(len(views) + 1 + len(words))
        for view in views:
            arguments.push_ref(view)
        for number in (workgroups, *words):
            arguments.push_int(number)
        with self._one_call_at_a_time:
            self._context.invoke(self._main, arguments, iree().VmVariantList(len(views)))
