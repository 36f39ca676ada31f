"""What NVIDIA's GPUs spell their own way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from ..ir.dtypes import DType, bf16, f16, f32, i8, i32
from ..ops.pieces import LoadMatrices
from ..targets.gpu import GpuTarget
from ..targets.matrix import MatrixInstruction
from . import elementwise
from .gpu_memory import Pointer
from .llvm_atomics import Spelling
from .math import casts, floats, gpu_exponential
from .mlir import Overrides, Value, Writer, type_of
from .vendor import Vendor, intrinsic

_MMA_SUFFIXES = {f16: "f32.f32", bf16: "bf16", i8: "s8"}


class Cuda(Vendor):
    # Otherwise ptxas spills a few registers where that lets one more workgroup fit.
    kernel_attributes = ("nvvm.minctasm = 1 : i32",)

    atomic_spelling = Spelling("!llvm.ptr<1>", "device")

    pointer_constraint = "l"

    overrides: ClassVar[Overrides] = {
        **Vendor.overrides,
        **gpu_exponential.OVERRIDES,
        gpu_exponential.native_exp2: intrinsic("nvvm.ex2.approx.ftz.f32"),
        (floats.sqrt, f32): intrinsic("nvvm.sqrt.rn.f"),  # IREE's own is the approximate one
    }

    def __init__(self, out: Writer, target: GpuTarget) -> None:
        super().__init__(out, target)
        if target.rounds_to_bf16:
            out.overrides = {**self.overrides, casts.round_to_bf16: casts.round_to_bf16_natively}

    def matrix_multiply(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        """LLVM's intrinsic is called directly, because `nvgpu.mma.sync` makes integer sums saturate."""
        out = self.out
        name = (
            "llvm.nvvm.mma.m{}n{}k{}.row.col.".format(*instruction.shape) + _MMA_SUFFIXES[instruction.dtype]
        )
        sums = [out.element(c, i) for i in range(c.width)]
        return _call_for_vector(
            out, name, [*_registers(out, a), *_registers(out, b), *sums], c.dtype, c.width
        )


def _registers(out: Writer, factor: Value) -> list[Value]:
    """32 bits each. LLVM wants f16 in pairs, and other dtypes as integers."""
    if factor.dtype == f16:
        return [out.shuffle(factor, factor, [i, i + 1]) for i in range(0, factor.width, 2)]
    words = _bitcast(out, factor, i32)
    return [out.element(words, i) for i in range(words.width)]


def _bitcast(out: Writer, x: Value, dtype: DType) -> Value:
    width = x.width * x.dtype.itemsize // dtype.itemsize
    return out.op(f"llvm.bitcast {x} : {x.type} to {type_of(dtype, width)}", dtype, width)


def _call_for_vector(
    out: Writer, name: str, operands: Sequence[Value | Pointer], dtype: DType, width: int
) -> Value:
    """An intrinsic gives several results as a structure, and a single one as it is."""
    element = type_of(dtype, 1)
    results = element if width == 1 else f"!llvm.struct<({', '.join([element] * width)})>"
    names, types = ", ".join(x.name for x in operands), ", ".join(x.type for x in operands)
    call = out.op(f'llvm.call_intrinsic "{name}"({names}) : ({types}) -> {results}', dtype, 1)
    if width == 1:
        return call
    return out.vector_of(
        [out.op(f"llvm.extractvalue {call}[{i}] : {results}", dtype, 1) for i in range(width)]
    )


def load_matrices(out: Writer, op: LoadMatrices, row: Pointer) -> Value:
    count = op.type.layout.width * op.dtype.itemsize // 4
    name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * op.transposed}.b16"
    return _bitcast(out, _call_for_vector(out, name, [row], i32, count), op.dtype)


def start_copy(out: Writer, source: Pointer, target: Pointer, size: int, reads: Value | None) -> None:
    """Where `reads` is false, the target gets zeros."""
    # Only 16 bytes at a time can go past L1, where they would not be met again.
    name = f"llvm.nvvm.cp.async.{'cg' if size == 16 else 'ca'}.shared.global.{size}"
    operands, types = f"{target.name}, {source.name}", f"{target.type}, {source.type}"
    if reads is not None:
        length = elementwise.lower(out, "where", [reads, out.constant(size, i32), out.constant(0, i32)])
        name, operands, types = f"{name}.s", f"{operands}, {length}", f"{types}, i32"
    out.line(f'llvm.call_intrinsic "{name}"({operands}) : ({types}) -> ()')
