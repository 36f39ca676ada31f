"""A GPU's passes, in order."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import torch

from ...expansion.sink import sink_loads
from ...ir.core import Buffer, Op, Program
from ...ir.launch import Interface, ceil_div
from ...ir.layout import Dim
from ...ir.shapes import Shapes
from ...ops.indexed import Previous
from ...ops.loop import Reduction
from ...passes.base import Stages
from ...passes.canonicalize import canonicalize
from ...passes.implicit_loops import add_implicit_loops
from ...passes.launches import LaunchProgram
from ...passes.long_sums import shorten_long_sums
from ...passes.narrow import narrow_positions
from ...passes.steps import fix_steps
from ...runtime.launcher import Launcher
from ...schedule.constraints import Requests
from ...targets.gpu import GpuTarget
from ...targets.vulkan import VulkanTarget, vulkan_device
from ...tiling.iter_args import protect_iter_args
from ...tiling.lists import ListShapes, look_up_items
from ...wording import counted, spelled_bytes
from ..backend import Backend, Code, Resources
from .codegen.emit import emit_module, gpu_interface
from .codegen.vendor import Vendor
from .cuda.codegen import Cuda
from .cuda.hopper.arrangement import arrange_warpgroups
from .cuda.hopper.pipeline import lower_for_warpgroups
from .cuda.hopper.plan import WarpgroupPlan, for_warpgroups
from .expansion.expand import expand
from .launch.launcher import GpuLauncher
from .passes.absorbed_nans import pass_over_absorbed_nans
from .passes.accumulate import accumulate_in_place
from .passes.barriers import place_barriers
from .passes.bounds import lower_and_peel_bounds
from .passes.exponents import fold_exponents
from .passes.lane_sums import keep_sums_in_lanes
from .passes.long_sorts import split_at_long_sorts
from .passes.quotients import divide_by_rows
from .passes.realign import realign_operands
from .passes.reordering import reorder_results
from .passes.replicas import spread_atomics
from .passes.shared_memory import pipeline_within_budget
from .passes.staging import stage_for_threads
from .passes.swizzle import swizzle_buffers
from .passes.tile_quotients import share_tile_quotients
from .passes.workgroup_loop import loop_over_workgroups
from .rocm.codegen import Rocm
from .rocm.early_loads import load_early
from .schedule.choose import make_gpu_plan
from .schedule.plan import GpuPlan
from .tiling.nest import tile
from .vulkan.codegen import Vulkan
from .vulkan.cooperative import use_cooperative_matrices
from .vulkan.launcher import VulkanLauncher
from .vulkan.scalars import split_vectors
from .vulkan.schedule import as_used_by

_REGISTER_BYTES = 4
VENDORS: dict[str, type[Vendor]] = {"rocm": Rocm, "cuda": Cuda, "vulkan": Vulkan}


class GpuBackend(Backend[GpuTarget, GpuPlan]):
    launcher: ClassVar[type[Launcher]] = GpuLauncher

    def split(
        self, program: Program, shapes: Shapes, requests: Requests
    ) -> tuple[list[LaunchProgram], Shapes]:
        launches, shapes = super().split(program, shapes, requests)
        for divide in split_at_long_sorts, spread_atomics, reorder_results:
            parts, launches = launches, []
            for part in parts:
                more, shapes = divide(part, shapes)
                launches += more
        return launches, shapes

    def prepare_operands(
        self, program: Program, shapes: Shapes
    ) -> tuple[list[LaunchProgram], Program, Shapes]:
        return realign_operands(program, shapes) if self.target.aligns_vectors else ([], program, shapes)

    def plan(
        self, program: Program, shapes: Shapes, requests: Requests, staging: Mapping[Buffer, bool]
    ) -> GpuPlan:
        if self.target.has_warpgroups and all(map(_suits_warpgroups, program.body.walk())):
            return for_warpgroups(
                make_gpu_plan(program, shapes, requests, staging, self.target, arrange_warpgroups)
            )
        return make_gpu_plan(program, shapes, requests, staging, self.target)

    def lower(self, stages: Stages, plan: GpuPlan) -> Code:
        target = self.target
        # On whole tiles.
        stages.run("steps", fix_steps, plan)
        stages.run("tile_quotients", share_tile_quotients, plan)
        stages.run("exponents", fold_exponents, plan.shapes)
        if not isinstance(target, VulkanTarget):  # whose `fma` may round twice
            stages.run("quotients", divide_by_rows)
        if target.maximum_drops_nan:
            stages.run("absorbed_nans", pass_over_absorbed_nans)
        stages.run("implicit_loops", add_implicit_loops, plan)
        stages.run("bounds", lower_and_peel_bounds, plan)
        stages.run("long_sums", shorten_long_sums, plan)
        stages.run("narrow", narrow_positions, plan.shapes)
        stages.run("accumulate", accumulate_in_place, plan)
        if isinstance(plan, WarpgroupPlan):
            return lower_for_warpgroups(stages, plan)
        stages.run("stage", stage_for_threads, plan)
        stages.run("iter_args", protect_iter_args, plan)
        # On register tiles.
        memories = stages.run_for_result("tile", tile, plan)
        if isinstance(plan.shapes, ListShapes):
            stages.run("lists", look_up_items, target)
        stages.run("lane_sums", keep_sums_in_lanes)
        stages.run("swizzles", swizzle_buffers, target)
        shared = stages.run_for_result("pipelining", pipeline_within_budget, plan, memories.shared)
        if isinstance(target, VulkanTarget):
            shared, target = stages.run_for_result("cooperative", use_cooperative_matrices, plan, shared)
        # Workers are few where each needs a workspace, and a list may have any number of workgroups.
        if memories.workspace or plan.may_exceed_grid or "lists" in stages:
            stages.run("workgroup_loop", loop_over_workgroups)
        stages.run("barriers", place_barriers, shared.overlapping, shared.rotating)
        if target.delays_shared_reads:
            stages.run("early_loads", load_early)
        # On pieces.
        stages.run("expand", expand, plan.threads)
        stages.run("canonicalize_pieces", canonicalize)
        stages.run("sink", sink_loads)
        if isinstance(target, VulkanTarget):
            stages.run("scalars", split_vectors)
        program = stages.program
        interface = gpu_interface(program, plan, memories.workspace, shared.places, plan.threads)
        return Code(
            plan, interface, emit_module(program, interface, target, plan.shapes, VENDORS[target.family])
        )

    def resources(self, interface: Interface, sizes: Mapping[Dim, int]) -> Resources:
        target, tiles = self.target, {spread.dim: spread.wave for spread in interface.grid}
        ends: dict[object, int] = {}
        for buffer, place in interface.shared.items():
            arena = target.has_untyped_memory or buffer.dtype
            ends[arena] = max(ends.get(arena, 0), place.stop)
        memory = f"{spelled_bytes(sum(ends.values()))} of {spelled_bytes(target.shared_bytes)}"
        if workspace := interface.scratch_bytes(sizes):
            memory += f", and {spelled_bytes(workspace)} of scratch in global memory"
        moved = dict.fromkeys(f"`{x.buffer.name}`" for x in interface.tensor_maps)
        workers = f"of {counted(interface.threads // target.threads_per_wave, 'wave')}"
        return Resources(
            tiles,
            math.prod(ceil_div(sizes[dim], tile) for dim, tile in tiles.items()),
            workers + ", in turn on one for each processor" * interface.is_persistent,
            _REGISTER_BYTES,
            f"a thread's {target.registers}",
            {"shared memory": [memory], **({"moved by TMA": [", ".join(moved)]} if moved else {})},
        )

    def device_name(self, device: torch.device) -> str:
        return torch.cuda.get_device_name(device)


def _suits_warpgroups(op: Op) -> bool:
    """A producer runs ahead of the consumers, from a loop's first tile to its last, and sees no atomic."""
    return not (isinstance(op, Previous) or (isinstance(op, Reduction) and (op.reverse or op.early_exit)))


class VulkanBackend(GpuBackend):
    launcher = VulkanLauncher
    target: VulkanTarget

    def plan(
        self, program: Program, shapes: Shapes, requests: Requests, staging: Mapping[Buffer, bool]
    ) -> GpuPlan:
        return make_gpu_plan(program, shapes, requests, staging, as_used_by(self.target, program, shapes))

    def device_name(self, device: torch.device) -> str:
        return vulkan_device().name
