"""A kernel's trace, kept with what tells whether it is still the one that the function would give."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..elements import strides_of
from ..ir.core import Block, Buffer, Op, Program, Type
from ..ir.layout import Dim
from ..targets.target import Target
from ..tracing.run import Returned, run
from ..tracing.session import Inputs, Table
from ..tracing.signature import Signature
from ..tracing.size_rules import Sizes
from ..tracing.tracer import SizelessTracer, Tracer
from .arguments import CheckedCall
from .constants import Placement, baked, place_constants
from .constexprs import float_bits
from .watching.dependencies import Dependencies, locate_constants
from .watching.guards import Guards

_WITHOUT_OPS = frozenset((Type, Buffer, str, int, bool, type(None)))


# One for all kernels: tracing holds the GIL anyway, and a child process has only this one to renew.
_lock = threading.RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


def tracing_lock() -> threading.RLock:
    return _lock


@dataclass(frozen=True, eq=False)
class Trace:
    program: Program
    returned: Returned
    constexprs: Mapping[str, Any]
    guards: Guards
    constants: Placement

    fingerprint: Hashable
    """Equal for two traces that compile to the same code."""


def trace_call(call: CheckedCall, subs: Mapping[Dim, int], target: Target, previous: Trace | None) -> Trace:
    """`previous` is the stale trace of such a call, if there is one."""
    signature, inputs = call.signature, call.inputs(subs)
    tracer, returned, dependencies = _watched_run(Tracer, inputs, signature, call.buffers, call.constexprs)
    guards, earlier = dependencies.guards, previous.constants if previous else None
    constants = place_constants(tracer.constants, guards, target, call.device, earlier)
    strides = {buffer: strides_of(tensor) for buffer, tensor in constants.bound.items()}
    program, returned = baked(tracer.program(signature.name), returned, constants.contents, strides)
    return Trace(program, returned, call.constexprs, guards, constants, fingerprint(program, returned))


def trace_without_sizes(
    signature: Signature,
    subs: Mapping[Dim, int],
    leading: tuple[Dim, ...],
    buffers: Mapping[str, Buffer],
    constexprs: Mapping[str, Any],
) -> tuple[Program, Returned, Dependencies, Mapping[Buffer, Table]]:
    """A trace that checks no sizes, and so holds for symbolic ones."""
    sizes, locate = Sizes(), partial(locate_constants, signature.function, constexprs)
    sizes.update((dim, 0) for buffer in buffers.values() for dim in buffer.dims)
    inputs = Inputs(sizes, {}, leading, subs, locate)
    with tracing_lock():
        tracer, returned, dependencies = _watched_run(SizelessTracer, inputs, signature, buffers, constexprs)
    return tracer.program(signature.name), returned, dependencies, tracer.constants


def _watched_run(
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


def fingerprint(program: Program, returned: Returned) -> Hashable:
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
