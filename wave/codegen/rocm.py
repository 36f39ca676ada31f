"""What AMD's GPUs spell their own way."""

from __future__ import annotations

from ..ir.dtypes import f32
from ..targets.matrix import MatrixInstruction
from .mlir import Value
from .vendor import Vendor


class Rocm(Vendor):
    def hardware_exp2(self, x: Value) -> Value:
        return self.out.op(f'llvm.call_intrinsic "llvm.amdgcn.exp2.f32"({x}) : (f32) -> f32', f32, 1)

    def matrix_multiply(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        (left, factor), (right, _) = self._factor(a), self._factor(b)
        name = f"amdgpu.{instruction.kind} {'x'.join(map(str, instruction.shape))}"
        return self.out.op(f"{name} {left} * {right} + {c} : {factor}, {factor}, {c.type}", c.dtype, c.width)
