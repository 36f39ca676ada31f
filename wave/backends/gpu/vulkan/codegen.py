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
from ....ir.core import Buffer
from ....ir.dtypes import DType, f32, i64, u32
from ....targets.gpu import GpuTarget
from ..codegen.memory import Array, allocate_shared
from ..codegen.vendor import Vendor
from .atomics import SpirvAtomics

# Without this a driver would fuse, and cancel: x - x, a constant added to round, or a cast there and back.
_AS_WRITTEN = " {no_contraction}"


def _as_written(a: expr.Expr, stem: str, b: expr.Expr) -> expr.Expr:
    return a.apply(f"spirv.F{stem.title()}", b, flags=_AS_WRITTEN)


def _round_by_adding(x: expr.Expr) -> expr.Expr:
    whole = 1 << floats.FRACTION_BITS[x.dtype]
    return expr.where(abs(x) < whole, floats.copysign(abs(x) + whole - whole, x), x)


class Vulkan(Vendor):
    overrides: ClassVar[Overrides] = {
        **Vendor.overrides,
        expr.rounded_as_written: _as_written,
        expr.float_fma: lambda a, b, c: a.apply("spirv.GL.Fma", b, c, flags=_AS_WRITTEN),
        casts.resize_float: lambda x, dtype: x.convert("spirv.FConvert", dtype, flags=_AS_WRITTEN),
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
        self._atomics: list[SpirvAtomics] = []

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

    def bind_for_atomics(self, binding: int, dtype: DType) -> tuple[Array, Atomics]:
        atomics = SpirvAtomics(self.out, self.target.atomic_bytes, binding)
        self._atomics.append(atomics)
        return atomics, atomics

    def allocate_shared(self, places: Mapping[Buffer, range]) -> dict[Buffer, Array]:
        arrays: dict[Buffer, Array] = {}
        for dtype in dict.fromkeys(buffer.dtype for buffer in places):
            own = {buffer: place for buffer, place in places.items() if buffer.dtype == dtype}
            arena = allocate_shared(
                self.out, dtype, max(place.stop for place in own.values()) // dtype.itemsize
            )
            arrays |= {buffer: arena._replace(first=x.start // dtype.itemsize) for buffer, x in own.items()}
        return arrays

    def variables(self) -> list[str]:
        return [line for atomics in self._atomics for line in atomics.variables.values()]

    def declarations(self) -> list[str]:
        mode = 'spirv.ExecutionMode @kernel "SignedZeroInfNanPreserve"'
        return [f"{mode}, {width}" for width in self.target.preserves_nan_on_request]

    def barrier(self, orders_global: bool) -> None:
        memory = "AcquireRelease|WorkgroupMemory" + "|UniformMemory" * orders_global
        self.out.line(f"spirv.ControlBarrier <Workgroup>, <Workgroup>, <{memory}>")

    def expose_to_barriers(self, binding: int, dtype: DType) -> None:
        """In SPIR-V, a barrier orders every buffer."""
