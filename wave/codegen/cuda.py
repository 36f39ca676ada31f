"""What NVIDIA's GPUs spell their own way."""

from __future__ import annotations

from typing import ClassVar

from ..ir.dtypes import f32
from ..targets.matrix import MatrixInstruction
from .llvm_atomics import Spelling
from .math import exponential, floats
from .mlir import Overrides, Value
from .vendor import Vendor, intrinsic


class Cuda(Vendor):
    # Otherwise ptxas spills a few registers where that lets one more workgroup fit.
    kernel_attributes = ("nvvm.minctasm = 1 : i32",)

    atomic_spelling = Spelling("!llvm.ptr<1>", "device")

    overrides: ClassVar[Overrides] = {
        **Vendor.overrides,
        (exponential.exp2, f32): intrinsic("nvvm.ex2.approx.ftz.f32"),
        (floats.sqrt, f32): intrinsic("nvvm.sqrt.rn.f"),  # IREE's own is the approximate one
    }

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
