"""The compiler: every pass, in order."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from .codegen.cpu import emit_module
from .expansion.expand import expand
from .expansion.packing import pack_operands
from .expansion.staging import stage_values
from .expansion.tile import tile
from .ir.core import Buffer, Program
from .ir.dtypes import i64
from .ir.launch import Interface, Scratch, Source
from .ir.shapes import Shapes
from .ops.leaves import Parameter
from .schedule.choose import make_plan
from .schedule.constraints import Requests
from .schedule.cost import work_terms
from .schedule.plan import Plan
from .targets.target import Target
from .transforms.bounds import lower_bounds
from .transforms.canonicalize import canonicalize, remove_dead_code
from .transforms.implicit_loops import add_implicit_loops
from .transforms.narrow import narrow_positions
from .transforms.sink import sink_loads
from .transforms.steps import fix_steps


@dataclass(frozen=True)
class Lowered:
    stages: Mapping[str, Program | Plan]
    interface: Interface
    mlir: str


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Passes make many short-lived objects. That sets off scans of PyTorch's whole heap, 0.1 s each."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_no_garbage_collection()
def lower(
    trace: Program, shapes: Shapes, requests: Requests, staging: Mapping[Buffer, bool], target: Target
) -> Lowered:
    stages: dict[str, Program | Plan] = {"trace": trace}
    program = stages["canonicalize"] = canonicalize(trace)
    plan = stages["schedule"] = make_plan(program, shapes, requests, staging, target)

    program = stages["steps"] = fix_steps(program, plan)
    work = work_terms(program, plan)
    program = stages["bounds"] = lower_bounds(program, plan)
    program = stages["implicit_loops"] = add_implicit_loops(program, plan)
    program = stages["narrow"] = canonicalize(narrow_positions(program, shapes))
    program = stages["pack"] = remove_dead_code(pack_operands(program, plan))
    program = stages["stage"] = stage_values(program, plan)
    program, scratch = tile(program, plan)
    stages["tile"] = program
    program = stages["expand"] = expand(program)
    program = stages["canonicalize_pieces"] = canonicalize(program)
    program = stages["sink"] = sink_loads(program)

    interface = _interface(program, plan, scratch, work)
    return Lowered(stages, interface, emit_module(program, interface, target))


def _interface(
    program: Program, plan: Plan, scratch: list[Scratch], work: list[tuple[float, tuple[str, ...]]]
) -> Interface:
    parameters = {op.source: op.dtype for op in program.body.walk() if isinstance(op, Parameter)}
    bindings = [buffer for buffer in program.buffers() if not buffer.is_scratch]
    fixed = [*map(Source, ("workgroups", "workers", "team")), *(Source("address", b.name) for b in bindings)]
    return Interface(
        bindings=bindings,
        written=frozenset(buffer for buffer in program.written() if not buffer.is_scratch),
        parameters=[*((source, i64) for source in fixed), *parameters.items()],
        grid=plan.grid,
        scratch=scratch,
        work=work,
    )
