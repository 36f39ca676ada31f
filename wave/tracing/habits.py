"""Turns Python's own errors in a kernel into advice, where they come from the habits of other languages."""

from __future__ import annotations

import dis
import inspect
import os
import re
import sys
import traceback
from types import FrameType
from typing import Any

import numpy
import sympy
import torch

from ..errors import Location, WaveError, is_ours
from .loops import SeveralResults
from .memory import Memory
from .misspellings import meant_by
from .register import Register

# What Python, sympy and PyTorch say when a symbolic size is used as if it were a number.
_SIZE_AS_NUMBER = re.compile(
    r"truth value of Relational|Cannot convert (symbols to int|expression to float)"
    r"|'(Symbol|Add|Mul|Pow|Mod|Min|Max|floor|ceiling)' object cannot be interpreted|(not|of type) Symbol"
)
_GIVEN_TO_PYTORCH = re.compile(r"(\w+)\(\)(:| received) .*\b(Register|SingleResult|Memory)\b")
_ADVICE = {
    name: advice
    for names, advice in {
        "shape size numel ndim dim len": (
            "A dimension's whole size is its symbol, as in x / N, and x.dims lists them. "
            "In a loop, the tile's length is wave.sum(Register[N, f32](1), dim=N)."
        ),
        "stride data_ptr program_id num_programs make_block_ptr": (
            "A kernel has no strides, pointers or program ids: wave.read(x) is all of x, or a loop's tile."
        ),
        "T mT t trans transpose unsqueeze expand expand_dims broadcast broadcast_to": (
            "Values broadcast and transpose by name. wave.permute sets the order of a result's axes."
        ),
        "view reshape flatten split": "Factor dimensions with wave.split, and join them with wave.merge.",
        "float half double bfloat16 int long type astype": "Cast with .to(wave.f32), or another dtype.",
        "dot matmul mm bmm einsum linear": "Write wave.mma(a, b, dim=K).",
        "ones full zeros_like": "Write Register[M, N, f32](0). For a memory, call wave.zeros.",
        "arange self_index": "wave.index(N) is the position along N.",
        "load": "Write wave.read(x).",
        "store": "Write wave.write(value, out).",
        "mean": "Write wave.sum(x, dim=N) / N.",
        "relu": "Write wave.maximum(x, 0).",
        "rand_like randn_like uniform_ normal_": "Write wave.rand(seed, x.dims), or wave.randn.",
        "masked_fill select": "Write wave.where(condition, a, b).",
        "IndexMapping set_symbol": "Read and write at other positions with at={N: positions}.",
        "conditional": "Choose with wave.where, and give wave.write a mask.",
        "MMAType": 'Pass its name, as in mma_type="F32_16x16x16_F16", or leave it out.',
        "associative_scan": "Write wave.scan(combine, values, dim=N).",
        "device_print static_print": "Write wave.print(x).",
        "iterate": "Loops are spelled @wave.reduction(K, init_args=[...]).",
    }.items()
    for name in names.split()
}
_SYNONYMS = {
    "absolute": "abs", "amax": "max", "amin": "min", "arccos": "acos", "arcsin": "asin", "arctan": "atan",
    "arctan2": "atan2", "clip": "clamp", "expit": "sigmoid", "fabs": "abs", "fix": "trunc", "rint": "round",
}  # fmt: skip
_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = tuple(os.path.join(package.__path__[0], "") for package in (numpy, sympy, torch))


def explained(error: Exception) -> WaveError | None:
    """A `WaveError` with advice in place of `error`, or None if the user's code raised it or none applies."""
    *_, (last, _) = traceback.walk_tb(error.__traceback__)
    if not _is_library(last.f_code.co_filename) and _is_raising(last):
        return None
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_library(frame.filename)]
    location = Location(frames[-1].filename, frames[-1].lineno or 0) if frames else None
    found = _of_attribute(error) if isinstance(error, AttributeError) else _of_call(error)
    return found and WaveError(*found, location)


def _is_library(file: str) -> bool:
    return is_ours(file) or file.startswith(_LIBRARIES)


def _is_raising(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"


def _of_attribute(error: AttributeError) -> tuple[str, str] | None:
    name, owner = str(error.name), error.obj
    if owner is sys.modules[_PACKAGE]:
        return f"Wave has no `{name}`", _advice(name)
    if isinstance(owner, Memory) and name == "to":
        return (
            f"`{owner._name}` is a Memory, which cannot be cast",
            f"Write wave.read({owner._name}).to(...).",
        )
    if isinstance(owner, Register | Memory | SeveralResults):
        return f"a kernel's values have no attribute `{name}`", _advice(name)
    return None


def _of_call(error: Exception) -> tuple[str, str] | None:
    message = str(error)
    if _SIZE_AS_NUMBER.search(message):
        return (
            "a size is symbolic while the kernel is traced, so Python cannot branch on it or count to it",
            "Use it in an expression (N**-0.5), or pass the number as a wave.constexpr argument.",
        )
    if "values to unpack" in message:
        return message, "A loop has one result for each of its init_args, and .dims a symbol for each axis."
    if not isinstance(error, TypeError):
        return None
    if given := _GIVEN_TO_PYTORCH.match(message):
        return f"`{given[1]}` is PyTorch's, and cannot take a kernel's values", _advice(given[1])
    if "does not support ufuncs" in message:
        return "NumPy cannot take a kernel's values", "Use Wave's functions, such as wave.exp."
    if builtin := re.search(r"doesn't define __(round)__|'(?:Register|Memory)' has no (len)", message):
        name = builtin[1] or builtin[2]
        return f"Python's `{name}` cannot take a kernel's values", _advice(name)
    return message.partition("\n")[0], _advice(message.partition("()")[0], guesses=False)


def _advice(name: str, guesses: bool = True) -> str:
    package: Any = sys.modules[_PACKAGE]
    if guesses and name in _ADVICE:
        return _ADVICE[name]
    if name in package.__all__ and inspect.isfunction(function := getattr(package, name)):
        pairs = f" For two values, use wave.{name}imum(a, b)." * (name in ("max", "min"))
        return f"Call wave.{name}{_parameters(function)}.{pairs}"
    meant = guesses and (_SYNONYMS.get(name) or meant_by(name, package.__all__))
    return f"Did you mean `{meant}`?" if meant else "docs/reference.md lists what a kernel can use."


def _parameters(function: Any) -> str:
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))
