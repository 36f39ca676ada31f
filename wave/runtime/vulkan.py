"""Runs a module on Vulkan. PyTorch has no tensors there, so they are copied in and out."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy
import torch

from ..errors import WaveError
from ..targets.gpu import GpuTarget
from ..targets.vulkan import vulkan_device
from .compiler import compile_module
from .executable import Binding
from .gpu_device import Device, LoadedModule, claim_drivers, iree

_WORD_BYTES = 4
"""Vulkan's buffers are copied and bound in whole words."""

_opening = threading.Lock()


class VulkanExecutable:
    def __init__(self, mlir: str, target: GpuTarget) -> None:
        claim_drivers()
        binary = compile_module(mlir, target, "--iree-scheduling-optimize-bindings=false")
        with _opening:
            self._device = _open()
        self._module = LoadedModule(binary, self._device)

    def run(self, bindings: Sequence[Binding], workgroups: int, words: Sequence[int]) -> None:
        claim_drivers()
        _check_limits(bindings)
        views = [self._upload(binding.data) for binding in bindings]
        self._module.call(views, workgroups, words)
        for binding, view in zip(bindings, views):
            if binding.is_written:
                self._download(view, binding.data)

    def _upload(self, data: torch.Tensor) -> Any:
        api, hal = iree(), self._device.hal
        array = data.numpy()
        if padding := -array.size % _WORD_BYTES:
            array = numpy.pad(array, (0, padding))
        return hal.allocator.allocate_buffer_copy(
            api.MemoryType.DEVICE_LOCAL, api.BufferUsage.DEFAULT, hal, array, api.HalElementType.INT_8
        )

    def _download(self, view: Any, data: torch.Tensor) -> None:
        api, hal = iree(), self._device.hal
        # The host may not be able to map the device's own memory.
        staging = hal.allocator.allocate_buffer(
            api.MemoryType.HOST_LOCAL | api.MemoryType.DEVICE_VISIBLE,
            api.BufferUsage.TRANSFER | api.BufferUsage.MAPPING_SCOPED,
            view.byte_length,
        )
        copied = hal.create_semaphore(0)
        hal.queue_copy(view.get_buffer(), staging, [], [(copied, 1)])
        copied.wait(1)
        data.numpy()[:] = staging.map().asarray([data.numel()], numpy.dtype(numpy.int8))


def _check_limits(bindings: Sequence[Binding]) -> None:
    device = vulkan_device()
    if len(bindings) > device.most_bindings:
        raise WaveError(
            f"this call needs {len(bindings)} buffers, "
            f"and {device.name} binds at most {device.most_bindings}",
            "Pass fewer tensors, or split the kernel.",
        )
    most_bytes = device.most_binding_bytes // _WORD_BYTES * _WORD_BYTES
    for binding in bindings:
        if binding.data.numel() > most_bytes:
            raise WaveError(
                f"`{binding.name}` spans {binding.data.numel():,} bytes, "
                f"and {device.name} binds at most {most_bytes:,}",
                "Call the kernel on smaller slices, or use another target.",
            )


@cache
def _open() -> Device:
    chosen = vulkan_device()
    try:
        return Device(iree().get_driver("vulkan").create_device_by_uri(f"vulkan://GPU-{chosen.uuid}"))
    except (RuntimeError, ValueError) as error:
        raise WaveError(
            f"IREE could not open the Vulkan device {chosen.name}: {error}",
            'Update its driver, or use target="cpu".',
        ) from None
