"""What AMD's GPUs spell their own way."""

from __future__ import annotations

from typing import ClassVar

from ..ir.dtypes import DType, bf16, i32
from ..targets.matrix import MatrixInstruction
from . import gpu_memory
from .llvm_atomics import Spelling
from .math import gpu_exponential
from .math.expr import Expr
from .mlir import Overrides, Value, Writer, native_type_of
from .rocm_buffers import CDNA_FLAGS, RDNA_FLAGS, BufferResource
from .vendor import GLOBAL, Vendor, intrinsic


class Rocm(Vendor):
    # PyTorch's tensors are in the GPU's own, coarse-grained memory.
    atomic_spelling = Spelling(
        "!llvm.ptr<1>", "agent", "{rocdl.no_fine_grained_memory, rocdl.no_remote_memory}"
    )

    pointer_constraint = "s"

    overrides: ClassVar[Overrides] = {
        **Vendor.overrides,
        **gpu_exponential.OVERRIDES,
        gpu_exponential.native_exp2: intrinsic("amdgcn.exp2.f32"),
    }

    def bind(self, binding: int, dtype: DType, is_small: bool) -> gpu_memory.Array:
        memref = gpu_memory.bind(self.out, binding, dtype)
        if not is_small:
            return memref
        flags = CDNA_FLAGS if self.target.threads_per_wave == 64 else RDNA_FLAGS
        return BufferResource.of(self.out, memref, memref.pointer(self.out, GLOBAL), flags)

    def llvm_attributes(self) -> str:
        """In IEEE mode, a maximum first has to quiet each operand that might be a signalling NaN."""
        return ', {llvm_func_attrs = {"amdgpu-ieee" = "false"}}' * self.target.maximum_drops_nan

    def uniform(self, x: Value) -> Value:
        return Expr(self.out, x).call('llvm.call_intrinsic "llvm.amdgcn.readfirstlane"').value

    def matrix_multiply(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        (left, factor), (right, _) = self._factor(a), self._factor(b)
        name = f"amdgpu.{instruction.kind} {'x'.join(map(str, instruction.shape))}"
        return self.out.op(f"{name} {left} * {right} + {c} : {factor}, {factor}, {c.type}", c.dtype, c.width)

    def _factor(self, x: Value) -> tuple[str, str]:
        """The name and type of a matrix instruction's operand."""
        if x.dtype != bf16:
            return x.name, x.type
        type = native_type_of(bf16, x.width)
        return self.out.op(f"arith.bitcast {x} : {x.type} to {type}", bf16, x.width).name, type


def hold_reads(out: Writer) -> None:
    mask = out.constant(0, i32)  # of the kinds of instruction that may cross
    out.line(f'llvm.call_intrinsic "llvm.amdgcn.sched.barrier"({mask}) : (i32) -> ()')
