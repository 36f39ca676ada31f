"""The passes that every target shares, in order. Each launch then goes to its back end's `pipeline.py`."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from .backends.registry import backend_for
from .errors import WaveError
from .ir.core import Buffer, Program
from .ir.launch import Interface
from .ir.shapes import Shapes
from .passes.base import Stages
from .passes.canonicalize import canonicalize
from .passes.factors import widen_factors
from .passes.fission import may_split
from .passes.formulas import find_loops
from .passes.launches import LaunchProgram, cut_into_launches
from .passes.normalize import normalize
from .passes.picks import reduce_picks
from .passes.reciprocals import multiply_by_reciprocals
from .passes.reshapes import lower_reshapes
from .passes.scattered_sums import scatter_into_sums
from .passes.specialize import specialize
from .passes.strides import extract_strides
from .passes.takes import move_takes_into_reads
from .passes.ties import order_large_sums
from .passes.zeros import launch_fills
from .schedule.constraints import Requests
from .schedule.plan import Plan
from .targets.target import Target


@dataclass(frozen=True)
class Lowered:
    stages: Stages
    plan: Plan
    interface: Interface
    mlir: str
    shapes: Shapes
    partials: tuple[Buffer, ...]
    """What this launch leaves for later ones. The first also has the unreturned memories of `wave.zeros`."""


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
def _blaming_the_compiler() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, WaveError):
            error.add_note("The fault is ours, not your kernel's. Please report it with the kernel's source.")
        raise


@_blaming_the_compiler()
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
    backend, shapes, stages = backend_for(target), shapes.under_ceilings(), Stages()
    stages.keep("trace", trace)
    stages.run("factors", widen_factors, target)
    stages.run("canonicalize", canonicalize)
    stages.run("normalize", normalize)
    if reciprocal_division:
        stages.run("reciprocals", multiply_by_reciprocals)
    stages.run("reshapes", lower_reshapes)
    stages.run("takes", move_takes_into_reads)
    stages.run("specialize", specialize, shapes)
    stages.run("picks", reduce_picks, shapes)
    if may_split(stages.program, shapes, requests):
        stages.run("ties", order_large_sums, shapes)
        # In one launch, a write and atomics would hinder each other.
        stages.run("scattered_sums", scatter_into_sums, shapes)

    def planner(program: Program, shapes: Shapes, requests: Requests) -> Plan:
        plan: Plan = backend.plan(program, shapes, requests.with_choices_made(), staging)
        return plan

    lowered: list[Lowered] = []

    def lower_all(launches: Iterable[LaunchProgram], more: tuple[Buffer, ...]) -> None:
        nonlocal stages
        for program, requests, partials in launches:
            stages.keep("launches", program)
            plan = stages["schedule"] = planner(program, shapes, requests)
            known = {buffer for launch in lowered for buffer in launch.partials}
            partials = tuple(buffer for buffer in (*more, *partials) if buffer not in known)
            lowered.append(Lowered(stages, *backend.lower(stages, plan), shapes, partials))
            stages = Stages()

    unreturned = tuple(buffer for buffer in stages.program.buffers() if buffer not in shapes.strides)
    fills, program, shapes = launch_fills(stages.program, shapes)
    parts, shapes = backend.split(program, shapes, requests)
    for program, requests, handed_on in parts:
        stages.keep("fission", program)
        stages.run("formulas", find_loops, shapes, requests)
        backend.simplify_positions(stages, shapes)
        stages.run("strides", extract_strides)
        preparations, program, shapes = backend.prepare_operands(stages.program, shapes)
        launches, shapes = cut_into_launches(
            program, shapes, requests, planner, backend.has_slow_processors, len(lowered)
        )
        lower_all((*fills, *preparations, *launches), (*unreturned, *handed_on))
        fills = []
    return lowered
