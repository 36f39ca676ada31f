"""A kernel's signature in a manifest."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import numpy

from ..errors import WaveError
from ..tracing.literals import dtype_name, dtype_named, from_json, is_literal, to_json
from ..tracing.memory import MemoryType
from ..tracing.signature import PYTHON_SCALARS, Signature, constexpr

_NUMBERS = (numbers.Real, numpy.generic)


def encode_parameters(signature: Signature, constexprs: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A constexpr that cannot be written down, such as a function, is no longer a parameter.

    A caller may still pass it, and the next parameter must not take it by position. So those that
    follow become keyword-only, unless the next is a required tensor, which no constexpr passes for.
    """
    parameters, follows_gap, by_keyword = [], False, False
    for name, parameter in signature.python.parameters.items():
        if name in constexprs and not is_literal(constexprs[name]):
            follows_gap = True
            continue
        by_keyword |= follows_gap and (name not in signature.memories or name in signature.optional)
        follows_gap = False
        entry: dict[str, Any] = {"name": name, "kind": "KEYWORD_ONLY" if by_keyword else parameter.kind.name}
        if memory := signature.memories.get(name):
            entry |= {"memory": memory.dims, "dtype": memory.dtype and dtype_name(memory.dtype)}
        elif scalar := signature.scalars.get(name):
            entry |= {"scalar": dtype_name(scalar.dtype), "weak": scalar.weak}
        else:
            entry["constexpr"] = to_json(constexprs[name])
        if is_literal(parameter.default):
            entry["default"] = to_json(parameter.default)
        parameters.append(entry)
    return parameters


class SignatureWithHiddenGaps(Signature):
    """The signature in an older file, which does not show where a constexpr was left out.

    If a caller still passes one, such as a member of an `IntEnum`, it moves the later arguments along. That
    can go unnoticed only where it passes for a scalar, and the last place that is filled has a default.
    """

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        values = super().bind(args, kwargs)
        if args and self.names[len(args) - 1] in self._defaults:
            for name, value in zip(self.names, args):
                if name in self.scalars and type(value) not in PYTHON_SCALARS and isinstance(value, _NUMBERS):
                    raise WaveError(
                        f"`{name}` got {value!r} by position, which may be meant for a constexpr that the "
                        f"file of `{self.name}` left out",
                        f"Leave the constexpr out, pass `{name}` by keyword, or compile and save it again.",
                    )
        return values

    def unbind(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What came by keyword must not be refused now."""
        named = {name: values[name] for name in self.names}
        parameters = self.python.parameters.values()
        return tuple([named.pop(x.name) for x in parameters if x.kind == x.POSITIONAL_ONLY]), named


def decode_parameters(
    name: str, entries: list[dict[str, Any]], shows_gaps: bool
) -> tuple[Signature, dict[str, Any]]:
    """The signature, and the constexprs' values."""
    parameters = [
        inspect.Parameter(
            entry["name"],
            getattr(inspect.Parameter, entry["kind"]),
            default=from_json(entry.get("default", inspect.Parameter.empty)),
            annotation=_annotation(entry),
        )
        for entry in entries
    ]

    def function() -> None:
        """Stands for the one that was traced."""

    function.__name__ = function.__qualname__ = name
    vars(function)["__signature__"] = inspect.Signature(parameters, __validate_parameters__=False)
    constexprs = {entry["name"]: from_json(entry["constexpr"]) for entry in entries if "constexpr" in entry}
    return (Signature if shows_gaps else SignatureWithHiddenGaps)(function, {}), constexprs


def _annotation(entry: Mapping[str, Any]) -> object:
    if "memory" in entry:
        return MemoryType(tuple(entry["memory"]), entry["dtype"] and dtype_named(entry["dtype"]), None)
    if "scalar" not in entry:
        return constexpr
    dtype = dtype_named(entry["scalar"])
    return {x.dtype: type for type, x in PYTHON_SCALARS.items()}[dtype] if entry["weak"] else dtype
