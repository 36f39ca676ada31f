"""Stops `if N == 5:`, `if N % 2:` and `where(M == N, ...)` from silently taking one branch.

To sympy, `==` compares structure and every expression is true. Only while a kernel's function runs,
and only for comparisons written in the user's own code, sizes behave as they do for `N > 5`.
"""

from __future__ import annotations

import dis
import numbers
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod, total_ordering
from types import FrameType
from typing import Any, NoReturn

import sympy
from sympy.core.relational import Relational
from sympy.logic.boolalg import Boolean, BooleanFunction

from ..errors import Location, WaveError, is_ours, user_location
from .session import is_tracing

_lock = threading.Lock()
_running = 0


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


def _user_asks_about_size(expression: Any) -> bool:
    caller = sys._getframe(2)
    module = str(caller.f_globals.get("__name__"))
    in_library = is_ours(caller.f_code.co_filename) or module.startswith("sympy.")
    return is_tracing() and not in_library and bool(expression.free_symbols)


def _is_spelled_by_names(frame: FrameType, a: Any, b: Any) -> bool:
    """Whether the frame is at `M == N` for the symbols M and N. Nobody asks if those are one dimension."""
    steps = [x for x in dis.get_instructions(frame.f_code) if x.offset <= frame.f_lasti]
    *earlier, last = (x for x in steps if x.opname not in ("EXTENDED_ARG", "SWAP", "COPY"))
    loads = (x.argval if x.opname.startswith("LOAD") else None for x in earlier[-2:])
    names = [name for load in loads for name in (load if isinstance(load, tuple) else [load])]
    return last.opname == "COMPARE_OP" and names[-2:] == [a.name, b.name]


def _comparison(original: Callable[[Any, Any], Any], relation: Any) -> Callable[[Any, Any], Any]:
    def compare(self: Any, other: Any) -> Any:
        if not isinstance(other, numbers.Real | sympy.Expr) or not _user_asks_about_size(self):
            return original(self, other)
        if self.is_Symbol and isinstance(other, sympy.Symbol):
            if self.name == other.name:
                return original(self, other)
            if not _is_spelled_by_names(sys._getframe(1), self, other):
                return SameDimension(original(self, other), (self, other), user_location())
        return relation(self, other, evaluate=False)

    return compare


def _comparison_of_conditions(original: Callable[[Any, Any], Any], differ: bool) -> Callable[[Any, Any], Any]:
    def compare(self: Any, other: Any) -> Any:
        is_condition = isinstance(other, bool | Boolean) and not isinstance(other, sympy.Expr)
        if is_condition and _user_asks_about_size(self):
            return sympy.Xor(self, other, not differ)
        return original(self, other)

    return compare


def _truth(self: Any) -> bool:
    return bool(sympy.Ne(self, 0, evaluate=False)) if _user_asks_about_size(self) else True


def _truth_of_conditions(self: Any) -> bool:
    """The truth of `And`, `Or` and their like. In the user's code, `bool` raises for each comparison."""
    return all(map(bool, self.atoms(Relational))) if _user_asks_about_size(self) else True


_GUARDS = {
    (sympy.Expr, "__eq__"): _comparison(sympy.Expr.__eq__, sympy.Eq),
    (sympy.Expr, "__ne__"): _comparison(sympy.Expr.__ne__, sympy.Ne),
    (sympy.Expr, "__bool__"): _truth,
    (BooleanFunction, "__bool__"): _truth_of_conditions,
    **{
        (kind, name): _comparison_of_conditions(getattr(kind, name), differ=name == "__ne__")
        for kind in (Relational, BooleanFunction)
        for name in ("__eq__", "__ne__")
    },
}
_ORIGINALS = {(kind, name): vars(kind).get(name) for kind, name in _GUARDS}


@contextmanager
def guarded_sizes() -> Iterator[None]:
    global _running
    with _lock:
        _running += 1
        if _running == 1:
            for (kind, name), guard in _GUARDS.items():
                setattr(kind, name, guard)
    try:
        yield
    finally:
        with _lock:
            _running -= 1
            if _running == 0:
                for (kind, name), original in _ORIGINALS.items():
                    delattr(kind, name) if original is None else setattr(kind, name, original)
