"""What NVIDIA's GPUs spell their own way."""

from __future__ import annotations

from typing import ClassVar

from ..ir.dtypes import f32, i32
from ..ops.pieces import LoadMatrices
from ..targets.matrix import MatrixInstruction
from . import elementwise
from .gpu_memory import Pointer
from .llvm_atomics import Spelling
from .math import casts, exponential, floats
from .mlir import Overrides, Value, Writer, type_of
from .vendor import Vendor, intrinsic


class Cuda(Vendor):
    # Otherwise ptxas spills a few registers where that lets one more workgroup fit.
    kernel_attributes = ("nvvm.minctasm = 1 : i32",)

    atomic_spelling = Spelling("!llvm.ptr<1>", "device")

    pointer_constraint = "l"

    overrides: ClassVar[Overrides] = {
        **Vendor.overrides,
        (exponential.exp2, f32): intrinsic("nvvm.ex2.approx.ftz.f32"),
        casts.round_to_bf16: casts.round_to_bf16_natively,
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


def load_matrices(out: Writer, op: LoadMatrices, row: Pointer) -> Value:
    width = op.type.layout.width
    count = width * op.dtype.itemsize // 4
    results = f"!llvm.struct<({', '.join(['i32'] * count)})>"
    name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * op.transposed}.b16"
    loaded = out.op(f'llvm.call_intrinsic "{name}"({row.name}) : ({row.type}) -> {results}', i32, 1)
    words = out.vector_of(
        [out.op(f"llvm.extractvalue {loaded}[{i}] : {results}", i32, 1) for i in range(count)]
    )
    return out.op(f"llvm.bitcast {words} : {words.type} to {type_of(op.dtype, width)}", op.dtype, width)


def start_copy(out: Writer, source: Pointer, target: Pointer, size: int, reads: Value | None) -> None:
    """Where `reads` is false, the target gets zeros."""
    # Only 16 bytes at a time can go past L1, where they would not be met again.
    name = f"llvm.nvvm.cp.async.{'cg' if size == 16 else 'ca'}.shared.global.{size}"
    operands, types = f"{target.name}, {source.name}", f"{target.type}, {source.type}"
    if reads is not None:
        length = elementwise.lower(out, "where", [reads, out.constant(size, i32), out.constant(0, i32)])
        name, operands, types = f"{name}.s", f"{operands}, {length}", f"{types}, i32"
    out.line(f'llvm.call_intrinsic "{name}"({operands}) : ({types}) -> ()')
