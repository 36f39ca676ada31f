"""Address arithmetic that reads as Python: plain ints where known, IR ops where not."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.builder import Builder
from ..ir.core import Op
from ..ir.dtypes import i64
from .elementwise import elementwise
from .leaves import Constant, constant


@dataclass(frozen=True)
class Unknown:
    """An i64 scalar known only at run time. Division expects no negative operand."""

    builder: Builder
    op: Op

    def apply(self, function: str, a: Int, b: Int) -> Int:
        operands = (as_op(self.builder, a), as_op(self.builder, b))
        return as_int(self.builder, self.builder.add(elementwise(function, *operands)))

    def __add__(self, other: Int) -> Int:
        return self.apply("add", self, other)

    def __sub__(self, other: Int) -> Int:
        return self + -other if isinstance(other, int) else self.apply("sub", self, other)

    def __rsub__(self, other: int) -> Int:
        return self.apply("sub", other, self)

    def __mul__(self, other: Int) -> Int:
        return 0 if other == 0 else self.apply("mul", self, other)

    def __floordiv__(self, other: Int) -> Int:
        return self if other == 1 else self.apply("quotient", self, other)

    def __rfloordiv__(self, other: int) -> Int:
        return self.apply("quotient", other, self)

    def __mod__(self, other: Int) -> Int:
        return 0 if other == 1 else self.apply("remainder", self, other)

    def __rmod__(self, other: int) -> Int:
        return self.apply("remainder", other, self)

    def __and__(self, other: Int) -> Int:
        return self.apply("and", self, other)

    def __xor__(self, other: Int) -> Int:
        return self.apply("xor", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Int = int | Unknown


def as_int(builder: Builder, op: Op) -> Int:
    return int(op.value) if isinstance(op, Constant) else Unknown(builder, op)


def as_op(builder: Builder, value: Int) -> Op:
    return value.op if isinstance(value, Unknown) else builder.add(constant(value, i64))


def least(a: Int, b: Int) -> Int:
    if isinstance(a, Unknown):
        return a.apply("minimum", a, b)
    return b.apply("minimum", a, b) if isinstance(b, Unknown) else min(a, b)


def greatest(a: Int, b: Int) -> Int:
    if isinstance(a, Unknown):
        return a.apply("maximum", a, b)
    return b.apply("maximum", a, b) if isinstance(b, Unknown) else max(a, b)
