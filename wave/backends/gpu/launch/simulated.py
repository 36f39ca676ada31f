"""Compiles for a GPU, and hands the optimized LLVM IR to the simulator instead of a device."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence

import numpy as np

from ....ir import core
from ....ir.launch import constant_bytes
from ....simulator.chips import chip_named
from ....simulator.meter import Meter, current_tally
from ....simulator.program import Buffer, Program
from ....simulator.tensor_maps import TensorMap
from ....targets.gpu import GpuTarget
from ....toolchain.compiler import dumps
from ....toolchain.listing import with_scoped_locations
from .executable import SCRATCH, Binding
from .parameters import MapGeometry


class SimulatedExecutable:
    """Takes CPU tensors. `threads` is the size of a workgroup.

    The simulator does not run `@main`, so it has to be given the module's `constants`.
    """

    def __init__(
        self, mlir: str, target: GpuTarget, threads: int, constants: Sequence[core.Buffer] = ()
    ) -> None:
        self._chip = chip_named(target.architecture)
        self._constants = [
            Buffer(x.name, np.frombuffer(constant_bytes(x), np.uint8), False) for x in constants
        ]
        flags = ["--iree-hal-dump-executable-intermediates-to={folder}"]
        if target.location_flags is not None:
            mlir = with_scoped_locations(mlir)
            flags += target.location_flags
        else:
            # CUDA's shared memory is sized by the launch, so its size is not in the LLVM IR.
            flags += [
                "--mlir-print-ir-after=iree-convert-to-nvvm",
                "--mlir-print-ir-module-scope",
                "--mlir-elide-resource-strings-if-larger=64",
                "--mlir-print-ir-tree-dir={folder}",
            ]
        llvm_ir, lowered = dumps(mlir, target, flags, ["*.optimized.ll", "*-to-nvvm.mlir"])
        shared = re.search(r"workgroup_local_memory = (\d+)", lowered)
        shared_bytes = int(shared[1]) if shared else 0
        self._program = Program(llvm_ir, threads, target.threads_per_wave, shared_bytes, self._chip)
        self._maps: list[TensorMap] = []

    def with_maps(self, maps: Sequence[MapGeometry]) -> SimulatedExecutable:
        """The same kernel, for launches with these tensor maps."""
        bound = copy.copy(self)
        bound._maps = [TensorMap(x.binding, 0, *x[1:]) for x in maps]
        return bound

    def run(self, bindings: Sequence[Binding], workgroups: int, words: Sequence[int]) -> None:
        for scratch in (x for x in bindings if x.name == SCRATCH):
            scratch.array().view(np.uint8).fill(0xFF)  # NaN in every float type, so that stale data shows
        buffers = [
            Buffer(x.name, x.array().view(np.uint8), x.is_written, x.name == SCRATCH) for x in bindings
        ]
        tally = current_tally.get()
        meter = Meter(self._chip, tally) if tally else None
        self._program.run([*buffers, *self._constants], workgroups, words, meter, self._maps)
