"""From MLIR and a target to something that can be launched, whatever the kind of target."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch

from ..ir.dtypes import Number
from ..ir.launch import Interface
from ..targets.cpu import CpuTarget
from ..targets.detection import check_on_host, gpu_for, launches_through_iree
from ..targets.gpu import GpuTarget
from ..targets.target import Target
from .compiler import compile_module
from .cpu_launch import CpuLaunch
from .device_code import DeviceCode, device_code
from .driver_launch import DriverLaunch
from .geometry import Geometry
from .gpu_launch import GpuLaunch
from .gpu_parameters import GpuParameters
from .iree_gpu import IreeExecutable
from .module import load_module
from .simulated import SimulatedExecutable
from .vulkan import VulkanExecutable


class Launch(Protocol):
    def run(self, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, Number]) -> None: ...


class _Nothing:
    """The launch of a kernel that writes nothing, or has no workgroups. A driver refuses both."""

    def run(self, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, Number]) -> None:
        pass


_loaded: WeakValueDictionary[tuple[str, Target, Hashable], Any] = WeakValueDictionary()


class Launcher:
    """Unless it is given the binary, it compiles when it is first asked for a launch."""

    def __init__(self, mlir: str, interface: Interface, target: Target, binary: bytes | None = None) -> None:
        self.mlir, self.interface, self._target, self._binary = mlir, interface, target, binary
        self._kept: dict[Hashable, Any] = {}

    def binary(self, meanwhile: Callable[[], object] = lambda: None) -> bytes:
        return self._binary or compile_module(self.mlir, self._target, meanwhile)

    def prepare(self, geometry: Geometry) -> Launch:
        mlir, interface, target, device = self.mlir, self.interface, self._target, geometry.device
        if isinstance(target, CpuTarget):
            check_on_host(target, device)
            return CpuLaunch(
                self._load(device, lambda: load_module(mlir, self.binary, target)),
                interface,
                geometry,
                torch.get_num_threads(),
            )
        assert isinstance(target, GpuTarget)
        gpu = None
        if target.simulated or target.copies_tensors:
            check_on_host(target, device)
        else:
            gpu = gpu_for(target, device)
        parameters = GpuParameters(interface, geometry, target)
        if not (interface.written and parameters.workers):
            return _Nothing()
        if gpu is not None:
            gpu.check_shared_memory(self._code.shared_bytes, target)
            if not launches_through_iree():
                return DriverLaunch(self._code, interface, parameters, gpu, device)
            executable = self._load(gpu, lambda: IreeExecutable(self.binary(), interface, gpu))
        elif target.simulated:
            executable = self._load(
                device, lambda: SimulatedExecutable(mlir, target, interface.threads, interface.constants)
            )
        else:
            executable = self._load(device, lambda: VulkanExecutable(self.binary(), interface.constants))
        return GpuLaunch(executable, interface, parameters, target, device)

    @cached_property
    def _code(self) -> DeviceCode:
        return device_code(self.binary())

    def _load(self, device: Hashable, load: Callable[[], Any]) -> Any:
        """Kernels that come to the same MLIR share what is loaded, for as long as one of them lives."""
        key = self.mlir, self._target, device
        self._kept[device] = _loaded[key] = _loaded.get(key) or load()
        return self._kept[device]
