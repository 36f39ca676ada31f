"""The compiler: every pass, in order."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from .codegen import cpu, gpu
from .expansion.expand import expand
from .expansion.gpu_staging import accumulate_in_place, stage_for_threads
from .expansion.packing import pack_operands
from .expansion.slots import protect_slots
from .expansion.staging import stage_values
from .expansion.storage import Memories
from .expansion.tile import tile
from .ir.core import Buffer, Program
from .ir.launch import Interface, Work
from .ir.shapes import Shapes
from .ops.leaves import Parameter
from .schedule.constraints import Requests
from .schedule.cpu.choose import make_cpu_plan
from .schedule.cpu.cost import work_terms
from .schedule.gpu.choose import make_gpu_plan
from .schedule.plan import Plan
from .targets.cpu import CpuTarget
from .targets.gpu import GpuTarget
from .targets.target import Target
from .transforms.barriers import place_barriers
from .transforms.bounds import lower_bounds
from .transforms.canonicalize import canonicalize, remove_dead_code
from .transforms.implicit_loops import add_implicit_loops
from .transforms.narrow import narrow_positions
from .transforms.sink import sink_loads
from .transforms.steps import fix_steps
from .transforms.workgroup_loop import loop_over_workgroups

Stages = dict[str, Program | Plan]


@dataclass(frozen=True)
class Lowered:
    stages: Stages
    interface: Interface
    mlir: str
    shapes: Shapes
    partials: tuple[Buffer, ...]
    """What this launch leaves for later ones."""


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
    stages: Stages = {"trace": trace}
    program = stages["canonicalize"] = canonicalize(trace)

    if isinstance(target, CpuTarget):
        cpu_plan = stages["schedule"] = make_cpu_plan(program, shapes, requests, staging, target)
        program = _to_plain_tiles(stages, program, cpu_plan)
        work = work_terms(program, cpu_plan)
        program = stages["pack"] = remove_dead_code(pack_operands(program, cpu_plan))
        program = stages["stage"] = stage_values(protect_slots(program, cpu_plan), cpu_plan)
        program, memories = tile(program, cpu_plan)
        stages["tile"] = program
        program, interface = _to_pieces(stages, program, cpu_plan, memories, work)
        return Lowered(stages, interface, cpu.emit_module(program, interface, target))

    assert isinstance(target, GpuTarget)
    plan = stages["schedule"] = make_gpu_plan(program, shapes, requests, staging, target)
    program = _to_plain_tiles(stages, program, plan)
    program = stages["accumulate"] = remove_dead_code(accumulate_in_place(program, plan))
    program = stages["stage"] = protect_slots(stage_for_threads(program, plan), plan)
    program, memories = tile(program, plan)
    stages["tile"] = program
    # Workers are few where each needs a share of the workspace.
    if memories.workspace or plan.may_exceed_grid:
        program = stages["workgroup_loop"] = loop_over_workgroups(program)
    program = stages["barriers"] = place_barriers(remove_dead_code(program))
    program, interface = _to_pieces(stages, program, plan, memories)
    return Lowered(stages, interface, gpu.emit_module(program, interface, target))


def _to_plain_tiles(stages: Stages, program: Program, plan: Plan) -> Program:
    program = stages["steps"] = fix_steps(program, plan)
    program = stages["bounds"] = lower_bounds(program, plan)
    program = stages["implicit_loops"] = add_implicit_loops(program, plan)
    program = stages["narrow"] = canonicalize(narrow_positions(program, plan.shapes))
    return program


def _to_pieces(
    stages: Stages, program: Program, plan: Plan, memories: Memories, work: Work = ()
) -> tuple[Program, Interface]:
    program = stages["expand"] = expand(program, plan.threads)
    program = stages["canonicalize_pieces"] = canonicalize(program)
    program = stages["sink"] = sink_loads(program)
    buffers = program.buffers()
    return program, Interface(
        bindings=[buffer for buffer in buffers if not buffer.is_scratch],
        written=frozenset(buffer for buffer in program.written() if not buffer.is_scratch),
        parameters={op.source: op.dtype for op in program.body.walk() if isinstance(op, Parameter)},
        grid=plan.grid,
        threads=plan.threads,
        workspace=memories.workspace,
        shared={buffer: size for buffer, size in memories.shared.items() if buffer in buffers},
        work=work,
    )
