"""Watches what a kernel's trace may depend on, so that a stale version is never served."""

from __future__ import annotations

import contextlib
import dis
import functools
import sysconfig
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ..errors import is_ours

_MISSING = object()
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LIBRARIES = {__name__.partition(".")[0], "torch", "sympy", "numpy", "builtins"}


class Dependencies:
    """The globals and closure cells that some functions and their helpers name, as they are now.

    It also sees the items of a list, set or dict there, and the attributes that the code names on
    a module or another object. It sees nothing deeper.
    """

    def __init__(self, *roots: object) -> None:
        self._entries: list[tuple[Mapping[str, Any], str, object]] = []
        self._cells: list[tuple[CellType, object]] = []
        self._containers: list[tuple[Any, list[object]]] = []
        self._seen: set[object] = set()
        for root in roots:
            self._watch(root, frozenset())

    def changed(self) -> bool:
        for namespace, name, value in self._entries:
            now = namespace.get(name, _MISSING)
            if now is not value and not _same(now, value):
                return True
        for cell, value in self._cells:
            now = _contents(cell)
            if now is not value and not _same(now, value):
                return True
        for container, items in self._containers:
            current = _items(container)
            if len(current) != len(items) or not all(map(_same, current, items)):
                return True
        return False

    def _watch(self, value: object, attributes: frozenset[str]) -> None:
        """`attributes` are those that the code which names `value` loads from anything."""
        key = id(value) if isinstance(value, FunctionType) else (id(value), attributes)
        if key in self._seen:
            return
        self._seen.add(key)
        if isinstance(value, FunctionType):
            self._watch_function(value)
        elif isinstance(value, MethodType):
            self._watch(value.__func__, attributes)
            self._watch(value.__self__, _names(getattr(value.__func__, "__code__", None), "ATTR"))
        elif isinstance(value, functools.partial):
            self._watch((value.func, *value.args, *value.keywords.values()), attributes)
        elif isinstance(value, list | set | dict | tuple):
            if not isinstance(value, tuple):
                self._containers.append((value, _items(value)))
            for item in filter(callable, _items(value)):
                self._watch(item, attributes)
        elif hasattr(value, "__dict__") and not _is_library(value):
            self._watch_attributes(value, attributes)

    def _watch_function(self, function: FunctionType) -> None:
        code = function.__code__
        attributes = _names(code, "ATTR")
        if is_ours(code.co_filename):
            return
        for cell in function.__closure__ or ():
            self._cells.append((cell, _contents(cell)))
            self._watch(_contents(cell), attributes)
        if _is_library(function):
            return
        for name in _names(code, "GLOBAL"):
            self._watch_entry(function.__globals__, name, attributes)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._watch(default, attributes)

    def _watch_attributes(self, owner: object, attributes: frozenset[str]) -> None:
        classes = (
            ()
            if isinstance(owner, ModuleType)
            else (owner if isinstance(owner, type) else type(owner)).__mro__
        )
        namespaces = [
            vars(holder) for holder in (owner, *classes) if holder is owner or not _is_library(holder)
        ]
        for namespace in namespaces:
            for name in (*attributes, "__call__", "__wrapped__"):
                if any(name in other for other in namespaces):
                    self._watch_entry(namespace, name, attributes)
                    method = namespace.get(name)
                    if classes and isinstance(method, FunctionType):
                        self._watch(owner, _names(method.__code__, "ATTR"))

    def _watch_entry(self, namespace: Mapping[str, Any], name: str, attributes: frozenset[str]) -> None:
        value = namespace.get(name, _MISSING)
        self._entries.append((namespace, name, value))
        self._watch(
            getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value,
            attributes,
        )


def _is_library(value: object) -> bool:
    """Wave's, PyTorch's or Python's own, which do not change under a kernel."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES | {"math"}
    if isinstance(value, FunctionType):
        file = value.__code__.co_filename
        standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
        return standard or str(value.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES
    return (value if isinstance(value, type) else type(value)).__module__.partition(".")[0] in _LIBRARIES


def _names(code: CodeType | None, kind: str) -> frozenset[str]:
    """The globals or the attributes that the code, or code nested in it, loads."""
    opnames = ("LOAD_GLOBAL", "LOAD_NAME") if kind == "GLOBAL" else ("LOAD_ATTR", "LOAD_METHOD")
    return frozenset(step.argval for step in _instructions(code) if step.opname in opnames)


def _instructions(code: CodeType | None) -> Iterator[dis.Instruction]:
    if code is not None:
        yield from dis.get_instructions(code)
        for nested in code.co_consts:
            if isinstance(nested, CodeType):
                yield from _instructions(nested)


def _contents(cell: CellType) -> object:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _MISSING


def _items(container: Any) -> list[object]:
    return [*container.keys(), *container.values()] if isinstance(container, dict) else list(container)


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b))
