"""What Vulkan spells its own way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import torch

from ....codegen import elementwise
from ....codegen.atomics import Atomics
from ....codegen.math import arithmetic, casts, division, expr, floats
from ....codegen.math.exponential import native_exp2
from ....codegen.mlir import Overrides, Value, Writer
from ....ir.core import Buffer, Op
from ....ir.dtypes import DType, f16, f32, i8, i16, i64, u8, u32
from ....targets.gpu import GpuTarget
from ....targets.vulkan import VulkanTarget
from ..codegen.memory import Array
from ..codegen.vendor import PointerAt, Vendor, opaque
from .atomics import SpirvAtomics
from .matrices import Matrices
from .memory import Arena, Binding, SharedArray, Variables
from .ops import LoadFactor, OnSums, Pack

# Without this a driver would fuse, and cancel: x - x, a constant added to round, or a cast there and back.
_AS_WRITTEN = " {no_contraction}"


def _as_written(a: expr.Expr, stem: str, b: expr.Expr) -> expr.Expr:
    return a.apply(f"spirv.F{stem.title()}", b, flags=_AS_WRITTEN)


def _resize_float(x: expr.Expr, dtype: DType) -> expr.Expr:
    resized = x.convert("spirv.FConvert", dtype, flags=_AS_WRITTEN)
    # NVIDIA's driver does not heed the flag here, and skips a rounding to f16 between two operations.
    return opaque(resized) if dtype == f16 else resized


def _round_by_adding(x: expr.Expr) -> expr.Expr:
    whole = 1 << floats.FRACTION_BITS[x.dtype]
    return expr.where(abs(x) < whole, floats.copysign(abs(x) + whole - whole, x), x)


class Vulkan(Vendor):
    own_ops = (Pack, LoadFactor, OnSums)
    overrides: ClassVar[Overrides] = {
        **Vendor.overrides,
        expr.rounded_as_written: _as_written,
        expr.float_fma: lambda a, b, c: a.apply("spirv.GL.Fma", b, c, flags=_AS_WRITTEN),
        casts.resize_float: _resize_float,
        **{(expr.narrowed, dtype): opaque for dtype in (i8, u8, i16)},
        # A driver may turn a plain choice of the greater into its own maximum, which drops NaN.
        arithmetic.float_maximum: lambda a, b: expr.where(a.is_nan() | (a > b), a, b),
        arithmetic.float_minimum: lambda a, b: expr.where(a.is_nan() | (a < b), a, b),
        # Vulkan's division may be off by 2.5 units in the last place.
        (division.divide, f32): lambda a, b: division.refined(a / b, a, b),
        division.quotient_estimate: lambda a, b: a / b * (1 + 8 * torch.finfo(a.dtype).eps),
        # Indices have 32 bits here. In 64, a division by a power of two crashes 16-lane lavapipe.
        division.of_addresses: lambda a, op, b: casts.cast(
            casts.cast(a, u32).apply(op, casts.cast(b, u32)), i64
        ),
        # IREE would expand this into dozens of instructions.
        native_exp2: lambda x: x.apply("spirv.GL.Exp2"),
        # Lavapipe's own rounds ties away from zero wherever a subgroup is wider than the CPU's vectors.
        floats.round_to_even: _round_by_adding,
        casts.freeze: lambda x: x,  # SPIR-V has no poison
    }

    def __init__(self, out: Writer, target: GpuTarget) -> None:
        super().__init__(out, target)
        self._has_memory_model = isinstance(target, VulkanTarget) and target.has_memory_model
        self._variables = Variables(out, self._has_memory_model)
        self._shared: dict[Buffer, SharedArray] = {}

    def thread_id(self) -> Value:
        """Vulkan does not promise that consecutive invocations share a subgroup, so this asks."""
        out = self.out
        wave, lanes = self.id("gpu.subgroup_id : index"), out.constant(self.target.threads_per_wave, i64)
        lane = elementwise.cast(out, self.id("gpu.lane_id"), u32)
        # Asking needs a capability that IREE declares only if there is a shuffle. This one moves nothing.
        shuffle = f"spirv.GroupNonUniformShuffleXor <Subgroup> {lane}, {out.constant(0, u32)} : i32, i32"
        return elementwise.lower(
            out, "fma", [wave, lanes, elementwise.cast(out, out.op(shuffle, u32, 1), i64)]
        )

    def emit(self, op: Op, values: Mapping[Op, Value], pointer_at: PointerAt) -> Value | None:
        if isinstance(op, Pack):
            return self.out.vector_of([values[x] for x in op.operands])
        return Matrices(self._variables, self._shared).emit(op, values)

    def bind(self, binding: int, dtype: DType, is_small: bool) -> Array:
        return Binding(self._variables, binding)

    def bind_for_atomics(self, binding: int, dtype: DType) -> tuple[Array, Atomics]:
        # In Vulkan's memory model, this is what the older model's "Device" means.
        scope = "QueueFamily" if self._has_memory_model else "Device"
        atomics = SpirvAtomics(self._variables, self.target.atomic_bytes, binding, scope)
        return Binding(self._variables, binding), atomics

    def allocate_shared(self, places: Mapping[Buffer, range]) -> dict[Buffer, Array]:
        for buffer, place in places.items():
            end = max(other.stop for x, other in places.items() if x.dtype == buffer.dtype)
            self._shared[buffer] = SharedArray(self._variables, Arena(buffer.dtype, end), place.start)
        return dict(self._shared)

    def variables(self) -> list[str]:
        return [*self._variables.declarations()]

    def declarations(self) -> list[str]:
        mode = 'spirv.ExecutionMode @kernel "SignedZeroInfNanPreserve"'
        return [f"{mode}, {width}" for width in self.target.preserves_nan_on_request]

    def barrier(self, orders_global: bool) -> None:
        memory = "AcquireRelease|WorkgroupMemory" + "|UniformMemory" * orders_global
        memory += "|MakeAvailable|MakeVisible" * self._has_memory_model
        self.out.line(f"spirv.ControlBarrier <Workgroup>, <Workgroup>, <{memory}>")

    def expose_to_barriers(self, binding: int, dtype: DType) -> None:
        self._variables.shared_by_threads.add(binding)
