"""Stops `if N == 5:`, `if N % 2:` and `where(M == N, ...)` from silently taking one branch.

To sympy, `==` compares structure and every expression is true. So `wave.symbols` makes symbols of a subclass,
and their operators give a `SizeExpression`. In the user's own code, while a kernel's function runs, both
behave as they do for `N > 5`. Everywhere else they are what sympy would make of them.
"""

from __future__ import annotations

import dis
import numbers
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partialmethod, total_ordering
from types import FrameType
from typing import Any, NoReturn

import sympy
from sympy.core.relational import Relational
from sympy.logic.boolalg import Boolean, BooleanFunction

from ..errors import Location, WaveError, is_ours, user_location
from .promotion import Traced
from .session import is_tracing


@total_ordering
class SameDimension:
    """What `a == b` or `a != b` gives for two different symbols that are held under other names.

    To Python it tells whether they are one dimension, as `dim in x.dims` needs. In a kernel's
    arithmetic it might as well be meant to compare their sizes, so there it is refused, and so is a
    count made of it. It is no `int`, which `2.0 * (a == b)` would take without asking.
    """

    def __init__(self, value: int, symbols: tuple[Any, Any], location: Location) -> None:
        self._value, self._symbols, self._location = value, symbols, location

    def refuse(self, *_: object) -> NoReturn:
        a, b = self._symbols
        raise WaveError(
            f"this comparison of {a} and {b} could mean their sizes, or whether they are one dimension",
            "For sizes, write a - b == 0. For dimensions, write bool(a == b).",
            self._location,
        )

    def _combine(self, other: object, function: Callable[[int, int], int]) -> SameDimension:
        if not isinstance(other, int | SameDimension):
            self.refuse()
        value = function(self._value, operator.index(other))
        return SameDimension(value, self._symbols, self._location)

    __add__ = __radd__ = partialmethod(_combine, function=operator.add)
    __and__ = __rand__ = partialmethod(_combine, function=operator.and_)
    __or__ = __ror__ = partialmethod(_combine, function=operator.or_)
    __xor__ = __rxor__ = partialmethod(_combine, function=operator.xor)
    __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = __invert__ = refuse
    __int__ = __float__ = refuse

    def __bool__(self) -> bool:
        return bool(self._value)

    def __index__(self) -> int:
        return int(self._value)

    def __eq__(self, other: object) -> bool:
        return self._value == other

    def __lt__(self, other: Any) -> Any:
        return self._value < other

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return repr(self._value)


class Symbolic:
    """The guarded operators of a symbol, or of an expression in symbols."""

    def __eq__(self, other: object) -> Any:
        return _compare(as_sympy(self), as_sympy(other), sys._getframe(1), differ=False)

    def __ne__(self, other: object) -> Any:
        return _compare(as_sympy(self), as_sympy(other), sys._getframe(1), differ=True)

    def __bool__(self) -> bool:
        expression = as_sympy(self)
        if not _is_users_kernel(sys._getframe(1)):
            return isinstance(self, Symbol) or bool(expression)
        return _truth(expression)


class Symbol(Symbolic, sympy.Symbol):  # type: ignore[misc]
    """What `wave.symbols` makes."""

    __hash__ = sympy.Symbol.__hash__


class SizeExpression(Symbolic):
    """Stands for a sympy expression, such as `N // 2` or `M > N`, and has its attributes."""

    def __init__(self, expression: Any) -> None:
        self._expression = expression

    def _sympy_(self) -> Any:
        """sympy's functions call this on an argument that is not their own."""
        return self._expression

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._expression, name)

    def __hash__(self) -> int:
        return hash(self._expression)

    def __index__(self) -> int:
        return operator.index(self._expression)

    def __repr__(self) -> str:
        return repr(self._expression)


@cache
def symbol(name: str) -> Any:
    """One object for each name, so that `dim is M` holds. sympy's own cache forgets old symbols."""
    return Symbol(name, integer=True, nonnegative=True)


def as_sympy(value: Any) -> Any:
    return value._sympy_() if isinstance(value, SizeExpression) else value


def _by_sympy(method: str, *operands: object) -> Any:
    """Calls sympy's own method of the first operand, with no guard."""
    first, *others = map(as_sympy, operands)
    function = getattr(sympy.Symbol if isinstance(first, Symbol) else type(first), method, None)
    is_registers_turn = any(isinstance(other, Traced) for other in others)
    return NotImplemented if function is None or is_registers_turn else function(first, *others)


def _guarded(value: Any) -> Any:
    """The user's form of what one of sympy's operators gave."""
    if isinstance(value, tuple):
        return tuple(map(_guarded, value))
    is_expression = isinstance(value, sympy.Basic) and value.free_symbols and not value.is_Symbol
    return SizeExpression(value) if is_expression else value


def _forward_to_sympy(name: str) -> None:
    def method(self: Symbolic, *others: object) -> Any:
        result = _by_sympy(name, self, *others)
        return result if _is_sympy(sys._getframe(1)) else _guarded(result)

    setattr(Symbolic, name, method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "and", "or", "xor"):
    _forward_to_sympy(f"__{_name}__")
    _forward_to_sympy(f"__r{_name}__")
for _name in ("lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "int", "float", "round"):
    _forward_to_sympy(f"__{_name}__")


def _compare(a: Any, b: Any, caller: FrameType, differ: bool) -> Any:
    """`a == b`, or `a != b` if `differ`, as the code in `caller` means it."""
    equal = _by_sympy("__eq__", a, b)
    structurally = equal if equal is NotImplemented else equal != differ
    if not _is_users_kernel(caller):
        return structurally
    if not isinstance(a, sympy.Expr):
        is_condition = isinstance(b, bool | Boolean) and not isinstance(b, sympy.Expr)
        return _guarded(sympy.Xor(a, b, not differ)) if is_condition else structurally
    if not isinstance(b, numbers.Real | sympy.Expr):
        return structurally
    if a.is_Symbol and isinstance(b, sympy.Symbol):
        if a.name == b.name:
            return structurally
        if not _is_spelled_by_names(caller, a, b):
            return SameDimension(structurally, (a, b), user_location())
    return _guarded((sympy.Ne if differ else sympy.Eq)(a, b, evaluate=False))


def _truth(expression: Any) -> bool:
    if isinstance(expression, sympy.Expr):
        expression = sympy.Ne(expression, 0, evaluate=False)
    return all(map(bool, expression.atoms(Relational)))  # each comparison refuses to give a truth value


def _is_sympy(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("sympy.")


def _is_users_kernel(frame: FrameType) -> bool:
    return is_tracing() and not (is_ours(frame.f_code.co_filename) or _is_sympy(frame))


def _is_spelled_by_names(frame: FrameType, a: Any, b: Any) -> bool:
    """Whether the frame is at `M == N` for the symbols M and N. Nobody asks if those are one dimension."""
    steps = [x for x in dis.get_instructions(frame.f_code) if x.offset <= frame.f_lasti]
    *earlier, last = (x for x in steps if x.opname not in ("EXTENDED_ARG", "SWAP", "COPY"))
    loads = (x.argval if x.opname.startswith("LOAD") else None for x in earlier[-2:])
    names = [name for load in loads for name in (load if isinstance(load, tuple) else [load])]
    return last.opname == "COMPARE_OP" and names[-2:] == [a.name, b.name]


def _borrowed_guard(kind: type, name: str) -> Callable[..., Any]:
    original = getattr(kind, name, lambda _: True)  # an expression has no `__bool__`

    def guard(self: Any, *others: object) -> Any:
        caller = sys._getframe(1)
        if not (_is_users_kernel(caller) and self.free_symbols):
            return original(self, *others)
        return _compare(self, as_sympy(*others), caller, name == "__ne__") if others else _truth(self)

    return guard


_BORROWED_GUARDS = {
    (kind, name): _borrowed_guard(kind, name)
    for kind in (sympy.Expr, Relational, BooleanFunction)
    for name in ("__eq__", "__ne__", "__bool__")
    if (kind, name) != (Relational, "__bool__")  # which already refuses
}


_ORIGINALS = {(kind, name): vars(kind).get(name) for kind, name in _BORROWED_GUARDS}
_lock, _borrowers = threading.Lock(), 0


@contextmanager
def guarding_sympys_own() -> Iterator[None]:
    """For the trace of a kernel that uses sympy itself, where `sympy.Max(M, N) == 10` would be False.

    Only sympy's classes can stop that, so they hold the guards for that long. Other code sees no difference.
    """
    global _borrowers
    with _lock:
        _borrowers += 1
        for (kind, name), guard in _BORROWED_GUARDS.items():
            setattr(kind, name, guard)
    try:
        yield
    finally:
        with _lock:
            _borrowers -= 1
            for (kind, name), original in _ORIGINALS.items() if _borrowers == 0 else ():
                delattr(kind, name) if original is None else setattr(kind, name, original)
