"""The dimensions along which a kernel's work is independent, so that its tensors may be sharded."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ..analysis.workload import Workload
from ..ir.core import Buffer, Op, Program, union, without
from ..ir.layout import Dim
from ..ops.indexed import own_axes
from ..ops.leaves import Index, Parameter
from ..ops.memory import Write
from ..tracing.size_rules import Definition, Factoring, Rule, Selection


def parallel_dims(
    trace: Program, arguments: Mapping[str, Buffer], rules: Collection[Rule], fixed: Collection[Dim]
) -> tuple[Dim, ...]:
    """The dimensions that are not reduced, not `fixed` in size, and whose positions and sizes go unused."""
    workload = Workload(trace, dict.fromkeys(union(*(op.space for op in trace.body.walk())), 1))
    tied = [*fixed, *workload.serial, *(dim for rule in rules for dim in _sized_by(rule))]
    for site in workload.sites:
        tied += _measured_by(site.op)
        if isinstance(site.op, Write):  # an atomic reduces over what its memory lacks
            tied += without(site.space, tuple(own_axes(site.op)))
    return without(union(*(buffer.dims for buffer in arguments.values())), tied)


def _measured_by(op: Op) -> tuple[Dim, ...]:
    if isinstance(op, Parameter) and op.source.kind == "size":
        return (op.source.name,)
    return op.dims if isinstance(op, Index) else ()


def _sized_by(rule: Rule) -> Iterator[Dim]:
    if isinstance(rule, Definition):
        yield rule.dim
    elif isinstance(rule, Factoring):
        yield from (rule.whole, *rule.parts)
    elif isinstance(rule, Selection):
        yield from filter(None, (rule.dim, rule.into))
