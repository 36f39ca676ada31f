"""SPIR-V's atomic instructions."""

from __future__ import annotations

from ....codegen.atomics import Atomics
from ....codegen.math.expr import Expr
from ....codegen.mlir import ELEMENT_TYPES
from ....ir.dtypes import DType
from .memory import Variables


class SpirvAtomics(Atomics):
    def __init__(self, variables: Variables, sizes: tuple[int, ...], binding: int, scope: str) -> None:
        super().__init__(variables.out, sizes)
        self._variables, self._binding, self._scope = variables, binding, scope
        variables.written.add(binding)

    def place(self, dtype: DType, index: Expr) -> str:
        return self._variables.in_binding(self._binding, dtype, 1, index).name

    def load(self, place: str, dtype: DType) -> Expr:
        text = f"spirv.AtomicLoad <{self._scope}> <None> {place} : {_pointer(ELEMENT_TYPES[dtype])}"
        return Expr(self.out, self.out.op(text, dtype, 1))

    def compare_and_swap(self, place: str, expected: Expr, new: Expr) -> Expr:
        operands = f"{place}, {new}, {expected} : {_pointer(new.type)}"
        return new.emit(f"spirv.AtomicCompareExchange <{self._scope}> <None> <None> {operands}")

    def modify(self, function: str, place: str, x: Expr) -> Expr:
        sign = "S" if x.dtype.is_signed else "U"
        name = {"add": "IAdd", "maximum": f"{sign}Max", "minimum": f"{sign}Min"}.get(
            function, function.title()
        )
        return x.emit(f"spirv.Atomic{name} <{self._scope}> <None> {place}, {x} : {_pointer(x.type)}")


def _pointer(pointee: str) -> str:
    return f"!spirv.ptr<{pointee}, StorageBuffer>"
