"""What Vulkan spells its own way."""

from __future__ import annotations

from ..ir.dtypes import i64
from . import elementwise
from .mlir import Value
from .vendor import Vendor


class Vulkan(Vendor):
    def thread_id(self) -> Value:
        """Vulkan does not promise that consecutive invocations share a subgroup, so this asks."""
        wave, lanes = self.id("gpu.subgroup_id : index"), self.out.constant(self.target.threads_per_wave, i64)
        return elementwise.lower(self.out, "fma", [wave, lanes, self.id("gpu.lane_id")])

    def barrier(self, orders_global: bool) -> None:
        memory = "AcquireRelease|WorkgroupMemory" + "|UniformMemory" * orders_global
        self.out.line(f"spirv.ControlBarrier <Workgroup>, <Workgroup>, <{memory}>")
