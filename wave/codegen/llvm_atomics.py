"""LLVM's atomic instructions, for the CPU, ROCm and CUDA."""

from __future__ import annotations

from typing import NamedTuple

from ..ir.dtypes import DType, f32, f64
from .atomics import Atomics
from .math.expr import Expr
from .mlir import ELEMENT_TYPES, Writer


class Spelling(NamedTuple):
    pointer: str = "!llvm.ptr"
    scope: str = ""
    hints: str = ""
    """Attributes that let the back end choose the hardware's instruction."""


class LlvmAtomics(Atomics):
    def __init__(self, out: Writer, sizes: tuple[int, ...], base: str, spelling: Spelling) -> None:
        super().__init__(out, sizes)
        self._base, self._pointer, self._hints = base, spelling.pointer, spelling.hints
        self._relaxed = f'syncscope("{spelling.scope}") monotonic' if spelling.scope else "monotonic"

    def place(self, dtype: DType, index: Expr) -> str:
        name, types = self.out.name(), f"({self._pointer}, i64) -> {self._pointer}, {ELEMENT_TYPES[dtype]}"
        self.out.line(f"{name} = llvm.getelementptr {self._base}[{index}] : {types}")
        return name

    def load(self, place: str, dtype: DType) -> Expr:
        text = f"llvm.load {place} atomic {self._relaxed} <alignment = {dtype.itemsize}>"
        return Expr(self.out, self.out.op(f"{text} : {self._pointer} -> {ELEMENT_TYPES[dtype]}", dtype, 1))

    def compare_and_swap(self, place: str, expected: Expr, new: Expr) -> Expr:
        pair = new.emit(
            f"llvm.cmpxchg {place}, {expected}, {new} {self._relaxed} monotonic : {self._pointer}, {new.type}"
        )
        return new.emit(f"llvm.extractvalue {pair}[0] : !llvm.struct<({new.type}, i1)>")

    def modify(self, function: str, place: str, x: Expr) -> Expr:
        if function == "add":
            # A GPU's own f32 add may flush subnormals, as the language allows.
            name = "ignore_denormal_mode fadd" if x.dtype.is_floating_point else "add"
        elif function in ("maximum", "minimum"):
            name = function[:3] if x.dtype.is_signed else f"u{function[:3]}"
        else:
            name = "xchg" if function == "exchange" else f"_{function}"
        options = f"{self._relaxed} {self._hints}".rstrip()
        return x.emit(f"llvm.atomicrmw {name} {place}, {x} {options} : {self._pointer}, {x.type}")

    def has_instruction(self, function: str, dtype: DType) -> bool:
        """Where the hardware has no float add, LLVM makes the loop."""
        return super().has_instruction(function, dtype) or (function == "add" and dtype in (f32, f64))
