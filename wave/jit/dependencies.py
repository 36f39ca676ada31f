"""Watches what a kernel's trace may depend on, so that a stale version is never served."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import sympy
import torch

from ..errors import is_ours
from ..ir.layout import Dim
from ..tracing.memory import Memory, contents_of

_MISSING = object()
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LIBRARIES = {__name__.partition(".")[0], "torch", "sympy", "numpy", "math", "builtins"}

# Python and PyTorch look these up without the code naming them.
_IMPLICIT_ATTRIBUTES = (
    "__call__",
    "__init__",
    "__getitem__",
    "__getattr__",
    "__wrapped__",
    "forward",
    "_modules",
)


class Dependencies:
    """What some functions can reach by the names in their code, as it is now.

    From each function it follows globals, closure cells, defaults and imports; from each container,
    the items; from each tensor, its version; and from each other object, the attributes that any of
    the code found so far names.
    """

    def __init__(self, *roots: object) -> None:
        self._watched: list[tuple[Callable[[], object], object]] = []
        self._containers: list[tuple[Any, list[object]]] = []
        self._seen: dict[int, object] = {}
        self._attributes = set(_IMPLICIT_ATTRIBUTES)
        self._owners: list[tuple[object, set[str]]] = []
        """Each object with attributes, and those of them that have been looked up."""
        self._pending = list(roots)
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for owner, known in self._owners:
                for name in self._attributes - known:
                    self._watch_attribute(owner, name)
                known |= self._attributes

    def changed(self) -> bool:
        for fetch, value in self._watched:
            now = fetch()
            if now is not value and not _same(now, value):
                return True
        for container, items in self._containers:
            current = _items(container)
            if len(current) != len(items) or not all(map(_same, current, items)):
                return True
        return False

    def _watch(self, fetch: Callable[..., object], *arguments: object) -> None:
        value = fetch(*arguments)
        self._watched.append((functools.partial(fetch, *arguments), value))
        self._pending.append(value)

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._pending += value.__func__, value.__self__
        elif isinstance(value, staticmethod | classmethod):
            self._pending.append(value.__func__)
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif isinstance(value, functools.partial):
            self._pending += value.func, *value.args, *value.keywords.values()
        elif isinstance(value, list | set | dict | tuple):
            self._pending += _items(value)
            if not isinstance(value, tuple):
                self._containers.append((value, _items(value)))
        elif isinstance(value, torch.Tensor):
            self._watch(_stamp, value)
        elif not isinstance(value, sympy.Basic) and not _is_library(value):
            self._owners.append((value, set()))

    def _visit_function(self, function: FunctionType) -> None:
        if is_ours(function.__code__.co_filename):
            return
        for cell in function.__closure__ or ():
            self._watch(_contents, cell)
        if _is_library(function):
            return
        self._owners.append((function, set()))
        self._pending += *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        for opname, name in set(_names(function.__code__)):
            if opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._watch(function.__globals__.get, name, _MISSING)
            elif opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                self._attributes.add(name)
            elif opname == "IMPORT_NAME":
                self._pending += sys.modules.get(name), sys.modules.get(name.partition(".")[0])

    def _watch_attribute(self, owner: object, name: str) -> None:
        """It looks in dictionaries and slots, and so runs none of the user's code."""
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        holders = [owner, *(holder for holder in classes if holder is not owner and not _is_library(holder))]
        namespaces = [vars(holder) for holder in holders if hasattr(holder, "__dict__")]
        if any(name in namespace for namespace in namespaces):
            for namespace in namespaces:
                self._watch(namespace.get, name, _MISSING)
                if isinstance(namespace.get(name), MemberDescriptorType):
                    self._watch(getattr, owner, name, _MISSING)


def locate_constants(roots: Sequence[object], dim: Dim) -> None:
    """A kernel may need a constant's size before it first reads it, as a loop over it does."""
    for value in Dependencies(*roots)._seen.values():
        if isinstance(value, Memory) and dim in value._view.dims:
            value._locate()


def _is_library(value: object) -> bool:
    """A module, function or class of Wave's, PyTorch's or Python's own. Those do not change."""
    if isinstance(value, FunctionType):
        file = value.__code__.co_filename
        if file.startswith(_STANDARD_LIBRARY) and "-packages" not in file:
            return True
        module = value.__globals__.get("__name__")
    elif isinstance(value, type | ModuleType):
        module = value.__module__ if isinstance(value, type) else value.__name__
    else:
        return False
    return str(module).partition(".")[0] in _LIBRARIES


def _names(code: CodeType) -> Iterator[tuple[str, str]]:
    """Each instruction that names something, here or in nested code, with the name."""
    yield from (
        (step.opname, step.argval) for step in dis.get_instructions(code) if step.opcode in dis.hasname
    )
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            yield from _names(nested)


def _contents(cell: CellType) -> object:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _MISSING


def _stamp(tensor: torch.Tensor) -> object:
    """It changes with the contents. A tensor made in inference mode does not count its versions."""
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
        return None
    if tensor.is_inference():
        return hash((tensor.shape, contents_of(tensor)))
    return hash((tensor._version, tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape))


def _items(container: Any) -> list[object]:
    return [*container.keys(), *container.values()] if isinstance(container, dict) else list(container)


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b))
