"""`CompiledKernel`, and `wave.load`."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ..interop.operator import Backward, CompiledOperator
from ..jit.compiled import Compiled
from ..saved import manifest
from ..saved.archive import as_path
from .base import KernelBase


class CompiledKernel(KernelBase[Compiled]):
    """A kernel compiled for arguments like those given to `Kernel.compile`. Call it as the kernel."""

    def __init__(self, compiled: Compiled, backwards: dict[str, Backward]) -> None:
        self._jit, self._operator = compiled, CompiledOperator(compiled, backwards)

    @property
    def mlir(self) -> str:
        """The module that IREE is given; one after another if there are several launches."""
        return self._jit.mlir

    @property
    def asm(self) -> str:
        """The machine code, as text: assembly, PTX or SPIR-V."""
        return self._jit.asm

    @property
    def stages(self) -> Mapping[str, str]:
        """The IR after each pass, in order, as text. The stage `schedule` is the plan. A file holds none."""
        return self._jit.stages

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which `wave.load` runs with neither the kernel's source nor IREE's compiler."""
        file = as_path(path)
        self._jit.returned.check_silent("saved")
        manifest.write(file, self._jit.standalone())

    def __repr__(self) -> str:
        return f"<wave kernel {self._jit.signature.name}, compiled for {self._jit.target.name}>"


def load(path: str | os.PathLike[str]) -> CompiledKernel:
    """The kernel that `CompiledKernel.save` wrote. It holds machine code, so load only what you trust."""
    return CompiledKernel(manifest.read(as_path(path)), {})
