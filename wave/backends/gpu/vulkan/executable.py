"""Runs a module on Vulkan. PyTorch has no tensors there, so they are copied in and out."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy

from ....errors import WaveError
from ....ir.core import Buffer
from ....ir.launch import constant_bytes
from ....targets.vulkan import vulkan_device
from ..launch.executable import Binding
from ..launch.iree_device import Device, LoadedModule, iree, keep_forever, note_driver_use

_WORD_BYTES = 4
"""Vulkan's buffers are copied and bound in whole words."""

_IDLE_SECONDS = 0.05
"""Two of IREE's threads spin for as long as a lavapipe device is open, so an idle one is closed."""


class VulkanExecutable:
    def __init__(self, binary: bytes, constants: Sequence[Buffer] = ()) -> None:
        for buffer in constants:
            _check_size(buffer.name, len(constant_bytes(buffer)))
        self.binary = binary

    def run(self, bindings: Sequence[Binding], workgroups: int, words: Sequence[int]) -> None:
        note_driver_use()
        for binding in bindings:
            _check_size(binding.name, binding.data.numel())
        _queue.run(self, bindings, workgroups, words)


class _Queue:
    """Takes launches one at a time, and opens the device when one needs it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._device: Device | None = None
        self._modules: WeakKeyDictionary[VulkanExecutable, LoadedModule] = WeakKeyDictionary()
        self._closing: threading.Timer | None = None

    def run(
        self, executable: VulkanExecutable, bindings: Sequence[Binding], workgroups: int, words: Sequence[int]
    ) -> None:
        with self._lock:
            if self._device is None:
                self._device = _open()
                keep_forever(self)
            try:
                if executable not in self._modules:
                    self._modules[executable] = LoadedModule(executable.binary, self._device)
                _launch(self._device.hal, self._modules[executable], bindings, workgroups, words)
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # Their buffers must not outlive the device.
                raise
            finally:
                if vulkan_device().is_lavapipe:
                    self._close_later()

    def _close_later(self) -> None:
        if self._closing is not None:
            self._closing.cancel()
        self._closing = threading.Timer(_IDLE_SECONDS, self._close)
        self._closing.daemon = False  # so that Python does not exit in the middle of it
        self._closing.start()

    def _close(self) -> None:
        with self._lock:
            if threading.current_thread() is self._closing:  # Otherwise a launch came in the meantime.
                self._modules.clear()
                self._device = None


_queue = _Queue()


def _launch(
    hal: Any, module: LoadedModule, bindings: Sequence[Binding], workgroups: int, words: Sequence[int]
) -> None:
    views = [_upload(hal, binding.array()) for binding in bindings]
    module.call(views, workgroups, words)
    for binding, view in zip(bindings, views):
        if binding.is_written:
            _download(hal, view, binding.array())


def _upload(hal: Any, array: numpy.ndarray[Any, Any]) -> Any:
    api = iree()
    if padding := -array.size % _WORD_BYTES:
        array = numpy.pad(array, (0, padding))
    return hal.allocator.allocate_buffer_copy(
        api.MemoryType.DEVICE_LOCAL, api.BufferUsage.DEFAULT, hal, array, api.HalElementType.INT_8
    )


def _download(hal: Any, view: Any, array: numpy.ndarray[Any, Any]) -> None:
    api = iree()
    # The host may not be able to map the device's own memory.
    staging = hal.allocator.allocate_buffer(
        api.MemoryType.HOST_LOCAL | api.MemoryType.DEVICE_VISIBLE,
        api.BufferUsage.TRANSFER | api.BufferUsage.MAPPING_SCOPED,
        view.byte_length,
    )
    copied = hal.create_semaphore(0)
    hal.queue_copy(view.get_buffer(), staging, [], [(copied, 1)])
    copied.wait(1)
    array[:] = staging.map().asarray([array.size], numpy.dtype(numpy.int8))


def _check_size(name: str, size: int) -> None:
    device = vulkan_device()
    most_bytes = device.most_binding_bytes // _WORD_BYTES * _WORD_BYTES
    if size > most_bytes:
        raise WaveError(
            f"`{name}` spans {size:,} bytes, and {device.name} binds at most {most_bytes:,}",
            "Call the kernel on smaller slices, or use another target.",
        )


def _open() -> Device:
    chosen = vulkan_device()
    try:
        return Device(iree().get_driver("vulkan").create_device_by_uri(f"vulkan://GPU-{chosen.uuid}"))
    except (RuntimeError, ValueError) as error:
        raise WaveError(
            f"IREE could not open the Vulkan device {chosen.name}: {error}",
            'Update its driver, or use target="cpu".',
        ) from None
