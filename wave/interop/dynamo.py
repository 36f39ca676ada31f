"""Puts a call into Dynamo's graph as one node, which becomes an op when that graph is traced in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from ..jit.watching.dependencies import Changes
from ..torch_internals import dynamo_tracer, dynamo_variable, import_dynamo
from .deferred import deferred_changes, written_later
from .operator import Operator
from .references import refer_to, resolve
from .routing import route

_dynamo = import_dynamo()
_comptime = _dynamo.comptime
_IN_A_GRAPH = (torch.Tensor, type(None), bool, int, float, str, torch.dtype)

_latest_reference: list[str] = []
"""Dynamo traces on one thread at a time."""


def call_in_graph(kernel: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Dynamo traces this."""
    values = [torch.as_tensor(x) if isinstance(x, numpy.ndarray) else x for x in (*args, *kwargs.values())]
    _tell_zeros_apart(tuple(values))
    objects = tuple([place for place, value in enumerate(values) if not _fits_a_graph(value)])
    for place in objects:
        values[place] = _reference(values[place])
    reference, keywords = _reference(kernel), tuple(kwargs)
    call = reference, keywords, len(args), tuple([(place, values[place]) for place in objects])
    return _node(reference, keywords, objects, _read_from_outside(call), *values)


def _fits_a_graph(value: object) -> bool:
    if type(value) is tuple:
        return all([_fits_a_graph(item) for item in value])  # noqa: C419 (Dynamo prefers a list)
    return isinstance(value, _IN_A_GRAPH)


def _reference(value: object) -> str:
    """The object's string, in two steps: before 2.13, Dynamo gives a constant function no object."""
    _comptime(_refer_to_value)
    return _take_reference()  # type: ignore[no-any-return]


def _refer_to_value(context: Any) -> None:
    """Refuses an object that was made during the trace, since Dynamo has only a blank for it."""
    variable = dynamo_variable(context, "value")
    is_object = isinstance(variable, _dynamo.UserDefinedObjectVariable)
    if variable.source is None if is_object else not variable.is_python_constant():
        context.graph_break(
            "a graph cannot hold this constexpr: pass a function or an object made outside the compiled code"
        )
    _guard_identity(variable)
    _latest_reference[:] = [refer_to(variable.value if is_object else variable.as_python_constant())]


def _guard_identity(variable: Any) -> None:
    """Dynamo would reuse the graph for any object of the same class, or any closure of the same code."""
    variable = variable.realize()
    if isinstance(variable, _dynamo.TupleVariable):
        for item in variable.items:
            _guard_identity(item)
    elif variable.source is not None and not isinstance(variable, _dynamo.ConstantVariable):
        _dynamo.install_guard(variable.source.make_guard(_dynamo.GuardBuilder.ID_MATCH))


def _read_from_outside(call: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    """The tensors that must keep their values until the call has run, though they are no arguments."""
    tensors: list[torch.Tensor] = []
    _comptime(_order_changes)
    return tuple(tensors)


def _order_changes(context: Any) -> None:
    tracer = dynamo_tracer(context)
    reference, keywords, count, objects = context.get_local("call").as_python_constant()
    kernel: Operator = resolve(reference)
    names = dict(enumerate((*kernel.signature.names[:count], *keywords)))

    def may_read(changes: Changes) -> bool:
        return kernel.may_read(changes, {names.get(place, ""): resolve(value) for place, value in objects})

    if any(changes := deferred_changes(tracer.output)) and may_read(changes):
        context.graph_break(
            f"kernel `{kernel.signature.name}` may read from outside what this function has just changed: "
            "pass that to the kernel as an argument"
        )
    tensors = dynamo_variable(context, "tensors")
    tensors.items += written_later(tracer, may_read)


def _tell_zeros_apart(values: tuple[Any, ...]) -> None:
    """Dynamo guards a float by `==`, so it would reuse the graph of 0.0 for -0.0."""
    for value in values:
        if type(value) is tuple:
            _tell_zeros_apart(value)
        elif type(value) is float:
            _comptime(_guard_bits)


def _guard_bits(context: Any) -> None:
    variable = dynamo_variable(context, "value").realize()
    if isinstance(variable, _dynamo.ConstantVariable) and variable.value == 0 and variable.source is not None:
        bits = _dynamo.CallFunctionNoArgsSource(_dynamo.AttrSource(variable.source, "hex"))
        _dynamo.install_guard(bits.make_guard(_dynamo.GuardBuilder.EQUALS_MATCH))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _take_reference() -> str:
    return _latest_reference.pop()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _node(*arguments: Any) -> Any:
    return _call(*arguments)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(
    reference: str, keywords: tuple[str, ...], objects: tuple[int, ...], outside: Sequence[torch.Tensor],
    *given: Any,
) -> Any:  # fmt: skip
    kernel, count = resolve(reference), len(given) - len(keywords)
    given = tuple(resolve(x) if place in objects else x for place, x in enumerate(given))
    return route(kernel, kernel.signature.bind(given[:count], dict(zip(keywords, given[count:]))), outside)
