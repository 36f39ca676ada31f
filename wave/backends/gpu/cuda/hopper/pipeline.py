"""The passes of a kernel with products by warpgroups, from where they part from other GPU kernels'."""

from __future__ import annotations

from dataclasses import replace

from .....expansion.sink import sink_loads
from .....ir.core import NO_VALUE, Block, Program, postorder
from .....ops.leaves import WorkgroupId
from .....ops.loop import Reduction
from .....passes.base import Stages
from .....passes.canonicalize import canonicalize
from .....tiling.iter_args import protect_iter_args
from ....backend import Code
from ...codegen.emit import gpu_interface
from ...passes.barriers import place_barriers
from ...passes.lane_sums import keep_sums_in_lanes
from ...passes.shared_memory import pipeline_within_budget
from ...passes.swizzle import swizzle_buffers
from ...passes.workgroup_loop import loop_over_workgroups
from .codegen import emit_for_warpgroups
from .early_loads import load_a_trip_ahead
from .early_starts import start_products_early
from .fences import publish_writes
from .ops import AwaitStores, TensorCopy, TensorLoad, TensorStore
from .order import verify_order
from .overlap import await_late, rotate_loops
from .plan import WARPGROUP, WarpgroupPlan
from .producer import as_consumer, as_producer, form_rings, join_roles
from .products import expand_for_warpgroups
from .renewal import renew_factors
from .slots import choose_slots, place_slots
from .staging import stage_for_warpgroups
from .tiling import tile_for_warpgroups


def lower_for_warpgroups(stages: Stages, plan: WarpgroupPlan) -> Code:
    stages.run("stage", stage_for_warpgroups, plan)
    stages.run("iter_args", protect_iter_args, plan)
    # On register tiles.
    memories = stages.run_for_result("tile", tile_for_warpgroups, plan)
    stages.run("lane_sums", keep_sums_in_lanes)
    stages.run("swizzles", swizzle_buffers, plan.target)
    shared = stages.run_for_result("pipelining", pipeline_within_budget, plan, memories.shared)
    loaded = {op.buffer for op in stages.program.body.walk() if isinstance(op, TensorLoad)}
    # One such workgroup fills a processor. If it stays, its producer fetches ahead while it writes a result.
    is_persistent = bool(loaded) and plan.threads > WARPGROUP and _has_even_work(stages.program)
    if is_persistent or memories.workspace or plan.may_exceed_grid:
        stages.run("workgroup_loop", loop_over_workgroups)
    stages.run("barriers", place_barriers, shared.overlapping, shared.rotating | loaded)
    slots = choose_slots(memories, shared.total, loaded if is_persistent else set())
    rings, whole = form_rings(stages.program, slots), stages.program
    if rings:
        stages.keep("producer", producer := as_producer(whole, rings, memories.dedicated))
        stages.keep("consumer", as_consumer(whole, rings, memories.dedicated))
    stages.run("early_starts", start_products_early)
    stages.run("early_loads", load_a_trip_ahead, plan.shapes.counter)
    stages.run("rotate", rotate_loops, plan.threads)
    stages.run("await_late", await_late)
    stages.run("fences", publish_writes)
    stages.run("last_stores", _await_last_stores)
    verify_order(stages.program)
    # On pieces.
    stages.run("expand", expand_for_warpgroups, plan.threads)
    stages.run("canonicalize_pieces", canonicalize)
    stages.run("sink", sink_loads)
    stages.run("renewal", renew_factors)
    threads = plan.threads
    if rings:
        producer = canonicalize(expand_for_warpgroups(producer, plan.threads))
        threads = stages.run_for_result("roles", join_roles, producer, rings, plan.threads)
    program = stages.program
    maps = dict.fromkeys(op.tensor_map for op in program.body.walk() if isinstance(op, TensorCopy))
    places = place_slots(memories, shared, slots)
    more = {"tensor_maps": tuple(maps), "is_persistent": is_persistent}
    interface = gpu_interface(program, plan, memories.workspace, places, threads, **more)
    return Code(plan, interface, emit_for_warpgroups(program, interface, plan.target, plan.shapes))


def _has_even_work(program: Program) -> bool:
    """Whether every workgroup's loops are as long. If not, the chip is better at sharing them out."""
    controls = (x for op in program.body.walk() if isinstance(op, Reduction) for x in op.controls)
    return not any(isinstance(op, WorkgroupId) for op in postorder(controls, lambda _: False))


def _await_last_stores(program: Program) -> Program:
    """Shared memory is gone once the workgroup ends."""
    stores = (op for op in program.body.walk() if isinstance(op, TensorStore))
    waits = [AwaitStores(NO_VALUE, (), op.buffer) for op in stores]
    return replace(program, body=Block((*program.body.ops, *waits[-1:])))
