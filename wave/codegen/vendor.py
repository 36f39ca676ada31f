"""What the GPU families spell differently, with the spelling that most of them share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from ..ir.dtypes import bf16, f32, i64
from ..targets.gpu import GpuTarget
from ..targets.matrix import MatrixInstruction
from . import elementwise
from .mlir import Overrides, Value, Writer


class Vendor:
    overrides: ClassVar[Overrides] = {}

    def __init__(self, out: Writer, target: GpuTarget) -> None:
        self.out, self.target = out, target
        out.overrides = self.overrides

    def id(self, op: str) -> Value:
        return self.out.op(f"arith.index_cast {self.out.op(op, i64, 1)} : index to i64", i64, 1)

    def thread_id(self) -> Value:
        return self.id("gpu.thread_id x")

    def barrier(self, orders_global: bool) -> None:
        # A bare barrier also waits for every global load in flight.
        self.out.line(
            "gpu.barrier" if orders_global else "gpu.barrier memfence [#gpu.address_space<workgroup>]"
        )

    def elementwise(self, function: str, operands: Sequence[Value]) -> Value:
        out, x = self.out, operands[0]
        if x.dtype == f32 and function == "exp":
            x = elementwise.lower(out, "mul", [x, out.constant(math.log2(math.e), f32, x.width)])
        if x.dtype == f32 and function in ("exp", "exp2"):
            return out.each_element(self.hardware_exp2, x)
        return elementwise.lower(out, function, operands)

    def hardware_exp2(self, x: Value) -> Value:
        return self.out.op(f"math.exp2 {x} : f32", f32, 1)

    def matrix_multiply(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        raise AssertionError(f"{self.target.name} has no matrix instructions")

    def _factor(self, x: Value) -> tuple[str, str]:
        """The name and type of a matrix instruction's operand: the one place that needs a real bf16."""
        if x.dtype != bf16:
            return x.name, x.type
        type = f"vector<{x.width}xbf16>"
        return self.out.op(f"arith.bitcast {x} : {x.type} to {type}", bf16, x.width).name, type
