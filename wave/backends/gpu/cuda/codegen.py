"""What NVIDIA's GPUs spell their own way."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import ClassVar

from ....codegen import elementwise
from ....codegen.llvm_atomics import Spelling
from ....codegen.math import casts, exponential, expr, floats
from ....codegen.math.exponential import native_exp2
from ....codegen.mlir import Overrides, Value, Writer, type_of
from ....ir.core import Op
from ....ir.dtypes import DType, bf16, f8e4m3, f8e5m2, f16, f32, i8, i16, i32
from ....ops.leaves import constant_value
from ....targets.gpu import GpuTarget
from ....targets.matrix import MatrixInstruction
from ..codegen import exponential as gpu_exponential
from ..codegen.memory import Pointer
from ..codegen.vendor import PointerAt, Vendor, intrinsic, opaque
from ..ops import AwaitCopies, CommitCopies, CopyPiece, LoadMatrices

_MMA_SUFFIXES = {f16: "f32.f32", bf16: "bf16", i8: "s8"}
FP8_NAMES = {f8e4m3: "e4m3", f8e5m2: "e5m2"}

_rough_reciprocal = intrinsic("nvvm.rcp.approx.ftz.f")  # within an ulp, but it has no subnormal results


def _moderate_quotient(dividend: expr.Expr, divisor: expr.Expr) -> expr.Expr:
    inverse = _rough_reciprocal(divisor)
    rough = dividend * inverse
    return expr.fma(expr.fma(-rough, divisor, dividend), inverse, rough)


class Cuda(Vendor):
    own_ops = LoadMatrices, CopyPiece, CommitCopies, AwaitCopies
    # Otherwise ptxas spills a few registers where that lets one more workgroup fit.
    kernel_attributes = ("nvvm.minctasm = 1 : i32",)

    atomic_spelling = Spelling("!llvm.ptr<1>", "device")

    pointer_constraint = "l"

    overrides: ClassVar[Overrides] = {
        **Vendor.overrides,
        **gpu_exponential.OVERRIDES,
        native_exp2: intrinsic("nvvm.ex2.approx.ftz.f32"),
        (floats.sqrt, f32): intrinsic("nvvm.sqrt.rn.f"),  # IREE's own is the approximate one
        # The correctly rounded division branches, and costs more than all the rest of these functions.
        (exponential.fraction_of_one, f32): lambda x: _rough_reciprocal(x * 0.25) * 0.25,
        (exponential.moderate_quotient, f32): _moderate_quotient,
        (expr.narrowed, i16): opaque,
    }

    def __init__(self, out: Writer, target: GpuTarget) -> None:
        super().__init__(out, target)
        self._copies: list[CopyPiece] = []
        if target.rounds_to_bf16:
            out.overrides = {**self.overrides, casts.round_to_bf16: casts.round_to_bf16_natively}

    def emit(self, op: Op, values: Mapping[Op, Value], pointer_at: PointerAt) -> Value | None:
        match op:
            case LoadMatrices():
                return _load_matrices(self.out, op, pointer_at(op.buffer, op.offset))
            case CopyPiece():
                self._copies.append(op)
            case CommitCopies():
                self._start_copies(values, pointer_at)
                self.out.line("nvvm.cp.async.commit.group")
            case AwaitCopies():
                self.out.line(f"nvvm.cp.async.wait.group {op.pending}")
        return None

    def _start_copies(self, values: Mapping[Op, Value], pointer_at: PointerAt) -> None:
        """Under one branch, copies share their addresses and differ by immediates."""
        for guard, copies in itertools.groupby(self._copies, lambda op: op.guard):
            with self.out.only_if(values[guard]):
                for op in copies:
                    source, target = (
                        pointer_at(op.source, op.source_offset),
                        pointer_at(op.target, op.target_offset),
                    )
                    is_live = None if constant_value(op.is_live) else values[op.is_live]
                    _start_copy(self.out, source, target, op.width * op.source.dtype.itemsize, is_live)
        self._copies.clear()

    def matrix_multiply(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        """LLVM's intrinsic is called directly, because `nvgpu.mma.sync` makes integer sums saturate."""
        out = self.out
        types = _MMA_SUFFIXES.get(a.dtype) or f"f32.{FP8_NAMES[a.dtype]}.{FP8_NAMES[b.dtype]}.f32"
        name = "llvm.nvvm.mma.m{}n{}k{}.row.col.".format(*instruction.shape) + types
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


def _load_matrices(out: Writer, op: LoadMatrices, row: Pointer) -> Value:
    count = op.type.layout.width * op.dtype.itemsize // 4
    name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * op.transposed}.b16"
    return _bitcast(out, _call_for_vector(out, name, [row], i32, count), op.dtype)


def _start_copy(out: Writer, source: Pointer, target: Pointer, size: int, is_live: Value | None) -> None:
    """Where `is_live` is false, the target gets zeros."""
    # Only 16 bytes at a time can go past L1, where they would not be met again.
    name = f"llvm.nvvm.cp.async.{'cg' if size == 16 else 'ca'}.shared.global.{size}"
    operands, types = f"{target.name}, {source.name}", f"{target.type}, {source.type}"
    if is_live is not None:
        length = elementwise.lower(out, "where", [is_live, out.constant(size, i32), out.constant(0, i32)])
        name, operands, types = f"{name}.s", f"{operands}, {length}", f"{types}, i32"
    out.line(f'llvm.call_intrinsic "{name}"({operands}) : ({types}) -> ()')
