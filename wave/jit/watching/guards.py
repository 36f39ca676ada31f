"""Facts about Python objects and tensors, noted before a trace and checked at each later call."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Collection, Sized
from functools import cached_property
from itertools import chain
from operator import getitem, is_
from types import BuiltinMethodType, MethodType
from typing import Any

import torch

from ...elements import byte_span
from ..constexprs import float_bits


class Guards:
    def __init__(self) -> None:
        self.are_complete = True
        """False if the trace may depend on something that has no guard. Then only a new trace can tell."""
        self._lookups: dict[object, tuple[Callable[[Any, Any], object], object, object, object]] = {}
        self._collections: list[Collection[object]] = []
        self._items: list[object] = []
        self._sized: list[Sized] = []
        self._lengths: list[int] = []
        self._results: list[tuple[Callable[[], object], object]] = []

    def __len__(self) -> int:
        return len(self._lookups) + len(self._lengths) + len(self._items) + len(self._results)

    def look_up(self, getter: Callable[[Any, Any], Any], owner: object, key: object) -> Any:
        """Gives `getter(owner, key)`, which must stay the same object."""
        value = getter(owner, key)
        if type(value) in (MethodType, BuiltinMethodType) and getter(owner, key) is not value:
            self.keep_equal(lambda: getter(owner, key))  # a method is bound anew each time
        else:
            self._lookups[getter, id(owner), key] = getter, owner, key, value
        return value

    def lookups(self) -> list[tuple[object, object, object]]:
        """The getter, owner and key of each guarded lookup."""
        return [lookup[:3] for lookup in self._lookups.values()]

    def keep_items(self, collection: Collection[object]) -> None:
        self.keep_length(collection)
        if collection:
            self._collections.append(collection)
            self._items += collection

    def keep_length(self, collection: Sized) -> None:
        self._sized.append(collection)
        self._lengths.append(len(collection))

    def keep_equal(self, compute: Callable[[], object]) -> None:
        self._results.append((compute, compute()))

    def keep_metadata(self, tensor: torch.Tensor) -> None:
        """Guards all about a tensor but its elements."""
        storage = tensor.untyped_storage()
        self.keep_equal(
            lambda: (
                *(tensor.data_ptr(), storage.nbytes(), tensor.shape, tensor.stride()),
                *(tensor.dtype, tensor.requires_grad),
            )
        )

    def keep_elements(self, tensor: torch.Tensor) -> None:
        """Guards a CPU tensor's bytes. Its version counter misses `.data`, NumPy and fused optimizers."""
        if length := byte_span(tensor):
            storage, address = tensor.untyped_storage(), tensor.data_ptr()
            place = storage.data_ptr(), storage.nbytes()
            if address + length > sum(place):
                self.are_complete = False
                return
            memory: Any = (ctypes.c_char * length).from_address(address)
            before = bytes(memory)
            # Unlike `==`, `startswith` compares with any buffer as fast as memcmp.
            self.keep_equal(
                lambda: (storage.data_ptr(), storage.nbytes()) == place and before.startswith(memory)
            )

    def quick_check(self) -> Callable[[], bool]:
        """A function that is true only while the guards hold. Where it is false, `hold` decides."""
        has_only_lookups = self.are_complete and len(self) == len(self._lookups)
        return self._find_same_objects if has_only_lookups else self.hold

    def hold(self) -> bool:
        if not self.are_complete:
            return False
        try:
            if self._lookups and not (
                self._find_same_objects()
                or all(_same(get(owner, key), value) for get, owner, key, value in self._lookups.values())
            ):
                return False
            if self._lengths and [*map(len, self._sized)] != self._lengths:
                return False
            if self._items and not (
                all(map(is_, chain.from_iterable(self._collections), self._items))
                or all(map(_same, chain.from_iterable(self._collections), self._items))
            ):
                return False
            for compute, result in self._results:
                if compute() != result:
                    return False
        except Exception:  # it is gone; if the kernel still needs it, the new trace says so
            return False
        return True

    @cached_property
    def _find_same_objects(self) -> Callable[[], bool]:
        """The lookups as one expression, which takes a quarter of a loop's time."""
        names: dict[str, Any] = {}
        terms = []
        for i, (getter, owner, key, value) in enumerate(self._lookups.values()):
            names |= {f"get{i}": getter, f"owner{i}": owner, f"key{i}": key, f"value{i}": value}
            spellings: dict[object, str] = {getattr: f"owner{i}.{key}", getitem: f"owner{i}[key{i}]"}
            terms.append(f"{spellings.get(getter, f'get{i}(owner{i}, key{i})')} is value{i}")
        condition = " and ".join(terms) or "True"
        exec(f"def find():\n try: return {condition}\n except Exception: return False", names)
        return names["find"]  # type: ignore[no-any-return]


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    return float_bits(a) == float_bits(b) if type(a) is float else type(a) in (int, str) and a == b
