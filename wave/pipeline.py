"""The compiler: every pass, in order."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from .codegen import cpu, gpu
from .errors import WaveError
from .expansion.accumulate import accumulate_in_place
from .expansion.dots import use_dots
from .expansion.expand import expand
from .expansion.gpu_addresses import GpuAddresses
from .expansion.gpu_staging import stage_for_threads
from .expansion.packing import pack_operands
from .expansion.shared import pipeline_within_budget
from .expansion.slots import protect_slots
from .expansion.staging import stage_values
from .expansion.storage import Memories
from .expansion.swizzle import choose_swizzles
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
from .transforms.absorbed_nans import pass_over_absorbed_nans
from .transforms.barriers import place_barriers
from .transforms.bounds import lower_bounds
from .transforms.canonicalize import canonicalize, remove_dead_code
from .transforms.early_loads import load_early
from .transforms.exponents import fold_exponents
from .transforms.implicit_loops import add_implicit_loops
from .transforms.lane_sums import keep_sums_in_lanes
from .transforms.launches import Launch, cut_into_launches
from .transforms.long_sums import shorten_long_sums
from .transforms.lookups import use_lookups
from .transforms.narrow import narrow_positions
from .transforms.nonpositive_exponents import mark_nonpositive_exponents
from .transforms.realign import realign_operands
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
    plan: Plan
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


@contextmanager
def _owning_up() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, WaveError):
            error.add_note("The fault is ours, not your kernel's. Please report it with the kernel's source.")
        raise


@_owning_up()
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
    shapes = shapes.under_ceilings()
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

    copies: list[Launch] = []
    if target.aligns_vectors:
        copies, program, shapes = realign_operands(program, shapes)
    launches, shapes = cut_into_launches(program, shapes, requests, planner)
    lowered = []
    for program, requests, partials in (*copies, *launches):
        plan = planner(program, shapes, requests)
        stages |= {"launches": program, "schedule": plan}
        plan, interface, mlir = _lower_launch(stages, _to_plain_tiles(stages, program, plan), plan)
        lowered.append(Lowered(stages, plan, interface, mlir, shapes, partials))
        stages = {}
    return lowered


def _lower_launch(stages: Stages, program: Program, plan: Plan) -> tuple[Plan, Interface, str]:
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
        program = stages["expand"] = expand(program)
        program = stages["lookups"] = use_lookups(program, plan.target)
        program, interface = _finished(stages, program, plan, memories, {}, work)
        return plan, interface, cpu.emit_module(program, interface, plan.target)

    assert isinstance(plan, GpuPlan)
    program = _narrowed(stages, program, plan)
    program = stages["accumulate"] = remove_dead_code(accumulate_in_place(program, plan))
    program = stages["stage"] = protect_slots(stage_for_threads(program, plan), plan)
    program, memories = tile(program, plan)
    program = stages["tile"] = remove_dead_code(program)
    program = stages["lane_sums"] = keep_sums_in_lanes(program)
    swizzles = choose_swizzles(program, plan.target)
    program, shared = pipeline_within_budget(program, plan, memories.shared)
    stages["pipelining"] = program
    # Workers are few where each needs a share of the workspace.
    if memories.workspace or plan.may_exceed_grid:
        program = stages["workgroup_loop"] = loop_over_workgroups(program)
    program = stages["barriers"] = place_barriers(program, shared.overlapping, shared.rotating)
    if plan.target.puts_off_loads:
        program = stages["early_loads"] = load_early(program)
    program = stages["expand"] = expand(
        program, lambda builder: GpuAddresses(builder, plan.threads, swizzles)
    )
    program, interface = _finished(stages, program, plan, memories, shared.places)
    interface = replace(interface, binds_words=not plan.target.takes_by_value(interface))
    return plan, interface, gpu.emit_module(program, interface, plan.target, plan.shapes)


def _to_plain_tiles(stages: Stages, program: Program, plan: Plan) -> Program:
    program = stages["steps"] = fix_steps(program, plan)
    if isinstance(plan, GpuPlan):
        program = stages["exponents"] = remove_dead_code(fold_exponents(program, plan.shapes))
        if plan.target.maximum_drops_nan:
            program = stages["absorbed_nans"] = pass_over_absorbed_nans(program)
    else:
        program = stages["nonpositive_exponents"] = mark_nonpositive_exponents(program)
    program = stages["implicit_loops"] = add_implicit_loops(program, plan)
    program = stages["bounds"] = lower_bounds(program, plan)
    program = stages["long_sums"] = shorten_long_sums(program, plan)
    return program


def _narrowed(stages: Stages, program: Program, plan: Plan) -> Program:
    program = stages["narrow"] = canonicalize(narrow_positions(program, plan.shapes))
    return program


def _finished(
    stages: Stages,
    program: Program,
    plan: Plan,
    memories: Memories,
    shared: Mapping[Buffer, range],
    work: Work = (),
) -> tuple[Program, Interface]:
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
        shared={buffer: place for buffer, place in shared.items() if buffer in buffers},
        work=work,
    )
