"""The compiler: every pass, in order."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from .codegen import cpu, gpu
from .expansion.dots import use_dots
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
from .schedule.cpu.plan import CpuPlan
from .schedule.gpu.choose import make_gpu_plan
from .schedule.gpu.plan import GpuPlan
from .schedule.plan import Plan
from .targets.cpu import CpuTarget
from .targets.gpu import GpuTarget
from .targets.target import Target
from .transforms.barriers import place_barriers
from .transforms.bounds import lower_bounds
from .transforms.canonicalize import canonicalize, remove_dead_code
from .transforms.implicit_loops import add_implicit_loops
from .transforms.launches import cut_into_launches
from .transforms.lookups import use_lookups
from .transforms.narrow import narrow_positions
from .transforms.reciprocals import multiply_by_reciprocals
from .transforms.reshapes import lower_reshapes
from .transforms.sink import sink_loads
from .transforms.slopes import extract_slopes
from .transforms.specialize import specialize
from .transforms.steps import fix_steps
from .transforms.windows import stage_windows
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
    trace: Program,
    shapes: Shapes,
    requests: Requests,
    staging: Mapping[Buffer, bool],
    target: Target,
    reciprocal_division: bool,
) -> list[Lowered]:
    """One for each launch, in order."""
    stages: Stages = {"trace": trace}
    program = stages["canonicalize"] = canonicalize(trace)
    if reciprocal_division:
        program = stages["reciprocals"] = multiply_by_reciprocals(program)
    program = stages["reshapes"] = lower_reshapes(program)
    program = stages["specialize"] = specialize(program, shapes)
    program = stages["slopes"] = remove_dead_code(extract_slopes(program))

    def planner(program: Program, shapes: Shapes, requests: Requests) -> Plan:
        requests = requests.with_choices_made()
        if isinstance(target, CpuTarget):
            return make_cpu_plan(program, shapes, requests, staging, target)
        assert isinstance(target, GpuTarget)
        return make_gpu_plan(program, shapes, requests, staging, target)

    launches, shapes = cut_into_launches(program, shapes, requests, planner)
    lowered = []
    for program, requests, partials in launches:
        plan = planner(program, shapes, requests)
        stages |= {"launches": program, "schedule": plan}
        interface, mlir = _lower_launch(stages, _to_plain_tiles(stages, program, plan), plan)
        lowered.append(Lowered(stages, interface, mlir, shapes, partials))
        stages = {}
    return lowered


def _lower_launch(stages: Stages, program: Program, plan: Plan) -> tuple[Interface, str]:
    if isinstance(plan, CpuPlan):
        work = work_terms(program, plan)
        program, plan = stage_windows(program, plan)
        stages["windows"] = program
        program = _narrowed(stages, program, plan)
        program = stages["dots"] = remove_dead_code(use_dots(program, plan))
        program = stages["pack"] = remove_dead_code(pack_operands(program, plan))
        program = stages["stage"] = stage_values(protect_slots(program, plan), plan)
        program, memories = tile(program, plan)
        stages["tile"] = program
        program, interface = _to_pieces(stages, program, plan, memories, work)
        return interface, cpu.emit_module(program, interface, plan.target)

    assert isinstance(plan, GpuPlan)
    program = _narrowed(stages, program, plan)
    program = stages["accumulate"] = remove_dead_code(accumulate_in_place(program, plan))
    program = stages["stage"] = protect_slots(stage_for_threads(program, plan), plan)
    program, memories = tile(program, plan)
    stages["tile"] = program
    # Workers are few where each needs a share of the workspace.
    if memories.workspace or plan.may_exceed_grid:
        program = stages["workgroup_loop"] = loop_over_workgroups(program)
    program = stages["barriers"] = place_barriers(remove_dead_code(program))
    program, interface = _to_pieces(stages, program, plan, memories)
    return interface, gpu.emit_module(program, interface, plan.target)


def _to_plain_tiles(stages: Stages, program: Program, plan: Plan) -> Program:
    program = stages["steps"] = fix_steps(program, plan)
    program = stages["bounds"] = lower_bounds(program, plan)
    program = stages["implicit_loops"] = add_implicit_loops(program, plan)
    return program


def _narrowed(stages: Stages, program: Program, plan: Plan) -> Program:
    program = stages["narrow"] = canonicalize(narrow_positions(program, plan.shapes))
    return program


def _to_pieces(
    stages: Stages, program: Program, plan: Plan, memories: Memories, work: Work = ()
) -> tuple[Program, Interface]:
    program = stages["expand"] = expand(program, plan.threads)
    if isinstance(plan, CpuPlan):
        program = stages["lookups"] = use_lookups(program, plan.target)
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
