"""Runs a module on PyTorch's own GPU memory, through ROCm or CUDA, in the order of its current stream.

A launch returns when its kernel is done. IREE's drivers enqueue it from a thread of theirs, so
nothing earlier shows that it is ahead of PyTorch's next op, or that its tensors may be freed.
"""

from __future__ import annotations

import re
import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..errors import WaveError
from ..targets.gpu import Driver, GpuTarget
from . import torch_gpu
from .dlpack import lend
from .executable import Binding
from .gpu_device import Device, LoadedModule, claim_drivers, iree, keep_forever

_MOST_SHARED_STREAMS = 4
"""On one AMD GPU. Each takes a device of IREE's, which pins 128 MiB of the host's memory."""

_shared_streams: defaultdict[int, set[int]] = defaultdict(set)
_opening = threading.Lock()


class StreamExecutable:
    def __init__(self, binary: bytes, target: GpuTarget, device: torch.device) -> None:
        """`device` is a tensor's, so it has an index."""
        assert target.driver is not None
        self._binary = binary
        self._driver = target.driver
        self._gpu = device
        self._modules: dict[Device, LoadedModule] = {}

    def run(self, bindings: Sequence[Binding], workgroups: int, words: Sequence[int]) -> None:
        claim_drivers()
        # IREE's CUDA driver works in whichever context is current, and both drivers change that.
        with torch_gpu.made_current(self._gpu):
            shared_stream = self._follow_current_stream()
            with _opening:
                device = _open(self._driver, self._gpu.index, shared_stream)
                if device not in self._modules:
                    self._modules[device] = LoadedModule(self._binary, device)
            capsules = [
                lend(binding.data, self._driver.dlpack_device, self._gpu.index) for binding in bindings
            ]
            views = [device.hal.from_dlpack_capsule(capsule) for capsule in capsules]
            self._modules[device].call(views, workgroups, words)

    def _follow_current_stream(self) -> int | None:
        """Gives the stream to launch on, or else waits for it so that IREE may use its own."""
        if torch_gpu.is_capturing_graph():
            raise WaveError(
                "a kernel cannot be captured in a CUDA graph, because its launch waits for the GPU",
                "Call it outside `torch.cuda.graph`.",
            )
        stream = torch_gpu.current_stream()
        if self._driver.takes_streams:
            with _opening:
                shared = _shared_streams[self._gpu.index]
                if stream.cuda_stream in shared or len(shared) < _MOST_SHARED_STREAMS:
                    shared.add(stream.cuda_stream)
                    return int(stream.cuda_stream)
        stream.synchronize()  # On a new thread, this is also what makes the context current.
        return None


@cache
def _open(driver: Driver, index: int, shared_stream: int | None) -> Device:
    """PyTorch never destroys its streams, so a device may keep one for good."""
    options = {} if shared_stream is None else {f"{driver.name}_external_stream": str(shared_stream)}
    try:
        loaded = _load(driver)
        # PyTorch and IREE ask the same library, so they number the GPUs alike.
        device = Device(loaded.create_device(loaded.query_available_devices()[index], options))
    except (RuntimeError, ValueError, IndexError) as error:
        raise WaveError(
            f"IREE could not open {driver.name} GPU {index}: {error}", driver.how_to_install
        ) from None
    keep_forever(device)
    return device


@cache
def _load(driver: Driver) -> Any:
    if driver.library:
        pattern = rf"/.*/{re.escape(driver.library)}[.\d]*$"
        if path := re.search(pattern, Path("/proc/self/maps").read_text(), re.MULTILINE):
            iree().flags.parse_flags(f"--{driver.name}_dylib_path=file:{path[0]}")
    return iree().get_driver(driver.name)
