"""What AMD's GPUs spell their own way."""

from __future__ import annotations

from typing import ClassVar

from ..ir.dtypes import f32
from ..targets.matrix import MatrixInstruction
from .llvm_atomics import Spelling
from .math import exponential
from .mlir import Overrides, Value
from .vendor import Vendor, intrinsic


class Rocm(Vendor):
    # PyTorch's tensors are in the GPU's own, coarse-grained memory.
    atomic_spelling = Spelling(
        "!llvm.ptr<1>", "agent", "{rocdl.no_fine_grained_memory, rocdl.no_remote_memory}"
    )

    overrides: ClassVar[Overrides] = {
        **Vendor.overrides,
        (exponential.exp2, f32): intrinsic("amdgcn.exp2.f32"),
    }

    def matrix_multiply(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        (left, factor), (right, _) = self._factor(a), self._factor(b)
        name = f"amdgpu.{instruction.kind} {'x'.join(map(str, instruction.shape))}"
        return self.out.op(f"{name} {left} * {right} + {c} : {factor}, {factor}, {c.type}", c.dtype, c.width)
