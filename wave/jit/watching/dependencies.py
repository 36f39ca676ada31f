"""Walks all that a kernel's function can reach, and puts a guard on each step.

While the guards hold, the function sees the same values, so it would trace the same. The walk never
guesses. Where it meets state that it cannot see, such as an iterator's, a file's or a clock's, it marks the
guards as incomplete. Each call then traces again, and compiles only if the trace differs.

It runs before the trace, so a function that changes what it reads breaks its own guards.
"""

from __future__ import annotations

import gc
import inspect
import logging
import os
import re
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, EnumType
from functools import cache, partial
from operator import contains, getitem
from typing import Any, NamedTuple

import numpy
import sympy
import torch

from ...elements import memory_key
from ...ir.layout import Dim
from ...torch_internals import MODULE_MEMBER_TABLES, global_forward_hooks, without_torch_function
from ...tracing.memory import ConstantMemory
from ...tracing.size_guard import Symbolic, guarding_sympys_own
from ..constexprs import is_written_in_python, slots_of
from ..environment import all_variables
from .bytecode import Path, Step, reach_of
from .guards import Guards
from .libraries import is_library, is_pure, is_pure_module, is_sympys, is_torch_op, is_waves, module_of
from .tensor_reads import TensorReads, torch_settings

# Beyond these, a new trace costs less than the walk or the comparison.
_MOST_GUARDS = 4000
_MOST_ARRAY_BYTES = 1 << 20
_MOST_GUARDS_IN_A_SEARCH = 50 * _MOST_GUARDS  # those are never checked, and a missed constant is an error

_MISSING = object()
_CACHE_LINKS = [x for x in gc.get_referents(cache(len)) if getattr(x, "__name__", "") == "_lru_list_elem"]
_DATA = (bool, int, float, complex, str, bytes, range, torch.Size, numpy.number, numpy.bool, Enum)
_IMMUTABLE = (
    *(type(None), type(...), type(NotImplemented), types.CodeType, types.GenericAlias, types.UnionType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(numpy.dtype, numpy.number, numpy.bool, sympy.Basic, Symbolic, re.Pattern, *_CACHE_LINKS),
)
_SYMPY_MEMBERS = frozenset(name for name in dir(sympy.Symbol) if name[0] != "_")
"""Through these, such as `subs`, a size of Wave's gives an expression of sympy's own."""
_FIELDS = (types.MemberDescriptorType, type(Path.name))
"""The descriptors of a name in `__slots__`, and of an item of a named tuple."""
_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_NUMPY_FUNCTION = type(numpy.sum)
_CACHED_FUNCTION = type(cache(len))

_WRAPPED: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    partial: ("func", "args", "keywords", "__dict__"),
    slice: ("start", "stop", "step"),
}
"""All that objects of these types hold."""

_SEEN_THROUGH = frozenset(
    {object, int, float, str, tuple, frozenset, types.SimpleNamespace} | {dict, OrderedDict, defaultdict}
)
"""The classes written in C of whose instances the walk sees everything."""

_LOGGING = {list: ("append",), logging.Logger: ("debug", "info", "warning", "error")}
"""Methods that only write, and tell the function nothing."""

_BOOKKEEPING = re.compile(
    r"__(annotations|builtins|dataclass_\w+|dict|doc|loader|module|orig_bases|parameters|spec|weakref)__|_abc_impl"
)
_ENUM_BOOKKEEPING = re.compile(r"_[a-z0-9]\w*[a-z]_|__(new|objclass|new_member)__")


class Changes(NamedTuple):
    """Changes to Python's objects and to tensors, such as those that `torch.compile` has put off."""

    parts: set[tuple[int, str | None]]
    """An object's `id`, with the name of an attribute, or with None for its items."""
    globals: set[str]
    tensors: list[torch.Tensor]


class Dependencies:
    def __init__(self, function: Callable[..., Any], constexprs: Mapping[str, Any]) -> None:
        self.guards = Guards()
        self._found_data = False
        self._constants: list[ConstantMemory] = []
        self._memories: set[int | None] = set()
        self._uses_torch = self._uses_sympy = self._has_parameters = False
        self._seen: dict[object, object] = {}
        self._pending: deque[Callable[[], None]] = deque()
        constexprs = {name: value for name, value in constexprs.items() if not _is_plain(value)}
        is_direct = "__wrapped__" not in vars(function) and "__signature__" not in vars(function)
        self._pending.append(partial(self._run_through, function, constexprs if is_direct else {}))
        self._reach(*(() if is_direct else constexprs.values()))
        self._walk(until=lambda: not self.guards.are_complete)
        if self._has_parameters:  # with gradients on, one is refused as a constant
            self.guards.keep_equal(torch.is_grad_enabled)

    @property
    def reads_data(self) -> bool:
        """Whether the function may read more from outside than code, dtypes and symbols."""
        return self._found_data or not self.guards.are_complete

    def is_outside(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is, or is a view of, a tensor that was there before the trace."""
        memory = memory_key(tensor)
        self._walk(until=lambda: memory in self._memories)
        return memory in self._memories

    def may_read(self, changes: Changes) -> bool:
        parts: set[tuple[int, object]] = set()
        for getter, owner, key in self.guards.lookups():
            if getter in (getitem, contains):
                parts.add((id(owner), None))
                if key in changes.globals:
                    return True
            else:
                parts.add((id(owner), key))
                # An attribute may be set by a write to the dictionary that holds it.
                own = getattr(owner, "__dict__", {})
                holders = own, *map(own.get, MODULE_MEMBER_TABLES)
                parts.update((id(holder), None) for holder in holders if holder and key in holder)
        return (
            not self.guards.are_complete
            or any(part in parts or part[0] in self._seen for part in changes.parts)
            or any(map(self.is_outside, changes.tensors))
        )

    def constants(self) -> list[ConstantMemory]:
        """The `wave.constant`s that were made outside the kernel."""
        self._walk(until=lambda: False, most_guards=_MOST_GUARDS_IN_A_SEARCH)
        return self._constants

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The context for the trace to run in, which guards what it reads of tensors."""
        with ExitStack() as stack:
            stack.enter_context(self.guarding_sizes())
            # With incomplete guards, all that is left to watch is whether a GPU's constant is written.
            has_gpu_tensors = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
            if self._uses_torch if self.guards.are_complete else has_gpu_tensors:
                self.guards.keep_equal(torch_settings)
                stack.enter_context(TensorReads(self.guards, self.is_outside).watching())
            yield

    def guarding_sizes(self) -> AbstractContextManager[None]:
        """sympy is left alone unless the function may use it."""
        return guarding_sympys_own() if self._uses_sympy or not self.guards.are_complete else nullcontext()

    def _walk(self, until: Callable[[], bool], most_guards: int = _MOST_GUARDS) -> None:
        """Visits pending values until `until()` holds. A later call goes on from there."""
        while self._pending and not until():
            if len(self.guards) > most_guards:
                self.guards.are_complete = False
                return
            try:
                self._pending.popleft()()
            except Exception:  # such as an empty cell or a missing key, perhaps in a branch that is not taken
                self.guards.are_complete = False

    def _reach(self, *values: object) -> None:
        """Queues values with which the code may do anything."""
        for value in values:
            self._uses_sympy |= is_sympys(value)
            is_fixed = type(value) in _DATA or issubclass(type(value), _IMMUTABLE)
            if not is_fixed and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._pending.append(partial(self._visit, value))

    def _visit(self, value: Any) -> None:
        cls = type(value)
        if cls is types.FunctionType:
            self._visit_function(value)
        elif cls in _WRAPPED:
            self._reach(*(getattr(value, name) for name in _WRAPPED[cls]))
        elif cls in (list, set, deque):
            self._visit_items(value)
        elif cls in (dict, OrderedDict) and not getattr(value, "__dict__", None):
            self._visit_items(value.keys(), value.values())
        elif cls in (tuple, frozenset):
            self._reach_data(value)
        elif cls is types.BuiltinFunctionType and not isinstance(value.__self__, types.ModuleType | None):
            self._reach(value.__self__)
        elif cls in (types.BuiltinFunctionType, _NUMPY_FUNCTION):
            self._require_pure(value)
        elif cls is _CACHED_FUNCTION:
            self._visit_cached(value)
        elif cls is types.MappingProxyType:
            self._reach(*gc.get_referents(value))
        elif cls is numpy.ufunc:
            self.guards.are_complete &= getattr(numpy, value.__name__, None) is value
        elif cls in _C_METHODS:
            self._reach(value.__objclass__)
        elif issubclass(cls, type):
            self._visit_class(value)
        elif cls is types.ModuleType:
            self._visit_module(value)
        elif issubclass(cls, torch.Tensor):
            self._visit_tensor(value)
        elif cls is numpy.ndarray:
            self._visit_array(value)
        elif cls is type(os.environ):
            self._found_data = True
            self.guards.keep_equal(all_variables)
        elif cls is ConstantMemory:
            self._constants.append(value)
            self._reach(value._tensor)
        elif issubclass(cls, Enum):
            self._reach(cls)
        elif cls not in _FIELDS:
            self._visit_instance(value)

    def _reach_data(self, values: Collection[object]) -> None:
        self._found_data |= any(issubclass(type(value), _DATA) for value in values)
        self._reach(*values)

    def _visit_items(self, *collections: Collection[object]) -> None:
        for collection in collections:
            if len(collection) > _MOST_GUARDS:
                self.guards.are_complete = False
            else:
                self.guards.keep_items(collection)
                self._reach_data(collection)

    def _require_pure(self, value: object) -> None:
        if is_torch_op(value):
            self._uses_torch = True
            if isinstance(value, type):  # a layer, whose call runs the hooks of all modules too
                self._reach(*global_forward_hooks())
        elif not is_pure(value):
            self.guards.are_complete = False

    def _visit_function(self, function: Any) -> None:
        if is_waves(function):
            return
        if function is os.getenv:
            self._reach(self.guards.look_up(getattr, os, "environ"))
        elif is_library(function):
            self._require_pure(function)
            self._reach(*(cell.cell_contents for cell in function.__closure__ or ()))  # it may be a wrapper
        else:
            self.guards.look_up(getattr, function, "__name__")
            self._visit_items(vars(function).values())
            self._call(function, {})

    def _visit_cached(self, function: Any) -> None:
        """Only the garbage collector is shown what `functools.cache` and `lru_cache` hold."""
        if is_library(function):
            self._require_pure(function)
            return
        self.guards.keep_equal(lambda: function.cache_info().misses)  # a full cache reuses its links
        self._reach(*gc.get_referents(function))

    def _call(self, function: Any, arguments: Mapping[str, object]) -> None:
        self._reach(*self.guards.look_up(getattr, function, "__defaults__") or ())
        if function.__code__.co_kwonlyargcount:
            self._reach(self.guards.look_up(getattr, function, "__kwdefaults__"))
        self._run_through(function, arguments)

    def _run_through(self, function: Any, arguments: Mapping[str, object]) -> None:
        """Follows the paths of the function's code. The caller guards any argument that is not given."""
        if is_waves(function):  # one that replays a program names its constants
            self._reach(*arguments.values(), *vars(function).get("constants", ()))
            return
        look_up = self.guards.look_up
        code = look_up(getattr, function, "__code__")
        reach, cells = reach_of(code), dict(zip(code.co_freevars, function.__closure__ or ()))
        self._uses_sympy |= any(name.partition(".")[0] == "sympy" for name in reach.imports)
        self._uses_sympy |= not reach.names.isdisjoint(_SYMPY_MEMBERS)
        if reach.reflects or not all(map(is_pure_module, reach.imports)):
            self.guards.are_complete = False
            self._reach(*map(sys.modules.get, reach.imports))  # they may hold constants
        if "super" in reach.names or "__class__" in cells:  # it uses the first argument without naming it
            self._reach(*arguments.values())
        for name, is_global, steps in reach.paths:
            if not is_global and name in arguments:
                if steps:
                    self._pending.append(partial(self._follow, arguments[name], steps))
                else:
                    self._reach(arguments[name])
            elif is_global or name in cells:
                self._pending.append(partial(self._follow_name, function, name, cells, is_global, steps))

    def _follow_name(
        self, function: Any, name: str, cells: Mapping[str, object], is_global: bool, steps: Sequence[Step]
    ) -> None:
        look_up = self.guards.look_up
        if not is_global:
            self._follow(look_up(getattr, cells[name], "cell_contents"), steps)
            return
        for namespace in (function.__globals__, function.__builtins__):
            if name in namespace:
                self._follow(look_up(getitem, namespace, name), steps)
                return
            look_up(contains, namespace, name)

    def _follow(self, value: Any, steps: Sequence[Step]) -> None:
        """Goes as far along the path as it can without running any of the user's code."""
        is_libraries = type(value) is types.ModuleType and is_library(value)  # as `math.pi` is
        for getter, key in steps:
            if getter is getitem:
                if type(value) not in (dict, list, tuple):
                    break
            elif key in _LOGGING.get(type(value), ()):
                return
            elif not _is_stored(value, key):
                self._follow_method(value, key)
                return
            elif not hasattr(value, key):
                self.guards.look_up(hasattr, value, key)
                return
            value = self.guards.look_up(getter, value, key)
        if is_libraries and type(value) in _DATA:
            return
        self._reach_data((value,))

    def _follow_method(self, owner: Any, name: str) -> None:
        """Guards only what a method's or property's code names, or failing that all of `owner`."""
        found = inspect.getattr_static(owner, name, None)
        function = found.fget if type(found) is property else found
        if (
            type(function) is not types.FunctionType
            or isinstance(owner, type)
            or not (_looks_up_plainly(owner) and _falls_back_plainly(owner))
            or is_library(function)
            or not function.__code__.co_argcount
        ):
            self._reach(owner)
        elif (key := (id(owner), name)) not in self._seen:
            self._seen[key] = owner
            if found is function:
                self.guards.look_up(getattr, owner, name)
                self._visit_items(vars(function).values())
            else:
                self.guards.look_up(getattr, self.guards.look_up(_class_of, owner, None), name)
            self._call(function, {function.__code__.co_varnames[0]: owner})

    def _visit_class(self, cls: type) -> None:
        if is_library(cls):
            self._require_pure(cls)
            return
        self.guards.are_complete &= is_written_in_python(cls)
        self._reach(type(cls), *self.guards.look_up(getattr, cls, "__bases__"))
        if isinstance(cls, EnumType):
            self._visit_enum(cls)
        else:
            self._visit_namespace(vars(cls))

    def _visit_enum(self, cls: Any) -> None:
        """An enum's members cannot be replaced, so most of its namespace needs no guards."""
        for owner in (cls, *cls.__members__.values()):
            namespace = vars(owner)
            self.guards.keep_length(namespace)
            for name, value in namespace.items():
                is_own = _is_users_code(value) or not _ENUM_BOOKKEEPING.fullmatch(name)
                if name == "_value_":
                    self._reach(value)
                elif is_own and not _BOOKKEEPING.fullmatch(name) and type(value) is not cls:
                    self._reach_data([self.guards.look_up(getitem, namespace, name)])

    def _visit_module(self, value: types.ModuleType) -> None:
        if is_library(value):
            self.guards.are_complete &= is_pure_module(module_of(value))
        else:
            self._visit_namespace(vars(value))

    def _visit_namespace(self, namespace: Mapping[str, object]) -> None:
        self.guards.keep_items(namespace.values())
        self._reach_data([value for name, value in namespace.items() if not _BOOKKEEPING.fullmatch(name)])

    def _visit_instance(self, value: Any) -> None:
        cls: Any = type(value)
        self.guards.are_complete &= all(x in _SEEN_THROUGH or is_written_in_python(x) for x in cls.__mro__)
        self._reach(self.guards.look_up(_class_of, value, None))
        if cls.__dictoffset__:
            self._reach(self.guards.look_up(object.__getattribute__, value, "__dict__"))
        for name in slots_of(cls):
            self._reach_data([self.guards.look_up(object.__getattribute__, value, name)])
        if issubclass(cls, dict):
            base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
            self._visit_items(base.keys(value), base.values(value))
            if issubclass(cls, defaultdict):
                self._reach(self.guards.look_up(getattr, value, "default_factory"))
        for group in (tuple, frozenset):
            if issubclass(cls, group):
                self._reach_data([*group.__iter__(value)])

    def _visit_tensor(self, tensor: torch.Tensor) -> None:
        """Guards the tensor's metadata. Its elements get a guard once the trace reads them."""
        self._uses_torch = self._found_data = True
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense:
            self.guards.keep_metadata(tensor)
            self._memories.add(memory_key(tensor))
            self._has_parameters |= tensor.requires_grad
            self._reach(vars(tensor))
        else:
            self.guards.are_complete = False

    def _visit_array(self, array: Any) -> None:
        self._found_data = True
        if array.dtype.hasobject or array.nbytes > _MOST_ARRAY_BYTES:
            self.guards.are_complete = False
        else:
            self.guards.keep_equal(lambda: (array.shape, array.dtype, array.tobytes()))


def locate_constants(function: Callable[..., Any], constexprs: Mapping[str, Any], dim: Dim) -> None:
    """A kernel may need a constant's size before it first reads it, as a loop over it does."""
    with without_torch_function():
        found = Dependencies(function, constexprs).constants()
    for constant in found:
        if dim in constant._view.dims:
            constant._locate()


def _is_plain(value: Any) -> bool:
    """Whether the walk can learn nothing from a constexpr: all of it is in its key, and none is sympy's."""
    if type(value) in (tuple, frozenset):
        return all(map(_is_plain, value))
    return type(value) in _DATA or (issubclass(type(value), _IMMUTABLE) and not is_sympys(value))


def _class_of(value: object, _: None) -> type:
    return type(value)


def _is_users_code(value: Any) -> bool:
    function = getattr(value, "__func__", value)
    return isinstance(function, types.FunctionType) and not is_library(function)


def _looks_up_plainly(owner: object) -> bool:
    return type(type(owner).__getattribute__) is types.WrapperDescriptorType


def _falls_back_plainly(owner: object) -> bool:
    """A PyTorch module only looks among its parameters, buffers and children."""
    own = vars(owner).get("__getattr__") if isinstance(owner, types.ModuleType) else None
    return (own or getattr(type(owner), "__getattr__", None)) in (None, torch.nn.Module.__getattr__)


def _is_stored(owner: Any, name: str) -> bool:
    """Whether `getattr` would only fetch a value, or find that there is none, and compute nothing."""
    cls = type(owner)
    if cls is types.ModuleType and name in vars(owner):
        return True
    if not _looks_up_plainly(owner) or issubclass(cls, torch.Tensor):
        return False
    found = inspect.getattr_static(owner, name, _MISSING)
    if found is _MISSING:
        return _falls_back_plainly(owner)
    if not hasattr(type(found), "__get__") or type(found) in (staticmethod, *_FIELDS):
        return True
    if issubclass(cls, type):
        return type(found) is types.FunctionType and any(name in vars(base) for base in owner.__mro__)
    return bool(cls.__dictoffset__) and vars(owner).get(name) is found
