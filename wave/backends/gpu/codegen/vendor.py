"""What the GPU families spell differently, with the spelling that most of them share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import ClassVar

from ....codegen.atomics import Atomics
from ....codegen.llvm_atomics import LlvmAtomics, Spelling
from ....codegen.math import angles, arithmetic, control, division, floats
from ....codegen.math.expr import Expr
from ....codegen.mlir import BITS, Overrides, Value, Writer, type_of
from ....ir.core import Buffer, Op
from ....ir.dtypes import DType, f32, i8, i64
from ....targets.gpu import GpuTarget
from ....targets.matrix import MatrixInstruction
from . import memory

GLOBAL, SHARED = 1, 3  # LLVM's address spaces


def intrinsic(name: str) -> Callable[[Expr], Expr]:
    """One of LLVM's that takes only a scalar f32."""

    def call(x: Expr) -> Expr:
        text = f'llvm.call_intrinsic "llvm.{name}"({{}}) : (f32) -> f32'
        return Expr(x.out, x.out.each_element(lambda one: x.out.op(text.format(one), f32, 1), x.value))

    return call


def unknown_zero(out: Writer, dtype: DType) -> Value:
    """A workgroup's row in the grid. No compiler knows that a launch has only one."""
    row = out.op("gpu.block_id y", i64, 1)
    return out.op(f"arith.index_cast {row} : index to {type_of(dtype, 1)}", dtype, 1)


def opaque(x: Expr) -> Expr:
    """The same 8 or 16 bits, but no compiler can tell, and so none can merge what made them with their use.

    NVIDIA's assembler negates such an integer in 32 bits and forgets to wrap it, so -(-32768) is positive.
    """
    out, dtype = x.out, BITS[x.dtype.itemsize]
    zero = unknown_zero(out, dtype)
    return (x.bitcast(dtype) ^ Expr(out, out.splat(zero, x.width) if x.width > 1 else zero)).bitcast(x.dtype)


PointerAt = Callable[[Buffer, Op], memory.Pointer]


class Vendor:
    own_ops: ClassVar[tuple[type[Op], ...]] = ()
    """The ops that only this family has, which `emit` spells."""
    kernel_attributes: ClassVar[tuple[str, ...]] = ()

    atomic_spelling: ClassVar[Spelling]

    pointer_constraint: ClassVar[str]
    """How inline assembly asks for a pointer that all threads share."""

    overrides: ClassVar[Overrides] = {
        # On most GPUs f64 is slow, and on some it is missing.
        floats.widened: lambda x: x,
        division.vector_floordiv: division.integer_floordiv,
        angles.multiply_by_window: angles.multiply_by_window_in_words,
        # A vector is only so many registers, which a loop cannot index.
        control.map_lanes: lambda x, function, _: function(x),
        # One instruction on newer chips, three on the others. IREE's `arith.maximumf` drops NaN on ROCm.
        arithmetic.float_maximum: lambda a, b: a.call("llvm.intr.maximum", b),
        arithmetic.float_minimum: lambda a, b: a.call("llvm.intr.minimum", b),
        floats.round_to_even: lambda x: x.call('llvm.call_intrinsic "llvm.roundeven"'),
    }

    def __init__(self, out: Writer, target: GpuTarget) -> None:
        self.out, self.target = out, target
        out.overrides = self.overrides

    def emit(self, op: Op, values: Mapping[Op, Value], pointer_at: PointerAt) -> Value | None:
        raise AssertionError(f"{self.target.name} has no {type(op).__name__}")

    def id(self, op: str) -> Value:
        return self.out.op(f"arith.index_cast {self.out.op(op, i64, 1)} : index to i64", i64, 1)

    def thread_id(self) -> Value:
        return self.id("gpu.thread_id x")

    def barrier(self, orders_global: bool) -> None:
        # A bare barrier also waits for every global load in flight.
        self.out.line(
            "gpu.barrier" if orders_global else "gpu.barrier memfence [#gpu.address_space<workgroup>]"
        )

    def expose_to_barriers(self, binding: int, dtype: DType) -> None:
        """IREE marks bindings `noalias`. Unless one escapes, LLVM takes it for the thread's own memory,
        and moves its loads and stores across barriers and fences."""
        start = self.start_of(binding, dtype)
        self.out.line(
            f'llvm.inline_asm has_side_effects "", "{self.pointer_constraint}" {start.name}'
            f" : ({start.type}) -> ()"
        )

    def bind(self, binding: int, dtype: DType, is_small: bool) -> memory.Array:
        return memory.bind(self.out, binding, dtype)

    def bind_for_atomics(self, binding: int, dtype: DType) -> tuple[memory.Array, Atomics]:
        start = self.start_of(binding, dtype)
        return start, LlvmAtomics(self.out, self.target.atomic_bytes, start.name, self.atomic_spelling)

    def start_of(self, binding: int, dtype: DType) -> memory.Pointer:
        return memory.bind(self.out, binding, dtype).pointer(self.out, GLOBAL)

    def allocate_shared(self, places: Mapping[Buffer, range]) -> dict[Buffer, memory.Array]:
        if not places:
            return {}
        out, size = self.out, max(place.stop for place in places.values())
        base = memory.allocate_shared(out, i8, size).pointer(out, SHARED)
        return {buffer: base.moved(out, out.constant(x.start, i64), i8) for buffer, x in places.items()}

    def uniform(self, x: Value) -> Value:
        return x

    def llvm_attributes(self) -> str:
        """What ends the kernel's `translation_info`."""
        return ""

    def variables(self) -> list[str]:
        """What precedes the kernel's function in its module."""
        return []

    def declarations(self) -> list[str]:
        """What follows the kernel's function in its module."""
        return []

    def matrix_multiply(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        raise AssertionError(f"{self.target.name} has no matrix instructions")
