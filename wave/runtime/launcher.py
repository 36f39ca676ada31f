"""From MLIR and a target to something that can be launched, whatever the kind of target."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch

from ..ir.dtypes import Number
from ..ir.launch import Interface
from ..targets.cpu import CpuTarget
from ..targets.detection import check_on_gpu, check_on_host
from ..targets.gpu import GpuTarget
from ..targets.target import Target
from .compiler import compile_module
from .cpu_launch import CpuLaunch
from .geometry import Geometry
from .gpu_launch import GpuLaunch
from .module import load_module
from .simulated import SimulatedExecutable
from .stream import StreamExecutable
from .vulkan import VulkanExecutable


class Launch(Protocol):
    def run(self, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, Number]) -> None: ...


_loaded: WeakValueDictionary[tuple[str, Target, torch.device], Any] = WeakValueDictionary()


class Launcher:
    """Unless it is given the binary, it compiles when it is first asked for a launch."""

    def __init__(self, mlir: str, interface: Interface, target: Target, binary: bytes | None = None) -> None:
        self.mlir, self.interface, self._target, self._binary = mlir, interface, target, binary
        self._kept: dict[torch.device, Any] = {}

    def binary(self, meanwhile: Callable[[], object] = lambda: None) -> bytes:
        return self._binary or compile_module(self.mlir, self._target, meanwhile)

    def prepare(self, geometry: Geometry) -> Launch:
        mlir, interface, target, device = self.mlir, self.interface, self._target, geometry.device
        if isinstance(target, CpuTarget):
            check_on_host(target, device)
            return CpuLaunch(
                self._load(device, lambda: load_module(self.binary, target)),
                interface,
                geometry,
                torch.get_num_threads(),
            )
        assert isinstance(target, GpuTarget)
        if target.simulated:
            check_on_host(target, device)
            executable = self._load(
                device, lambda: SimulatedExecutable(mlir, target, interface.threads, interface.constants)
            )
        elif target.copies_tensors:
            check_on_host(target, device)
            executable = self._load(device, lambda: VulkanExecutable(self.binary(), interface.constants))
        else:
            check_on_gpu(target, device)
            executable = self._load(device, lambda: StreamExecutable(self.binary(), target, device))
        return GpuLaunch(executable, interface, geometry, target)

    def _load(self, device: torch.device, load: Callable[[], Any]) -> Any:
        """Kernels that come to the same MLIR share what is loaded, for as long as one of them lives."""
        key = self.mlir, self._target, device
        self._kept[device] = _loaded[key] = _loaded.get(key) or load()
        return self._kept[device]
