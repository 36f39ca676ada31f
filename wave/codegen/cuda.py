"""What NVIDIA's GPUs spell their own way."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.dtypes import f32
from ..targets.matrix import MatrixInstruction
from . import elementwise
from .mlir import Value
from .vendor import Vendor


class Cuda(Vendor):
    def elementwise(self, function: str, operands: Sequence[Value]) -> Value:
        if function in ("sqrt", "rsqrt") and operands[0].dtype == f32:
            # IREE's own square root is the approximate one here.
            root = self.out.each_element(lambda x: self._intrinsic("sqrt.rn.f", x), *operands)
            return root if function == "sqrt" else elementwise.lower(self.out, "reciprocal", [root])
        return super().elementwise(function, operands)

    def hardware_exp2(self, x: Value) -> Value:
        return self._intrinsic("ex2.approx.ftz.f32", x)

    def matrix_multiply(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        """`nvgpu` takes each fragment as a matrix with a row for each piece."""
        out, names, types = self.out, [], []
        for x, fragment in zip((a, b, c), (instruction.a, instruction.b, instruction.c)):
            name, flat = self._factor(x)
            element = flat.partition("x")[2]
            types.append(f"vector<{x.width // fragment.width}x{fragment.width}x{element}")
            names.append(out.op(f"vector.shape_cast {name} : {flat} to {types[-1]}", x.dtype, x.width).name)
        shape = list(instruction.shape)
        text = f"nvgpu.mma.sync ({', '.join(names)}) mmaShape = {shape} : ({', '.join(types)}) -> {types[2]}"
        result = out.op(text, c.dtype, c.width)
        return out.op(f"vector.shape_cast {result} : {types[2]} to {c.type}", c.dtype, c.width)

    def _intrinsic(self, name: str, x: Value) -> Value:
        return self.out.op(f'llvm.call_intrinsic "llvm.nvvm.{name}"({x}) : (f32) -> f32', f32, 1)
