"""A kernel's trace, kept with what tells whether it is still the one that the function would give."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..ir.core import Block, Buffer, Op, Program, Type
from ..ir.layout import Dim
from ..targets.target import Target
from ..tracing.run import Returned, run
from ..tracing.session import Inputs
from ..tracing.signature import Signature
from ..tracing.tracer import Tracer
from .arguments import Call, Layouts
from .constants import Placement, baked, place_constants
from .constexprs import float_bits
from .watching.dependencies import Dependencies
from .watching.guards import Guards

_WITHOUT_OPS = frozenset((Type, Buffer, str, int, bool, type(None)))


@dataclass(frozen=True, eq=False)
class Trace:
    program: Program
    returned: Returned
    constexprs: Mapping[str, Any]
    guards: Guards
    constants: Placement

    fingerprint: Hashable
    """Equal for two traces that compile to the same code."""


def watched_run(
    kind: type[Tracer],
    inputs: Inputs,
    signature: Signature,
    buffers: Mapping[str, Buffer],
    constexprs: Mapping[str, Any],
) -> tuple[Tracer, Returned, Dependencies]:
    dependencies = Dependencies(signature.function, constexprs)
    tracer = kind(inputs._replace(is_outside=dependencies.is_outside))
    with dependencies.watching():
        return tracer, run(tracer, signature, buffers, constexprs), dependencies


def trace_call(
    signature: Signature,
    subs: Mapping[Dim, int],
    call: Call,
    layouts: Layouts,
    target: Target,
    previous: Trace | None,
) -> Trace:
    """`previous` is the stale trace of such a call, if there is one."""
    inputs = layouts.inputs(subs)
    tracer, returned, dependencies = watched_run(Tracer, inputs, signature, layouts.buffers, call.constexprs)
    guards, earlier = dependencies.guards, previous.constants if previous else None
    constants = place_constants(tracer.constants, guards, target, layouts.device, earlier)
    strides = {buffer: _strides(tensor) for buffer, tensor in constants.bound.items()}
    program, returned = baked(tracer.program(signature.name), returned, constants.contents, strides)
    return Trace(program, returned, call.constexprs, guards, constants, _fingerprint(program, returned))


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride()))


def _fingerprint(program: Program, returned: Returned) -> Hashable:
    """Ops compare by identity, so each is spelled out once and from then on stands as its number."""
    numbers: dict[Op, int] = {}
    ops: list[object] = []

    def spelled(x: Any) -> Any:
        if type(x) in _WITHOUT_OPS:
            return x
        if isinstance(x, Op):
            if x not in numbers:
                ops.append((type(x), *map(spelled, vars(x).values())))
                numbers[x] = len(ops)
            return numbers[x]
        if isinstance(x, Block):
            return spelled((x.arguments, x.ops, x.yields, x.dim))
        if isinstance(x, tuple):
            return type(x), *map(spelled, x)
        return float_bits(x) if isinstance(x, float) else x

    return spelled(program.body), spelled(tuple(vars(returned).values())), tuple(ops)
