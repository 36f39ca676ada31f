"""Operators on SSA values, so that a lowering reads as the formula it emits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, cast

from ...ir.dtypes import DType, Number, i1
from ..mlir import Value, Writer, type_of

Step = TypeVar("Step", bound=Callable[..., Any])


def overridable(default: Step) -> Step:
    """Marks a step, taking an `Expr` first, that a target may replace through its writer's `overrides`."""

    @wraps(default)
    def step(x: Expr, *others: Any) -> Any:
        overrides = x.out.overrides
        return overrides.get((step, x.dtype), overrides.get(step, default))(x, *others)

    return cast(Step, step)


def _arithmetic(stem: str) -> Callable[[Expr, Operand], Expr]:
    def operator(a: Expr, b: Operand) -> Expr:
        if a.dtype.is_floating_point:
            return rounded_as_written(a, stem, a.like(b))
        return narrowed(a.apply(f"arith.{stem}i", b))

    return operator


def _binary(op: str) -> Callable[[Expr, Operand], Expr]:
    return lambda a, b: a.apply(op, b)


def _comparison(of_floats: str, of_signed: str, of_unsigned: str) -> Callable[[Expr, Operand], Expr]:
    """The arguments are MLIR's predicates."""
    return lambda a, b: a.compare(
        of_floats if a.dtype.is_floating_point else of_signed if a.dtype.is_signed else of_unsigned, b
    )


@dataclass(frozen=True, slots=True)
class Expr:
    """A value and the writer that ops on it go to. A Python number takes the type of what it meets.

    Each operator is one machine operation with no fast-math flags, so rounding happens as written.
    """

    out: Writer
    value: Value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def width(self) -> int:
        return self.value.width

    @property
    def type(self) -> str:
        return self.value.type

    def __str__(self) -> str:
        return self.value.name

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no value until the kernel runs: use `where`")

    def emit(self, text: str, dtype: DType | None = None) -> Expr:
        """An op whose result is as wide as this value, and by default of its dtype."""
        return Expr(self.out, self.out.op(text, dtype or self.dtype, self.width))

    def like(self, other: Operand) -> Expr:
        if isinstance(other, Expr):
            return other
        return Expr(self.out, self.out.constant(other, self.dtype, self.width))

    def apply(self, op: str, *others: Operand, flags: str = "") -> Expr:
        """An op whose operands and result all have this value's type."""
        operands = ", ".join(str(self.like(x)) for x in (self, *others))
        return self.emit(f"{op} {operands}{flags} : {self.type}")

    def call(self, op: str, *others: Expr) -> Expr:
        """As `apply`, for an op that is written like a function."""
        operands, types = ", ".join(map(str, (self, *others))), ", ".join(x.type for x in (self, *others))
        return self.emit(f"{op}({operands}) : ({types}) -> {self.type}")

    def convert(self, op: str, dtype: DType, flags: str = "") -> Expr:
        return self.emit(f"{op} {self}{flags} : {self.type} to {type_of(dtype, self.width)}", dtype)

    def bitcast(self, dtype: DType) -> Expr:
        return Expr(self.out, self.out.reinterpret(self.value, dtype))

    __add__, __sub__, __mul__ = _arithmetic("add"), _arithmetic("sub"), _arithmetic("mul")
    __truediv__ = _binary("arith.divf")
    __and__, __or__, __xor__ = _binary("arith.andi"), _binary("arith.ori"), _binary("arith.xori")
    __lshift__ = _binary("arith.shli")
    __rshift__ = _binary("arith.shrui")  # shifts zeros in, whatever the sign
    __lt__, __le__ = _comparison("olt", "slt", "ult"), _comparison("ole", "sle", "ule")
    __gt__, __ge__ = _comparison("ogt", "sgt", "ugt"), _comparison("oge", "sge", "uge")
    eq, ne = _comparison("oeq", "eq", "eq"), _comparison("une", "ne", "ne")

    def __rsub__(self, other: Number) -> Expr:
        return self.like(other) - self

    def __rtruediv__(self, other: Number) -> Expr:
        return self.like(other) / self

    def __neg__(self) -> Expr:
        return self.apply("arith.negf") if self.dtype.is_floating_point else 0 - self

    def __abs__(self) -> Expr:
        if self.dtype.is_floating_point:
            return self.apply("math.absf")
        # For CUDA, `math.absi` becomes a library function that is undefined for the least integer.
        return self.apply("arith.maxsi", -self) if self.dtype.is_signed else self

    def __invert__(self) -> Expr:
        return self ^ -1

    def compare(self, predicate: str, other: Operand) -> Expr:
        op = "arith.cmpf" if self.dtype.is_floating_point else "arith.cmpi"
        return self.emit(f"{op} {predicate}, {self}, {self.like(other)} : {self.type}", i1)

    def is_nan(self) -> Expr:
        return self.compare("uno", self)


Operand = Expr | Number


@overridable
def rounded_as_written(a: Expr, stem: str, b: Expr) -> Expr:
    """A float `add`, `sub` or `mul` that may be neither fused nor reordered.

    IREE marks each plain one as fusable for a CPU. LLVM simplifies these to plain ones only after that.
    """
    if stem == "mul":
        return float_fma(a, b, a.like(-0.0))
    return float_fma(b, a.like(1 if stem == "add" else -1), a)


@overridable
def narrowed(x: Expr) -> Expr:
    """An integer that may just have wrapped around. A machine with wider registers must drop the rest."""
    return x


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    """At least one of the two alternatives must be an `Expr`, to give the type."""
    typed = next(x for x in (chosen, otherwise) if isinstance(x, Expr))
    operands = f"{condition}, {typed.like(chosen)}, {typed.like(otherwise)}"
    return typed.emit(f"arith.select {operands} : {condition.type}, {typed.type}")


def fma(a: Expr, b: Operand, c: Operand) -> Expr:
    """`a * b + c`, fused only where the target can, so no formula may count on the single rounding."""
    if not a.dtype.is_floating_point:
        return a * b + c
    return float_fma(a, a.like(b), a.like(c))


@overridable
def float_fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return a.call("llvm.intr.fmuladd", b, c)
