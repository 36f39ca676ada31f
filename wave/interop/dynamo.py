"""Puts a call into Dynamo's graph as one node, which becomes an op when that graph is traced in turn."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import UserDefinedObjectVariable

from .operator import route
from .references import refer_to, resolve
from .runnable import Runnable

_IN_A_GRAPH = (torch.Tensor, type(None), bool, int, float, str, torch.dtype)


def call_in_graph(kernel: Runnable, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Dynamo traces this."""
    values = [torch.as_tensor(x) if isinstance(x, numpy.ndarray) else x for x in (*args, *kwargs.values())]
    objects = tuple([place for place, value in enumerate(values) if not _fits_a_graph(value)])
    for place in objects:
        _check_is_real(values[place])
        id(values[place])  # or Dynamo would take two closures of one function for the same
        values[place] = _reference(values[place])
    return _node(_reference(kernel), tuple(kwargs), objects, *values)


def _fits_a_graph(value: object) -> bool:
    if type(value) is tuple:
        return all([_fits_a_graph(item) for item in value])  # noqa: C419 (Dynamo prefers a list)
    return isinstance(value, _IN_A_GRAPH)


def _check_is_real(value: object) -> None:
    comptime(_break_unless_real)


def _break_unless_real(context: Any) -> None:
    """Of an object made while it traces, Dynamo has only a blank, without the attributes."""
    value = context.get_local("value")
    if not _is_real(value._i_will_not_complain_if_bc_breaks_VariableTracker()):
        context.graph_break(
            "a graph cannot hold this constexpr: pass a function or an object made outside the compiled code"
        )


def _is_real(variable: Any) -> bool:
    if isinstance(variable, UserDefinedObjectVariable):
        return variable.source is not None
    return bool(variable.is_python_constant())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _reference(value: object) -> str:
    return refer_to(value)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _node(*arguments: Any) -> Any:
    return _call(*arguments)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(reference: str, keywords: tuple[str, ...], objects: tuple[int, ...], *given: Any) -> Any:
    kernel, count = resolve(reference), len(given) - len(keywords)
    given = tuple(resolve(x) if place in objects else x for place, x in enumerate(given))
    return route(kernel, kernel._signature.bind(given[:count], dict(zip(keywords, given[count:]))))
