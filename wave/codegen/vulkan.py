"""What Vulkan spells its own way."""

from __future__ import annotations

from typing import ClassVar

from ..ir.dtypes import i64
from . import elementwise
from .math.casts import freeze
from .math.expr import float_fma
from .mlir import Overrides, Value
from .vendor import Vendor


class Vulkan(Vendor):
    overrides: ClassVar[Overrides] = {
        float_fma: lambda a, b, c: a.apply("math.fma", b, c),
        freeze: lambda x: x,
    }

    def thread_id(self) -> Value:
        """Vulkan does not promise that consecutive invocations share a subgroup, so this asks."""
        wave, lanes = self.id("gpu.subgroup_id : index"), self.out.constant(self.target.threads_per_wave, i64)
        return elementwise.lower(self.out, "fma", [wave, lanes, self.id("gpu.lane_id")])

    def barrier(self, orders_global: bool) -> None:
        memory = "AcquireRelease|WorkgroupMemory" + "|UniformMemory" * orders_global
        self.out.line(f"spirv.ControlBarrier <Workgroup>, <Workgroup>, <{memory}>")
