"""The open Vulkan device, and memory on it.

IREE's buffers crash the process if they outlive their device. So the only lasting ones are held by an
`Allocation`, together with the device, and all others are locals of a function that `Queue.run` calls.
"""

from __future__ import annotations

import atexit
import os
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import numpy

from ....errors import WaveError
from ....ir.launch import ALIGNMENT, round_up
from ....targets.vulkan import vulkan_device
from ..launch.iree_device import Device, iree, keep_forever, note_driver_use

Bytes = numpy.ndarray[Any, Any]
Result = TypeVar("Result")

_IDLE_SECONDS = 0.05
"""Two of IREE's threads spin for as long as a lavapipe device is open, so an idle one is closed."""

_IDLE_SECONDS_WITH_TENSORS = 1.0
"""Longer, since closing moves the tensors to the host until their next use."""

_FIRST_ADDRESS = 1 << 60  # past any of the host's


class _OnDevice(NamedTuple):
    device: Device
    buffer: Any
    """A tuple frees its last item first."""


class Allocation:
    """Bytes on the device, which are freed with this object. It stands in for a tensor's storage."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.capacity = int(round_up(max(size, 1), ALIGNMENT))
        """IREE refuses an empty buffer, and Vulkan binds whole words."""
        self.contents: _OnDevice | Bytes | None = None
        """An array while the device is closed, and None once Python is exiting."""
        self._address = queue.run(self._allocate)

    def nbytes(self) -> int:
        return self._size

    def data_ptr(self) -> int:
        """An address that no other memory has, for telling which tensors overlap. Nothing lies there."""
        return self._address

    def resizable(self) -> bool:
        return False

    def upload(self, start: int, data: Bytes) -> None:
        queue.run(lambda device: _upload(device, data, self.buffer(device), start))

    def download(self, start: int, data: Bytes) -> None:
        queue.run(lambda device: _download(device, self.buffer(device), start, data))

    def copy(self, start: int, source: Allocation, source_start: int, size: int) -> None:
        queue.run(lambda x: _copy(x, source.buffer(x), source_start, self.buffer(x), start, size))

    def buffer(self, device: Device) -> Any:
        if self.contents is None:
            raise WaveError(
                "this tensor was freed with its Vulkan device, since Python is exiting",
                "Register your atexit handler after `import wave_dsl`.",
            )
        if not isinstance(self.contents, _OnDevice):
            buffer = _new_buffer(device, self.capacity)
            _upload(device, self.contents, buffer, 0)
            self.contents = _OnDevice(device, buffer)
        return self.contents.buffer

    def move_to_host(self) -> None:
        if isinstance(self.contents, _OnDevice):
            data = numpy.empty(self._size, numpy.int8)
            _download(*self.contents, 0, data)
            self.contents = data

    def discard(self) -> None:
        if isinstance(self.contents, _OnDevice):
            self.contents = None

    def _allocate(self, device: Device) -> int:
        self.contents = _OnDevice(device, _new_buffer(device, self.capacity))
        queue.allocations.add(self)
        queue.next_address += self.capacity
        return queue.next_address - self.capacity


class Queue:
    """Takes work for the device one piece at a time, and opens the device when there is some."""

    def __init__(self) -> None:
        self.allocations: WeakSet[Allocation] = WeakSet()
        self.loaded: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        """What each owner has loaded on the open device."""
        self.next_address = _FIRST_ADDRESS
        self._lock = threading.RLock()
        self._device: Device | None = None
        self._is_busy = False
        self._closing: threading.Timer | None = None

    def run(self, work: Callable[[Device], Result]) -> Result:
        """Returns when the device has done the work, which may itself call this."""
        note_driver_use()
        with self._lock:
            if self._device is None:
                self._device = _open()
                keep_forever(self)
            was_busy, self._is_busy = self._is_busy, True
            try:
                return work(self._device)
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # Their buffers must not outlive the device.
                raise
            finally:
                self._is_busy = was_busy
                if vulkan_device().is_lavapipe and not was_busy:
                    has_tensors = any(allocation.nbytes() for allocation in self.allocations)
                    self._close_later(_IDLE_SECONDS_WITH_TENSORS if has_tensors else _IDLE_SECONDS)

    def shut_down(self) -> None:
        """NVIDIA's driver frees its state as the process ends, and IREE's threads would crash on that."""
        with self._lock:
            for allocation in self.allocations:
                allocation.discard()
            self.loaded.clear()
            self._device = None

    def abandon(self) -> None:
        """A forked child has no driver to free its parent's memory with."""
        if self._device is not None:
            atexit.unregister(self.shut_down)
        if self.allocations:
            keep_forever([*self.allocations])

    def _close_later(self, seconds: float) -> None:
        if self._closing is not None:
            self._closing.cancel()
        self._closing = threading.Timer(seconds, self._close)
        self._closing.daemon = False  # so that Python does not exit in the middle of it
        self._closing.start()

    def _close(self) -> None:
        with self._lock:
            if threading.current_thread() is self._closing:  # Otherwise work came in the meantime.
                for allocation in self.allocations:
                    allocation.move_to_host()
                self.loaded.clear()
                self._device = None


queue = Queue()
atexit.register(queue.shut_down)  # at import, so that it follows the handlers that may still use tensors
os.register_at_fork(after_in_child=queue.abandon)


def _new_buffer(device: Device, size: int) -> Any:
    api = iree()
    return _allocate(device, api.MemoryType.DEVICE_LOCAL, api.BufferUsage.DEFAULT, size)


def _staging_buffer(device: Device, size: int) -> Any:
    """The host may not be able to map the device's own memory."""
    api = iree()
    kind = api.MemoryType.HOST_LOCAL | api.MemoryType.DEVICE_VISIBLE
    return _allocate(device, kind, api.BufferUsage.TRANSFER | api.BufferUsage.MAPPING_SCOPED, size)


def _allocate(device: Device, kind: Any, usage: Any, size: int) -> Any:
    try:
        return device.hal.allocator.allocate_buffer(kind, usage, size)
    except RuntimeError as error:
        raise WaveError(
            f"{vulkan_device().name} could not allocate {size:,} bytes: {error}",
            "Delete tensors that are on the device, or use smaller ones.",
        ) from None


def _upload(device: Device, data: Bytes, buffer: Any, start: int) -> None:
    if data.size:
        staging = device.hal.allocator.allocate_host_staging_buffer_copy(device.hal, data)
        _copy(device, staging, 0, buffer, start, data.size)


def _download(device: Device, buffer: Any, start: int, data: Bytes) -> None:
    if data.size:
        staging = _staging_buffer(device, data.size)
        _copy(device, buffer, start, staging, 0, data.size)
        data[:] = staging.map().asarray([data.size], numpy.dtype(numpy.int8))


def _copy(device: Device, source: Any, source_start: int, target: Any, target_start: int, size: int) -> None:
    commands, copied = iree().HalCommandBuffer(device.hal), device.hal.create_semaphore(0)
    commands.copy(source, target, source_start, target_start, size, end=True)
    device.hal.queue_execute(commands, [], [(copied, 1)])
    copied.wait(1)


def _open() -> Device:
    chosen = vulkan_device()
    try:
        return Device(iree().get_driver("vulkan").create_device_by_uri(f"vulkan://GPU-{chosen.uuid}"))
    except (RuntimeError, ValueError) as error:
        raise WaveError(
            f"IREE could not open the Vulkan device {chosen.name}: {error}",
            'Update its driver, or use target="cpu".',
        ) from None
