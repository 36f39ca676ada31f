"""A module compiled for the CPU, loaded into IREE's runtime."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from ....errors import WaveError
from ....targets.cpu import CpuTarget


class _Device:
    """IREE's synchronous CPU device. The kernel brings its own threads."""

    def __init__(self) -> None:
        # The native module alone. The package `iree.runtime` takes half a second, for NumPy's extra dtypes.
        from iree._runtime.libs import _runtime as api

        # A kernel that a global keeps alive to the end is no leak, and must not be reported as one.
        api.disable_leak_checker()
        self.api = api
        self.instance = api.VmInstance()
        self.device = api.get_cached_hal_driver("local-sync").create_default_device()
        self.hal = api.create_hal_module(self.instance, self.device)
        self.access = int(api.MemoryAccess.READ | api.MemoryAccess.WRITE | api.MemoryAccess.UNALIGNED)


@cache
def _device() -> _Device:
    return _Device()


class Workspace:
    """A launch's one binding. It is imported into IREE once, and serves launch after launch."""

    def __init__(self, tensor: torch.Tensor) -> None:
        device = _device()
        self.data = memoryview(tensor.numpy()).cast("B")  # type: ignore[arg-type]
        self.arguments = device.api.VmVariantList(1)
        capsule = to_dlpack(tensor)
        self.arguments.push_ref(device.device.from_dlpack_capsule(capsule, memory_access=device.access))
        self._device = device  # last, as a buffer must be freed before its device


class Module:
    def __init__(self, binary: bytes, leaks_float_mode: bool) -> None:
        self.leaks_float_mode = leaks_float_mode
        """Whether a thread that its team starts would flush f16 subnormals ever after."""
        self._device = device = _device()
        self._module = device.api.VmModule.copy_buffer(device.instance, binary)
        self._main = self._module.lookup_function("main")
        self._idle_contexts: list[Any] = []
        """A context runs one call at a time, so there are as many as there have been calls at once."""

    def run(self, workspace: Workspace) -> None:
        device = self._device
        try:
            context = self._idle_contexts.pop()
        except IndexError:
            context = device.api.VmContext(device.instance, [device.hal, self._module])
        context.invoke(self._main, workspace.arguments, device.api.VmVariantList(1))
        self._idle_contexts.append(context)


def load_module(mlir: str, binary: Callable[[Callable[[], object]], bytes], target: CpuTarget) -> Module:
    """`binary` takes what to do while it compiles."""
    if target.missing:
        raise WaveError(
            f"this machine cannot run code for {target.name}: it lacks {', '.join(target.missing)}",
            'Use target="cpu" to run here. Compiling alone, for .mlir and .asm, works anywhere.',
        )
    # Early saved kernels for Arm start their team with IREE's FZ16 bit still set.
    leaks_float_mode = target.features[0] == "aarch64" and "%callers_mode" not in mlir
    # The first time, opening the device takes as long as the compile.
    return Module(binary(_device), leaks_float_mode)
