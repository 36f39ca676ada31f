"""From the device that tensors are on to a target, and back. PyTorch calls AMD's GPUs `cuda` too."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from ..errors import WaveError
from .gpu import GpuTarget
from .hopper import CUDA_FOR_HOPPER, HOPPER
from .names import DETECTED, INTERPRET, find_target, simulator_for
from .target import Target

_EXAMPLES = {"rocm": "rocm:gfx942", "cuda": "cuda:sm_80"}

HOW_TO_INSTALL = {
    "rocm": "Install AMD's `amdgpu` driver and a ROCm build of PyTorch, which brings libamdhip64.so.",
    "cuda": "Install NVIDIA's driver and a CUDA build of PyTorch.",
}

IREE_MOST_WORDS = 64
"""The most 32-bit words that IREE's runtime passes to a kernel by value."""


@dataclass(frozen=True)
class Gpu:
    """A GPU that PyTorch has tensors on, as it describes itself."""

    family: str
    architecture: str
    index: int

    shared_bytes: int | None = None
    """The most that a workgroup can have. None where the architecture says it all."""

    processors: int | None = None

    cuda_version: int = 0
    """The latest that NVIDIA's driver knows, as in 12070 for 12.7."""

    @property
    def target_name(self) -> str:
        """The target that makes the most of it."""
        is_hopper = f"{self.architecture}a" == HOPPER and self.cuda_version >= CUDA_FOR_HOPPER
        return f"{self.family}:{HOPPER if is_hopper else self.architecture}"

    def runs(self, target: GpuTarget) -> bool:
        """NVIDIA's driver compiles PTX for any later chip. Code for sm_90a, or for AMD, is for one alone."""
        if self.family == target.family == "cuda" and not target.architecture.endswith("a"):
            return int(target.architecture.removeprefix("sm_")) <= int(self.architecture.removeprefix("sm_"))
        return self.family == target.family and target.architecture in (
            self.architecture,
            f"{self.architecture}a",
        )

    def check_shared_memory(self, needed: int, target: GpuTarget) -> None:
        if self.shared_bytes is not None and needed > self.shared_bytes:
            raise WaveError(
                f"as compiled for {target.name}, the kernel needs {needed:,} bytes of shared memory, "
                f"but GPU {self.index}, an {self.architecture}, has {self.shared_bytes:,}",
                f'Compile it for this GPU: target="{self.target_name}".',
            )


def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        architecture = properties.gcnArchName.partition(":")[0]  # as in gfx942:sramecc+:xnack-
        return Gpu("rocm", architecture, device.index)
    architecture = f"sm_{properties.major}{properties.minor}"
    limits = properties.shared_memory_per_block_optin, properties.multi_processor_count
    return Gpu("cuda", architecture, device.index, *limits, _cuda_version())


@cache
def _cuda_version() -> int:
    """PyTorch tells only the version that it was built for, which may be later than the driver's."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def launches_through_iree() -> bool:
    """Whether the user asks for IREE's runtime on ROCm and CUDA."""
    name = os.environ.get("WAVE_LAUNCHER") or "driver"
    if name not in ("driver", "iree"):
        raise WaveError(f"WAVE_LAUNCHER cannot be {name!r}", 'Unset it, or set it to "driver" or "iree".')
    return name == "iree"


def target_for(name: str | None, device: torch.device) -> Target:
    """The target of that name. With no name, or no architecture in it, the tensors' device decides."""
    target = _named_or_detected(name, device)
    if target.name.partition(":")[0] in DETECTED and launches_through_iree():
        assert isinstance(target, GpuTarget)
        return replace(target, most_words=IREE_MOST_WORDS, has_tensor_maps=False)
    return target


def _named_or_detected(name: str | None, device: torch.device) -> Target:
    if name == INTERPRET:
        raise WaveError(
            "the interpreter compiles nothing", 'Use .with_options(target="cpu") to see compiled code.'
        )
    if name in (None, *DETECTED) and (gpu := gpu_of(device)) and name in (None, gpu.family):
        target = find_target(gpu.target_name)
        assert isinstance(target, GpuTarget)
        return replace(target, shared_bytes=min(target.shared_bytes, gpu.shared_bytes or target.shared_bytes))
    if name in DETECTED:
        raise WaveError(
            f'target "{name}" takes its architecture from the tensors\' GPU, '
            f"but they are on device {device}, which is no such GPU",
            f"Move them to one; that needs a {name} build of PyTorch. "
            f'To compile without one, name it: "{_EXAMPLES[name]}".',
        )
    return find_target(name or ("vulkan" if device.type == "vulkan" else "cpu"))


def device_for(name: str | None) -> torch.device:
    """Where a kernel without tensor arguments puts its results."""
    if str(name).partition(":")[0] in DETECTED and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def check_present(name: str) -> None:
    """Refuses "rocm" or "cuda" if PyTorch sees no such GPU."""
    gpu = gpu_of(device_for(name))
    if name in DETECTED and (gpu is None or gpu.family != name):
        raise WaveError(f"PyTorch {torch.__version__} sees no such GPU", HOW_TO_INSTALL[name])


def check_on_host(target: Target, device: torch.device) -> None:
    if device.type != "cpu":
        raise WaveError(
            f"the tensors are on device {device}, but the target is {target.name}", "Move them with .cpu()."
        )


def gpu_for(target: GpuTarget, device: torch.device) -> Gpu:
    """The tensors' GPU, if it can run the target's code."""
    gpu = gpu_of(device)
    if gpu is None or not gpu.runs(target):
        raise WaveError(
            f"the target is {target.name}, but the tensors are on device {device}"
            + (f", which is {gpu.target_name}" if gpu else ""),
            f'Move them to such a GPU, or use target="{simulator_for(target.name)}" to simulate one.',
        )
    return gpu
