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
        if type_of(dtype, self.width) == self.type:
            return Expr(self.out, Value(self.value.name, dtype, self.width))
        return self.convert("arith.bitcast", dtype)

    def _arithmetic(self, stem: str, other: Operand) -> Expr:
        if self.dtype.is_floating_point:
            return rounded_as_written(self, stem, self.like(other))
        return self.apply(f"arith.{stem}i", other)

    def __add__(self, other: Operand) -> Expr:
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Operand) -> Expr:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Operand) -> Expr:
        return self.apply("arith.divf", other)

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

    def __and__(self, other: Operand) -> Expr:
        return self.apply("arith.andi", other)

    def __or__(self, other: Operand) -> Expr:
        return self.apply("arith.ori", other)

    def __xor__(self, other: Operand) -> Expr:
        return self.apply("arith.xori", other)

    def __invert__(self) -> Expr:
        return self ^ -1

    def __lshift__(self, count: Operand) -> Expr:
        return self.apply("arith.shli", count)

    def __rshift__(self, count: Operand) -> Expr:
        """Shifts zeros in, whatever the sign."""
        return self.apply("arith.shrui", count)

    def compare(self, predicate: str, other: Operand) -> Expr:
        op = "arith.cmpf" if self.dtype.is_floating_point else "arith.cmpi"
        return self.emit(f"{op} {predicate}, {self}, {self.like(other)} : {self.type}", i1)

    def _order(self, relation: str, other: Operand) -> Expr:
        kind = "o" if self.dtype.is_floating_point else "s" if self.dtype.is_signed else "u"
        return self.compare(kind + relation, other)

    def __lt__(self, other: Operand) -> Expr:
        return self._order("lt", other)

    def __le__(self, other: Operand) -> Expr:
        return self._order("le", other)

    def __gt__(self, other: Operand) -> Expr:
        return self._order("gt", other)

    def __ge__(self, other: Operand) -> Expr:
        return self._order("ge", other)

    def eq(self, other: Operand) -> Expr:
        return self.compare("oeq" if self.dtype.is_floating_point else "eq", other)

    def ne(self, other: Operand) -> Expr:
        return self.compare("une" if self.dtype.is_floating_point else "ne", other)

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
