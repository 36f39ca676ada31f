"""Stops `if N == 5:` and `if N % 2:` from silently taking one branch.

To sympy, `==` compares structure and every expression is true. Only while a kernel's function runs,
and only for comparisons written in the user's own code, sizes behave as they do for `N > 5`.
"""

from __future__ import annotations

import numbers
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sympy

from ..errors import is_ours
from .session import is_tracing

_ORIGINALS = {name: vars(sympy.Expr).get(name) for name in ("__eq__", "__ne__", "__bool__")}
_lock = threading.Lock()
_running = 0


def _user_asks_about_size(expression: Any) -> bool:
    caller = sys._getframe(2)
    in_library = is_ours(caller.f_code.co_filename) or str(caller.f_globals.get("__name__")).startswith(
        "sympy."
    )
    return is_tracing() and not in_library and bool(expression.free_symbols)


def _comparison(original: Callable[[Any, Any], Any], relation: Any) -> Callable[[Any, Any], Any]:
    def compare(self: Any, other: Any) -> Any:
        # Between two bare symbols, `==` still asks whether they are the same dimension.
        of_sizes = isinstance(other, numbers.Real | sympy.Expr) and not (
            self.is_Symbol and isinstance(other, sympy.Symbol)
        )
        if of_sizes and _user_asks_about_size(self):
            return relation(self, other, evaluate=False)
        return original(self, other)

    return compare


def _truth(self: Any) -> bool:
    return bool(sympy.Ne(self, 0, evaluate=False)) if _user_asks_about_size(self) else True


_GUARDS = {
    "__eq__": _comparison(sympy.Expr.__eq__, sympy.Eq),
    "__ne__": _comparison(sympy.Expr.__ne__, sympy.Ne),
    "__bool__": _truth,
}


@contextmanager
def guarded_sizes() -> Iterator[None]:
    global _running
    with _lock:
        _running += 1
        if _running == 1:
            for name, guard in _GUARDS.items():
                setattr(sympy.Expr, name, guard)
    try:
        yield
    finally:
        with _lock:
            _running -= 1
            for name, original in _ORIGINALS.items() if _running == 0 else ():
                delattr(sympy.Expr, name) if original is None else setattr(sympy.Expr, name, original)
