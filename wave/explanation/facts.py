"""Reads one launch's decisions off its plan and its stages."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import torch

from ..ir.core import Block, Op, Program, tree
from ..ir.dtypes import NAMES
from ..ir.launch import ceil_div, scratch_bytes
from ..ir.layout import Dim, Layout, Owner
from ..ops.elementwise import Elementwise
from ..ops.loop import Reduction
from ..ops.memory import Stage
from ..ops.mma import Mma
from ..ops.reduce import Contraction
from ..ops.registers import Load, Store
from ..pipeline import Lowered
from ..runtime.grid import divide
from ..schedule.plan import Plan
from ..schedule.workload import Site, sites
from ..targets.cpu import CpuTarget
from ..targets.gpu import GpuTarget
from .work import spelled_bytes


class Facts:
    """Each list holds lines of text. `sizes` are the call's."""

    def __init__(self, launch: Lowered, sizes: Mapping[Dim, int]) -> None:
        plan = launch.stages["schedule"]
        assert isinstance(plan, Plan)
        self._plan, self._interface = plan, launch.interface
        self._sizes = {**plan.shapes.sizes, **sizes}
        self._stages = {name: x.body for name, x in launch.stages.items() if isinstance(x, Program)}
        self.is_gpu = isinstance(plan.target, GpuTarget)
        self.lanes_in_a_wave = plan.target.threads_per_wave
        self.main_op, self.layout = _main_tile(self._stages["tile"])

    def table(self) -> dict[str, list[str]]:
        return {
            "grid": self._grid(),
            "steps": self._steps(),
            "lanes": self._lanes(),
            "staged": [*dict.fromkeys(map(self._staged, self._sites("stage", Stage)))] or ["nothing"],
            "registers": [self._registers()],
            "shared memory" if self.is_gpu else "scratch": [self._scratch()],
        }

    def _sites(self, stage: str, kind: type[Op]) -> list[Site]:
        return [site for site in sites(self._stages[stage]) if isinstance(site.op, kind)]

    def _grid(self) -> list[str]:
        interface, sizes, waves = self._interface, self._sizes, self._plan.waves
        if self.is_gpu:
            tiles, count = waves, math.prod(ceil_div(sizes[dim], tile) for dim, tile in waves.items())
            each = f"of {_counted(interface.threads // self.lanes_in_a_wave, 'wave')}"
        else:
            tiles, count, workers = divide(interface, sizes, torch.get_num_threads())
            each = f"on {_counted(workers, 'thread')}"
        whole, in_turn = ({dim: min(tiles[dim], x[dim], sizes[dim]) for dim in x} for x in (tiles, waves))
        return [
            f"{_counted(count, 'workgroup')} {each}",
            *[f"each takes {self._tile(whole)}"] * bool(whole),
            *[f"in wave tiles of {self._tile(in_turn)}"] * (in_turn != whole),
        ]

    def _steps(self) -> list[str]:
        loops = (site.op for site in self._sites("implicit_loops", Reduction))
        lines = [
            f"{dim} in steps of {min(x.step, self._sizes[dim]):,}, at {x.location}"
            for x in loops
            if isinstance(x, Reduction) and x.step and (dim := x.body.dim)
        ]
        return [*dict.fromkeys(lines)] or ["none: what the grid leaves is taken whole"]

    def _lanes(self) -> list[str]:
        layout, op = self.layout, self.main_op
        if op is None:
            return ["nothing: it works on single elements"]

        def along(*owners: Owner) -> str:
            counts = {dim: math.prod(layout.among(dim, owner) for owner in owners) for dim in layout.dims}
            return ", ".join(f"{n} along {dim}" for dim, n in counts.items() if n > 1)

        kinds = {"waves": Owner.WAVE, "lanes": Owner.LANE, "a vector's elements": Owner.ELEMENT}
        extents = {dim: layout.extent(dim) for dim in layout.dims}
        what = "product" if isinstance(op, Mma) else "value"
        instruction = isinstance(op, Mma) and (op.use or op.dot)
        return [
            f"the {what} at {op.location} has a register tile of {self._tile(extents)}",
            *(f"{kind}: {along(owner)}" for kind, owner in kinds.items() if along(owner)),
            *[f"by the instruction {instruction}"] * bool(instruction),
        ]

    def _staged(self, site: Site) -> str:
        plan = self._plan
        tiles = plan.waves | site.steps
        extents = plan.extents(site.steps) | {
            dim: min(n, tiles.get(dim, n)) for dim, n in self._sizes.items()
        }
        (source,) = site.op.operands
        parts = tree([source], lambda x: isinstance(x, Contraction | Stage))
        names = {f"`{x.reads.name}`" for x in parts if x.reads}
        is_copy = len(names) == 1 and not any(isinstance(x, Contraction | Stage | Elementwise) for x in parts)
        what = names.pop() if is_copy else f"the value at {source.location}"
        return f"{what}, as {NAMES[site.op.dtype]}, {self._tile({dim: extents[dim] for dim in site.op.dims})}"

    def _registers(self) -> str:
        """The back end adds those for addresses and operands."""
        target, loops = self._plan.target, sites(self._stages["sink"])
        size = target.vector_bytes if isinstance(target, CpuTarget) else 4

        def held(values: Iterable[Op]) -> int:
            return sum(ceil_div(x.type.layout.width * x.dtype.itemsize, size) for x in values)

        most = max((held(site.op.iter_args) for site in loops if isinstance(site.op, Reduction)), default=0)
        if not most:
            return "no loop carries any"
        if isinstance(target, CpuTarget):
            return f"a loop carries up to {most} of {target.vector_registers} vector registers"
        assert isinstance(target, GpuTarget)
        return f"a loop carries up to {most} of a thread's {target.registers}"

    def _scratch(self) -> str:
        interface, target = self._interface, self._plan.target
        workspace = sum(scratch_bytes(x, self._sizes.__getitem__) for x in interface.workspace)
        if not isinstance(target, GpuTarget):
            return f"{spelled_bytes(workspace)} for each thread"
        ends: dict[object, int] = {}
        for buffer, place in interface.shared.items():
            arena = target.has_untyped_memory or buffer.dtype
            ends[arena] = max(ends.get(arena, 0), place.stop)
        more = f", and {spelled_bytes(workspace)} of scratch in global memory" * bool(workspace)
        return f"{spelled_bytes(sum(ends.values()))} of {spelled_bytes(target.shared_bytes)}{more}"

    def _tile(self, extents: Mapping[Dim, int]) -> str:
        spelled = (f"{dim}={n:,}" for dim, n in extents.items() if self._sizes.get(dim) != 1)
        return " by ".join(spelled) or "one element"


def _main_tile(body: Block) -> tuple[Op | None, Layout]:
    """The largest result of a product, or else the largest value that moves to or from memory."""
    layouts: dict[Op, Layout] = {
        op: op.layout if isinstance(op, Store) else op.type.layout
        for op in body.walk()
        if isinstance(op, Mma | Load | Store)
    }

    def elements(op: Op) -> int:
        return math.prod(layouts[op].extent(dim) for dim in layouts[op].dims)

    ops = [op for op in layouts if elements(op) > 1]
    main = max(ops, key=lambda op: (isinstance(op, Mma), elements(op)), default=None)
    return main, Layout() if main is None else layouts[main]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
