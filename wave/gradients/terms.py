"""Values with Python's operators, in which the derivatives of elementwise functions are written."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..ir.core import Op
from ..ir.dtypes import DType
from ..ops.elementwise import elementwise
from ..ops.leaves import Constant, constant
from ..tracing.scalar_expressions import apply_to_numbers


def _operator(function: str) -> Callable[..., Term]:
    return lambda term, *others: Term.call(term, function, *others)


def _reflected(function: str) -> Callable[..., Term]:
    return lambda term, number: Term.call(Term.like(term, number, term.op.dtype), function, term)


class Term:
    """An op of the program that is being built. Numbers take the dtype of the term that they meet."""

    def __init__(self, add: Callable[[Op], Op], op: Op, condition: Op | None = None) -> None:
        self.add, self.op, self.condition = add, op, condition

    def like(self, value: Any, dtype: DType) -> Term:
        return value if isinstance(value, Term) else Term(self.add, self.add(constant(value, dtype)))

    def call(self, function: str, *others: Any) -> Term:
        """Constants are folded, so that the derivative of `x**2` has the exponent 1."""
        dtype = next((x.op.dtype for x in others if isinstance(x, Term)), self.op.dtype)
        op: Op = elementwise(function, self.op, *(self.like(x, dtype).op for x in others))
        numbers = [x.value for x in op.operands if isinstance(x, Constant)]
        if len(numbers) == len(op.operands):
            op = constant(apply_to_numbers(op, numbers), op.dtype)
        return Term(self.add, self.add(op))

    def where(self, chosen: Any, otherwise: Any) -> Term:
        return self.call("where", chosen, otherwise)

    def only_where(self, condition: Term) -> Term:
        """A gradient that does not exist where the condition fails. Unlike a zero, it absorbs a NaN."""
        return Term(self.add, self.op, condition.op)

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __floordiv__, __neg__, __and__, __or__ = map(_operator, ("floordiv", "neg", "and", "or"))
    __lt__, __le__, __gt__, __ge__, __invert__ = map(_operator, ("lt", "le", "gt", "ge", "invert"))
    __rsub__, __rtruediv__ = map(_reflected, ("sub", "div"))

    def __eq__(self, other: object) -> Term:  # type: ignore[override]
        return self.call("eq", other)
