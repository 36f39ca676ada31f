"""Strings that stand for kernels and other objects in PyTorch's graphs."""

from __future__ import annotations

import uuid
from typing import Any
from weakref import WeakValueDictionary

from ..errors import WaveError

_named: WeakValueDictionary[str, Any] = WeakValueDictionary()

# Nothing tells when a graph is gone, so what one refers to is kept.
_referred: dict[str, Any] = {}
_references: dict[int, str] = {}


def offer_name(kernel: object, name: str) -> None:
    """Another process that defines the kernel finds it by this name. The first to ask for one has it."""
    if "<" not in name:
        _named.setdefault(name, kernel)


def refer_to(value: Any) -> str:
    if id(value) not in _references:
        name = next((name for name, kernel in list(_named.items()) if kernel is value), None)
        name = name or f"{getattr(value, '__name__', type(value).__name__)} {uuid.uuid4().hex}"
        _referred[name] = value
        _references[id(value)] = name
    return _references[id(value)]


def resolve(reference: str) -> Any:
    if reference not in _referred and reference not in _named:
        raise WaveError(
            f"this graph uses `{reference.partition(' ')[0]}`, which this process has not defined",
            "Import the module that defines it. Only a kernel at the top level of a module, "
            "with plain values as its constexprs, can be found from another process.",
        )
    return _referred[reference] if reference in _referred else _named[reference]
