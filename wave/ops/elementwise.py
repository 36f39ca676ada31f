"""Ops that work element by element and broadcast by name."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from ..ir.core import Op, Type, union
from ..ir.dtypes import DType, Number, i1
from ..ir.layout import Dim, Layout
from ..ir.operands import Operand
from . import philox
from .leaves import Constant, constant, constant_value


class Function(NamedTuple):
    reference: Callable[..., torch.Tensor]
    domain: Literal["any", "number", "integer", "bits", "float", "compare"]
    """`number` excludes i1, `bits` is integers and i1, and `float` turns integers into f32."""
    cost: int = 1
    """Roughly in instructions: it decides what is worth keeping rather than computing again."""
    derivative: Callable[..., Any] | None = None
    """From the result's gradient, the result and the operands, each a `Term`, to the operands' gradients.

    None for a function that is constant between its jumps, or that no trace has.
    """


def _dividing(divide: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """PyTorch raises on an integer zero divisor and traps on the least integer over -1."""

    def reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if a.is_floating_point():
            return divide(a, b)
        a, b = a.long(), b.long()
        return divide(torch.where(b == -1, -a, a), torch.where((b == 0) | (b == -1), 1, b))

    return reference


def _fma(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    """A product of f32 values is exact in f64."""
    return (a.double() * b.double() + c.double()).to(c.dtype) if c.is_floating_point() else a * b + c


def _pow_derivative(g: Any, y: Any, base: Any, exponent: Any) -> tuple[Any, Any]:
    """As in PyTorch, `x**0` and `0**y` are flat, although the formulas give NaN there."""
    of_base = (exponent == 0).where(0, g * (exponent * base.call("pow", exponent - 1)))
    return of_base, g * ((base == 0) & (exponent >= 0)).where(0, y * base.call("log"))


def _atan2_derivative(g: Any, _: Any, y: Any, x: Any) -> tuple[Any, Any]:
    squared = x * x + y * y
    scale = g * (squared == 0).where(0, 1 / squared)
    return scale * x, -scale * y


def _greater_derivative(g: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Equals share the gradient."""
    share = (a == b).where(g * 0.5, g)
    return (a < b).where(0, share), (b < a).where(0, share)


FUNCTIONS: dict[str, Function] = {
    "add": Function(torch.add, "any", 1, lambda g, y, a, b: (g, g)),
    "sub": Function(torch.sub, "number", 1, lambda g, y, a, b: (g, -g)),
    "mul": Function(torch.mul, "any", 1, lambda g, y, a, b: (g * b, g * a)),
    "fma": Function(_fma, "number", 1, lambda g, y, a, b, c: (g * b, g * a, g)),
    "div": Function(torch.div, "float", 6, lambda g, y, a, b: (g / b, -(g * y / b))),
    "floordiv": Function(_dividing(torch.floor_divide), "number", 20),
    "mod": Function(_dividing(torch.remainder), "number", 20, lambda g, y, a, b: (g, -g * (a // b))),
    "quotient": Function(torch.floor_divide, "integer", 20),  # of addresses, which are never negative
    "remainder": Function(torch.remainder, "integer", 20),
    "pow": Function(torch.pow, "number", 50, _pow_derivative),
    "atan2": Function(torch.atan2, "float", 35, _atan2_derivative),
    "neg": Function(torch.neg, "number", 1, lambda g, y, x: -g),
    "maximum": Function(torch.maximum, "any", 2, lambda g, y, a, b: _greater_derivative(g, a, b)),
    "minimum": Function(torch.minimum, "any", 2, lambda g, y, a, b: _greater_derivative(g, b, a)),
    "fmax": Function(torch.fmax, "float"),  # a maximum that passes over NaN
    "exp_of_nonpositive": Function(torch.exp, "float", 13),
    "native_exp2": Function(torch.exp2, "float", 4),  # a GPU's instruction, which flushes subnormals
    "where": Function(torch.where, "any", 1, lambda g, y, c, a, b: (None, g.only_where(c), g.only_where(~c))),
    "and": Function(torch.bitwise_and, "bits"),
    "or": Function(torch.bitwise_or, "bits"),
    "xor": Function(torch.bitwise_xor, "bits"),
    "invert": Function(torch.bitwise_not, "bits"),
    "shl": Function(torch.bitwise_left_shift, "integer"),
    "shr": Function(torch.bitwise_right_shift, "integer"),
    "philox": Function(philox.reference, "integer", 60),
    "lt": Function(torch.lt, "compare"),
    "le": Function(torch.le, "compare"),
    "gt": Function(torch.gt, "compare"),
    "ge": Function(torch.ge, "compare"),
    "eq": Function(torch.eq, "compare"),
    "ne": Function(torch.ne, "compare"),
}
"""`tracing/functions.py` adds those that users call by name."""

COMMUTATIVE = frozenset(["add", "mul", "maximum", "minimum", "fmax", "and", "or", "xor", "eq", "ne"])

_INTEGER_FOLDS: dict[str, Callable[[Any, Any], Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "maximum": max,
    "minimum": min,
    "and": operator.and_,
    "xor": operator.xor,
    "lt": operator.lt,
    "quotient": lambda a, b: a // (b or 1),
    "remainder": lambda a, b: a % (b or 1),
}
_INTEGER_IDENTITIES = {"add": 0, "mul": 1}


class Elementwise(Op):
    """The operands share one dtype, but for the condition of `where`."""

    function: str

    @property
    def derivative(self) -> Callable[..., Any] | None:
        return FUNCTIONS[self.function].derivative

    def simplify(self) -> Op:
        simpler = self._folded()
        if simpler.type == self.type:
            return simpler
        return Broadcast(self.type, (simpler,)) if simpler in self.operands else self

    def _folded(self) -> Op:
        if self.function == "where":
            condition = uniform_value(self.operands[0])
            return self if condition is None else self.operands[1 if condition else 2]
        if self.function == "and" and self.dtype == i1:
            # A true operand leaves the other, and a false one is the result.
            known = (
                (i, value) for i, value in enumerate(map(uniform_value, self.operands)) if value is not None
            )
            return next((self.operands[1 - i if value else i] for i, value in known), self)
        if self.operands[-1].dtype.is_floating_point:
            return self
        values = [constant_value(operand) for operand in self.operands]
        if self.function in ("floor", "ceil", "round", "trunc"):
            return self.operands[0]
        if self.function in _INTEGER_FOLDS and None not in values:
            return constant(_INTEGER_FOLDS[self.function](*values), self.dtype)
        identity = _INTEGER_IDENTITIES.get(self.function)
        if identity is not None and identity in values:
            return self.operands[1 - values.index(identity)]
        return self

    def verify(self) -> None:
        values = self.operands[self.function == "where" :]
        assert len({value.dtype for value in values}) == 1, f"{self.function} mixes dtypes"
        assert set(self.dims) == set(union(*(operand.dims for operand in self.operands)))


class Clamp(Elementwise):
    """The maximum or minimum of a value and a limit. At the limit, the value takes the whole gradient."""

    @property
    def derivative(self) -> Callable[..., Any]:
        if self.function == "maximum":
            return lambda g, y, x, least: ((x >= least).where(g, 0), (x < least).where(g, 0))
        return lambda g, y, x, most: ((x <= most).where(g, 0), (x > most).where(g, 0))


class Detach(Op):
    """Its source's value, through which no gradient flows. `canonicalize` removes it."""

    source = Operand()


class Cast(Op):
    source = Operand()

    def simplify(self) -> Op:
        if (source := self.source).dtype == self.dtype:
            return source
        if isinstance(source, Constant) and (self.dtype.is_floating_point or math.isfinite(source.value)):
            return constant(source.value, self.dtype)
        return self


class Bitcast(Op):
    """The same bits as another dtype of their size."""

    source = Operand()

    def simplify(self) -> Op:
        return self.source if self.source.dtype == self.dtype else self


class Broadcast(Op):
    """Gives a value more dimensions, or the same ones in another order."""

    source = Operand()

    def simplify(self) -> Op:
        if isinstance(source := self.source, Broadcast):
            return self.replace(operands=source.operands)
        return source if source.type == self.type else self

    def verify(self) -> None:
        assert set(self.source.dims) <= set(self.dims)


POINTWISE = (Elementwise, Cast, Bitcast, Broadcast, Detach)


def unbroadcast(op: Op) -> Op:
    return op.source if isinstance(op, Broadcast) else op


def uniform_value(op: Op) -> Number | None:
    """The value of a constant, broadcast or not; None for any other op."""
    return constant_value(unbroadcast(op))


def broadcast_dims(operands: Sequence[Op]) -> tuple[Dim, ...]:
    """The dimensions of the widest operand, the leftmost among equals, then the rest as they appear."""
    groups = [operand.dims for operand in operands]
    return union(max(groups, key=len), *groups)


def elementwise(function: str, *operands: Op) -> Elementwise:
    dtype = i1 if FUNCTIONS[function].domain == "compare" else operands[-1].dtype
    dims = broadcast_dims(operands)
    digits = {dim: digits for operand in operands for dim, digits in operand.type.layout.digits}
    layout = Layout(tuple((dim, digits[dim]) for dim in dims if digits))
    return Elementwise(Type(dims, dtype, layout), operands, function)


def cast(x: Op, dtype: DType) -> Cast:
    return Cast(x.type.as_dtype(dtype), (x,))


def bitcast(x: Op, dtype: DType) -> Bitcast:
    return Bitcast(x.type.as_dtype(dtype), (x,))


def broadcast(x: Op, dims: Sequence[Dim]) -> Broadcast:
    return Broadcast(Type(tuple(dims), x.dtype), (x,))


def pointwise_cost(op: Op) -> int:
    return FUNCTIONS[op.function].cost if isinstance(op, Elementwise) else int(isinstance(op, Cast))


def is_call(op: Op, *functions: str) -> bool:
    return isinstance(op, Elementwise) and op.function in functions
