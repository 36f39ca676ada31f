"""What is known of the libraries whose code is not looked into: Python's own, PyTorch, NumPy, sympy and Wave.

A function or class is pure if what it does follows from its arguments. One that is not listed is taken to
be impure, which costs a trace at each call and never gives a stale result.
"""

from __future__ import annotations

import argparse
import re
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

from ...torch_internals import is_native_op
from ..constexprs import is_written_in_python

_WAVE = __name__.partition(".")[0]
_LIBRARIES = frozenset((*sys.stdlib_module_names, "torch", "numpy", "sympy", _WAVE))
_PURE_PACKAGES = frozenset(
    {"abc", "bisect", "builtins", "cmath", "collections", "collections_abc", "contextlib", "copy"}
    | {"dataclasses", "enum", "fractions", "functools", "heapq", "itertools", "math", "numbers", "operator"}
    | {"re", "reprlib", "string", "struct", "sympy", "types", "typing", "warnings", _WAVE}
)
_IMPURE_BUILTINS = frozenset(
    {"__import__", "breakpoint", "dir", "eval", "exec", "globals", "input", "locals", "vars"}
)
_NUMPY_MODULES = re.compile(r"numpy(\.(fft|linalg|polynomial\.\w+))?")
_NUMPY_INPUT = re.compile("load|file|memmap|fromtxt|fromregex|datetime|^get|^set")
_PYTHON_TORCH_OP_MODULES = re.compile(
    r"torch\.(functional|nn\.functional|nn\.modules\..+|signal\.windows.*|utils\._contextlib)"
)
_OTHER_TORCH_OPS = (torch.Tensor, torch.get_default_dtype, torch.is_tensor, torch.no_grad)
_PURE_TYPES = (argparse.Namespace, torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo)


def module_of(value: Any) -> str:
    """A decorator's wrapper has the `__module__` of what it wraps, but its own globals."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    return value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", None))


def is_library(value: object) -> bool:
    module = module_of(value)
    if module.partition(".")[0] not in _LIBRARIES:
        return False
    # A class that `exec` or `make_dataclass` made claims to be of `builtins` or `types`.
    if isinstance(value, type) and is_written_in_python(value):
        return vars(sys.modules.get(module, sys)).get(value.__qualname__) is value
    return True


def is_waves(value: object) -> bool:
    return module_of(value).partition(".")[0] == _WAVE


def is_sympys(value: object) -> bool:
    """Whether this is a module, function or class of sympy's, or an instance of such a class."""
    owner = value if issubclass(type(value), ModuleType | FunctionType | type) else type(value)
    return module_of(owner).partition(".")[0] == "sympy"


def is_pure_module(name: str) -> bool:
    """Whether all that the module holds is pure."""
    package = name.partition(".")[0].lstrip("_")
    return package in _PURE_PACKAGES and package != "builtins" and "random" not in name


def is_pure(value: Any) -> bool:
    module, name = module_of(value), getattr(value, "__name__", "")
    if module == "builtins":
        return name not in _IMPURE_BUILTINS
    # NumPy defines its functions in private modules, and gives them the name of the public one.
    if module.startswith("numpy") and _NUMPY_MODULES.fullmatch(getattr(value, "__module__", module)):
        return not _NUMPY_INPUT.search(name)
    return is_pure_module(module) or any(value is cls for cls in _PURE_TYPES)


def is_torch_op(value: Any) -> bool:
    """Whether this is a function or layer of PyTorch's, and so pure but for what `tensor_reads` sees."""
    if any(value is op for op in _OTHER_TORCH_OPS):
        return True
    if not isinstance(value, BuiltinFunctionType):
        return bool(_PYTHON_TORCH_OP_MODULES.fullmatch(module_of(value)))
    return is_native_op(value) and value.__name__ != "from_file"
