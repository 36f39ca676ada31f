"""A CPU's passes, in order."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ...expansion.sink import sink_loads
from ...ir.core import Buffer, Program
from ...ir.launch import Interface
from ...ir.layout import Dim
from ...ir.shapes import Shapes
from ...passes.base import Stages
from ...passes.canonicalize import canonicalize
from ...passes.fission import may_split
from ...passes.implicit_loops import add_implicit_loops
from ...passes.launches import LaunchProgram
from ...passes.long_sums import shorten_long_sums
from ...passes.narrow import narrow_positions
from ...passes.steps import fix_steps
from ...schedule.constraints import Requests
from ...targets.cpu import CpuTarget
from ...tiling.iter_args import protect_iter_args
from ...tiling.lists import ListShapes, look_up_items
from ...wording import counted, spelled_bytes
from ..backend import Backend, Code, Resources, interface_of
from .codegen.emit import emit_module
from .codegen.streaming import find_streams
from .expansion import expand
from .launch.grid import divide
from .launch.launcher import CpuLauncher
from .passes.bounds import lower_and_peel_bounds
from .passes.dots import use_dots
from .passes.edges import read_in_stretches
from .passes.expanded import unexpand_reads
from .passes.lookups import use_lookups
from .passes.nonpositive_exponents import mark_nonpositive_exponents
from .passes.packing import pack_operands
from .passes.pinning import pin_accumulators
from .passes.row_sweeps import sweep_rows
from .passes.staging import stage_values
from .passes.sweeps import sweep_product
from .passes.windows import stage_windows
from .schedule.choose import make_cpu_plan
from .schedule.cost import work_terms
from .schedule.plan import CpuPlan
from .tiling.bins import worth_bins
from .tiling.nest import tile


class CpuBackend(Backend[CpuTarget, CpuPlan]):
    launcher = CpuLauncher
    has_slow_processors = False

    def split(
        self, program: Program, shapes: Shapes, requests: Requests
    ) -> tuple[list[LaunchProgram], Shapes]:
        sweeps = (sweep_product, sweep_rows) if may_split(program, shapes, requests) else ()
        found = (sweep(program, shapes, requests) for sweep in sweeps)
        return next(filter(None, found), None) or super().split(program, shapes, requests)

    def simplify_positions(self, stages: Stages, shapes: Shapes) -> None:
        stages.run("expanded", unexpand_reads, shapes)
        stages.run("edges", read_in_stretches, shapes)

    def plan(
        self, program: Program, shapes: Shapes, requests: Requests, staging: Mapping[Buffer, bool]
    ) -> CpuPlan:
        return make_cpu_plan(program, shapes, requests, staging, self.target)

    def lower(self, stages: Stages, plan: CpuPlan) -> Code:
        # On whole tiles.
        stages.run("steps", fix_steps, plan)
        stages.run("nonpositive_exponents", mark_nonpositive_exponents)
        stages.run("implicit_loops", add_implicit_loops, plan)
        stages.run("bounds", lower_and_peel_bounds, plan)
        stages.run("long_sums", shorten_long_sums, plan)
        work, has_bins = work_terms(stages.program, plan), bool(worth_bins(stages.program, plan))
        plan = stages.run_for_result("windows", stage_windows, plan)
        stages.run("narrow", narrow_positions, plan.shapes)
        stages.run("dots", use_dots, plan)
        stages.run("pack", pack_operands, plan)
        stages.run("iter_args", protect_iter_args, plan)
        stages.run("stage", stage_values, plan)
        # To register tiles, and on to pieces.
        memories = stages.run_for_result("tile", tile, plan)
        if isinstance(plan.shapes, ListShapes):
            stages.run("lists", look_up_items, self.target)
        stages.run("expand", expand)
        stages.run("lookups", use_lookups, self.target)
        stages.run("canonicalize_pieces", canonicalize)
        stages.run("sink", sink_loads)
        stages.run("pin", pin_accumulators, self.target)
        interface = interface_of(
            stages.program, plan, memories.workspace, threads=1, shared={}, work=work, has_bins=has_bins
        )
        streams = find_streams(stages.program, plan, work)
        mlir = emit_module(
            stages.program, interface, self.target, streams, plan.unshared, bool(plan.segmented)
        )
        return Code(plan, interface, mlir)

    def resources(self, interface: Interface, sizes: Mapping[Dim, int]) -> Resources:
        tiles, workgroups, workers = divide(interface, sizes, torch.get_num_threads())
        return Resources(
            tiles,
            workgroups,
            f"on {counted(workers, 'thread')}",
            self.target.vector_bytes,
            f"{self.target.vector_registers} vector registers",
            {"scratch": [f"{spelled_bytes(interface.scratch_bytes(sizes))} for each thread"]},
        )

    def device_name(self, device: torch.device) -> str:
        return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} thread(s)"
