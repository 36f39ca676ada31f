"""When two constexprs are the same: their types and their bits are, all the way down.

Python's `==` does not tell. It holds for 1, 1.0 and True, and for 0.0 and -0.0, yet each traces differently.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from types import BuiltinMethodType, MemberDescriptorType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any

import sympy
import torch

from ..errors import WaveError
from ..tracing.size_guard import Symbol

_EXACT = frozenset((type(None), bool, int, str, bytes, torch.dtype, torch.device))
"""Two equal values of one of these types cannot be told apart."""

_HEAP_TYPE = 1 << 9  # CPython's Py_TPFLAGS_HEAPTYPE
_MOST_DEPTH = 50  # deeper objects count by identity, so that `_key` stays within the recursion limit

float_bits = struct.Struct("d").pack


def constexpr_key(name: str, value: object) -> Hashable:
    if type(value) in _EXACT:
        return type(value), value
    if type(value) is tuple:
        return tuple, *[constexpr_key(name, item) for item in value]
    if isinstance(value, tuple | frozenset):
        items = [constexpr_key(name, item) for item in value]
        attributes = _key(getattr(value, "__dict__", None), ())
        return type(value), tuple(items) if isinstance(value, tuple) else frozenset(items), attributes
    if isinstance(value, torch.Tensor) or not _is_hashable(value):
        raise WaveError(
            f"constexpr `{name}` cannot be a {type(value).__name__}, whose contents may change",
            "Pass something hashable and immutable, such as a tuple.",
        )
    return _key(value, ())


def has_fixed_key(value: object) -> bool:
    """Whether this constexpr's key stays the same, whatever is done to the object."""
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(has_fixed_key, value))  # type: ignore[call-overload]
    return type(value) in _EXACT or type(value) is float or _is_unique(value)


@lru_cache(maxsize=256)
def is_written_in_python(cls: type) -> bool:
    """A class that is written in C may keep state that no attribute shows."""
    own = (x for x in vars(cls).values() if type(x) in (WrapperDescriptorType, type(str.join)))
    return bool(cls.__flags__ & _HEAP_TYPE) and not any(x.__objclass__ is cls for x in own)


@lru_cache(maxsize=256)
def slots_of(cls: type) -> tuple[str, ...]:
    namespaces = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return tuple(name for group in namespaces for name, x in group.items() if type(x) is MemberDescriptorType)


@lru_cache(maxsize=256)
def _has_only_attributes(cls: type) -> bool:
    return all(map(is_written_in_python, cls.__mro__[:-1]))


@dataclass(frozen=True, eq=False)
class _Identity:
    value: object

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def _key(value: Any, parents: tuple[int, ...]) -> Hashable:
    cls: Any = type(value)
    if cls in _EXACT or cls is Symbol:
        return cls, value
    if cls is float:
        return cls, float_bits(value)
    # What is inside such an object is not part of the key. The trace's dependencies watch it.
    if _is_unique(value) or id(value) in parents or len(parents) > _MOST_DEPTH:
        return _Identity(value)
    parts = _parts(value)
    if parts is None:
        return _Identity(value)
    parents += (id(value),)
    keys = [_key(part, parents) for part in parts]
    if cls in (MethodType, BuiltinMethodType):  # a tuned kernel pickles its keys, and these types cannot be
        return "method", *keys
    return cls, frozenset(keys) if cls in (set, frozenset) else tuple(keys)


def _is_unique(value: object) -> bool:
    """Whether no other object stands for the same thing."""
    cls: Any = type(value)
    if cls is BuiltinMethodType and isinstance(getattr(value, "__self__", None), ModuleType | None):
        return True
    return cls.__eq__ is object.__eq__ or issubclass(cls, (Enum, type, torch.Tensor))


def _parts(value: Any) -> list[Any] | None:
    """All that the value is made of, or None if that cannot be known."""
    cls: Any = type(value)
    if cls in (tuple, list, set, frozenset, deque):
        return [*value]
    if cls is dict:
        return [*value, *value.values()]
    if cls in (MethodType, BuiltinMethodType):
        return [getattr(value, "__func__", value.__name__), value.__self__]
    if cls is complex:
        return [value.real, value.imag]
    if isinstance(value, sympy.Basic):
        return [sympy.srepr(value)]
    attributes = getattr(value, "__dict__", {})
    parts = [*attributes, *attributes.values(), *[getattr(value, name, ...) for name in slots_of(cls)]]
    if _has_only_attributes(cls):
        return parts
    try:  # what a copy would be made from: the bytes of a NumPy scalar, the digits of a Decimal
        _, *recipe = value.__reduce_ex__(2)
    except Exception:
        return None
    return parts + [[*x] if isinstance(x, Iterator) else x for x in recipe]


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
