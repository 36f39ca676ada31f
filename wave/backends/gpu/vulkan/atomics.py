"""SPIR-V's atomic instructions, and the variables through which they reach a binding."""

from __future__ import annotations

from ....codegen.atomics import Atomics
from ....codegen.math.casts import cast
from ....codegen.math.expr import Expr
from ....codegen.mlir import ELEMENT_TYPES, Value, Writer
from ....ir.dtypes import DType, i32


class SpirvAtomics(Atomics):
    """MLIR has no compare-and-swap on a memref, so this declares the binding itself.

    Plain loads and stores come through it too: a driver may assume that IREE's variable is other memory.
    """

    def __init__(self, out: Writer, sizes: tuple[int, ...], binding: int) -> None:
        super().__init__(out, sizes)
        self._binding = binding
        self.variables: dict[str, str] = {}

    def place(self, dtype: DType, index: Expr) -> str:
        out, element = self.out, ELEMENT_TYPES[dtype]
        symbol = f"@binding{self._binding}_{element}"
        type = _pointer(f"!spirv.struct<(!spirv.rtarray<{element}, stride={dtype.itemsize}> [0])>")
        self.variables[symbol] = (
            f"spirv.GlobalVariable {symbol} bind(0, {self._binding}) {{aliased}} : {type}"
        )
        # AccessChain rejects an arith.constant here.
        indices = f"{out.op('spirv.Constant 0 : i32', i32, 1)}, {cast(index, i32)}"
        array, name = out.name(), out.name()
        out.line(f"{array} = spirv.mlir.addressof {symbol} : {type}")
        out.line(f"{name} = spirv.AccessChain {array}[{indices}] : {type}, i32, i32 -> {_pointer(element)}")
        return name

    def read(self, out: Writer, offset: Value, dtype: DType) -> Value:
        place = self.place(dtype, Expr(out, offset))
        return out.op(f'spirv.Load "StorageBuffer" {place} : {ELEMENT_TYPES[dtype]}', dtype, 1)

    def write(self, out: Writer, offset: Value, x: Value) -> None:
        out.line(f'spirv.Store "StorageBuffer" {self.place(x.dtype, Expr(out, offset))}, {x} : {x.type}')

    def load(self, place: str, dtype: DType) -> Expr:
        text = f"spirv.AtomicLoad <Device> <None> {place} : {_pointer(ELEMENT_TYPES[dtype])}"
        return Expr(self.out, self.out.op(text, dtype, 1))

    def compare_and_swap(self, place: str, expected: Expr, new: Expr) -> Expr:
        operands = f"{place}, {new}, {expected} : {_pointer(new.type)}"
        return new.emit(f"spirv.AtomicCompareExchange <Device> <None> <None> {operands}")

    def modify(self, function: str, place: str, x: Expr) -> Expr:
        name = "IAdd" if function == "add" else ("S" if x.dtype.is_signed else "U") + function[:3].title()
        return x.emit(f"spirv.Atomic{name} <Device> <None> {place}, {x} : {_pointer(x.type)}")


def _pointer(pointee: str) -> str:
    return f"!spirv.ptr<{pointee}, StorageBuffer>"
