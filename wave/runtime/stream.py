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
from ..targets.gpu import GpuTarget
from . import torch_gpu
from .dlpack import lend
from .executable import Binding
from .gpu_device import Device, LoadedModule, claim_drivers, iree, keep_forever

_INSTALL = {
    "rocm": "Install AMD's `amdgpu` driver and a ROCm build of PyTorch, which brings libamdhip64.so.",
    "cuda": "Install NVIDIA's driver. If it gave only libcuda.so.1, "
    "link libcuda.so to that in a folder on LD_LIBRARY_PATH.",
}

_MOST_SHARED_STREAMS = 4
"""On one AMD GPU. Each takes a device of IREE's, which pins 128 MiB of the host's memory."""

_shared_streams: defaultdict[int, set[int]] = defaultdict(set)
_opening = threading.Lock()


class StreamExecutable:
    def __init__(self, binary: bytes, target: GpuTarget, device: torch.device) -> None:
        """`device` is a tensor's, so it has an index."""
        self._binary = binary
        self._family = target.family
        self._gpu = device
        self._modules: dict[Device, LoadedModule] = {}

    def run(self, bindings: Sequence[Binding], workgroups: int, words: Sequence[int]) -> None:
        claim_drivers()
        # IREE's CUDA driver works in whichever context is current, and both drivers change that.
        with torch_gpu.made_current(self._gpu):
            shared_stream = self._follow_current_stream()
            with _opening:
                device = _open(self._family, self._gpu.index, shared_stream)
                if device not in self._modules:
                    self._modules[device] = LoadedModule(self._binary, device)
            capsules = [lend(binding.data, self._family, self._gpu.index) for binding in bindings]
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
        if self._family == "rocm":
            with _opening:
                shared = _shared_streams[self._gpu.index]
                if stream.cuda_stream in shared or len(shared) < _MOST_SHARED_STREAMS:
                    shared.add(stream.cuda_stream)
                    return int(stream.cuda_stream)
        stream.synchronize()  # On a new thread, this is also what makes the context current.
        return None


@cache
def _open(family: str, index: int, shared_stream: int | None) -> Device:
    """PyTorch never destroys its streams, so a device may keep one for good."""
    options = {} if shared_stream is None else {"hip_external_stream": str(shared_stream)}
    try:
        driver = _hip_driver() if family == "rocm" else iree().get_driver("cuda")
        # PyTorch and IREE ask the same library, so they number the GPUs alike.
        device = Device(driver.create_device(driver.query_available_devices()[index], options))
    except (RuntimeError, ValueError, IndexError) as error:
        raise WaveError(f"IREE could not open {family} GPU {index}: {error}", _INSTALL[family]) from None
    keep_forever(device)
    return device


@cache
def _hip_driver() -> Any:
    # PyTorch brings its own copy of HIP. Its streams and pointers would mean nothing to the system's.
    if loaded := re.search(r"/.*/libamdhip64\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE):
        iree().flags.parse_flags(f"--hip_dylib_path=file:{loaded[0]}")
    return iree().get_driver("hip")
