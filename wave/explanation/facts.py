"""Reads one launch's decisions off its plan and its stages."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

from ..analysis.sites import Site, sites
from ..backends.registry import backend_for
from ..ir.core import Block, Op, Program, postorder
from ..ir.dtypes import NAMES
from ..ir.launch import ceil_div
from ..ir.layout import Dim, Layout, Owner
from ..ops.elementwise import Elementwise
from ..ops.loop import Reduction
from ..ops.memory import Stage
from ..ops.mma import Mma
from ..ops.reduce import Contraction, Reduce
from ..ops.registers import Load, Store
from ..ops.scan import Scan
from ..pipeline import Lowered
from ..wording import counted
from .spelling import named

_OWNERS = {
    Owner.WAVE: "waves",
    Owner.LANE: "lanes",
    Owner.COPY: "a thread's vectors",
    Owner.ELEMENT: "a vector's elements",
}


class Facts:
    """One launch's part of an explanation, as lines of text. `sizes` are the call's."""

    def __init__(self, launch: Lowered, sizes: Mapping[Dim, int]) -> None:
        plan = self._plan = launch.plan
        self._interface = launch.interface
        self._sizes = {**plan.shapes.sizes, **sizes}
        self._stages = {name: x.body for name, x in launch.stages.items() if isinstance(x, Program)}
        self._backend = backend_for(plan.target)
        self._resources = self._backend.resources(launch.interface, self._sizes)
        self.lanes_in_a_wave = plan.target.threads_per_wave
        self.tiles = _main_tiles(self._stages["tile"])

    def table(self) -> dict[str, list[str]]:
        return {
            "grid": self._grid(),
            **({"chip": [self._filling()]} if self._backend.has_slow_processors else {}),
            "steps": self._steps(),
            "lanes": [line for pair in self.tiles.items() for line in self._lanes(*pair)] or ["unused"],
            "staged": [*dict.fromkeys(map(self._staged, self._sites("stage", Stage)))] or ["nothing"],
            "registers": [self._registers()],
            **self._resources.memory,
        }

    def _sites(self, stage: str, kind: type[Op]) -> list[Site]:
        return [site for site in sites(self._stages[stage]) if isinstance(site.op, kind)]

    def _grid(self) -> list[str]:
        sizes, waves, (tiles, count, workers, *_) = self._sizes, self._plan.waves, self._resources
        whole, in_turn = ({dim: min(tiles[dim], x[dim], sizes[dim]) for dim in x} for x in (tiles, waves))
        return [
            f"{counted(count, 'workgroup')} {workers}",
            *[f"a workgroup takes {self._tile(whole)}"] * bool(whole),
            *[f"in wave tiles of {self._tile(in_turn)}"] * (in_turn != whole),
        ]

    def _filling(self) -> str:
        workgroups, (_, processors) = self._resources.workgroups, self._plan.occupancy()
        if workgroups < processors:
            return f"{100 * workgroups // processors}% full: work for {workgroups} of {processors} processors"
        return f"full: {workgroups / processors:,.1f} workgroups for each of {processors} processors"

    def _steps(self) -> list[str]:
        """Each loop's step. The first stage has loops that run once, and the second the compiler's own."""
        lines = []
        for site in (*self._sites("launches", Reduction), *self._sites("implicit_loops", Reduction)):
            loop = site.op
            assert isinstance(loop, Reduction) and loop.body.dim
            dim = loop.body.dim
            step = loop.step or self._plan.steps[dim]
            how = f"in steps of {step:,}" if step < self._sizes[dim] else "in one step"
            lines.append(f"{named(dim)} {how}, at {loop.location}")
        return [*dict.fromkeys(lines)] or ["no loops"]

    def _lanes(self, op: Op, layout: Layout) -> Iterator[str]:
        extents = {dim: layout.extent(dim) for dim in layout.dims}
        yield f"{_described(op)} has a register tile of {self._tile(extents)}"
        for owner, kind in _OWNERS.items():
            if counts := [
                f"{n} along {named(dim)}" for dim in extents if (n := layout.among(dim, owner)) > 1
            ]:
                yield f"  {kind}: {', '.join(counts)}"
        if isinstance(op, Mma):
            yield f"  by {op.instruction or 'multiply-adds, with no matrix instruction'}"
        elif self._has_short_rows():
            yield "  no tensor's contiguous axis fills a vector, which is slow: try a longer last axis"

    def _has_short_rows(self) -> bool:
        rows = [self._plan.shapes.unit_dim(x) for x in self._interface.tensors if len(x.dims) > 1]
        return bool(rows) and all(dim is None or self._sizes[dim] < self._plan.width for dim in rows)

    def _staged(self, site: Site) -> str:
        plan = self._plan
        tiles = plan.waves | site.steps
        extents = plan.extents(site.steps) | {
            dim: min(n, tiles.get(dim, n)) for dim, n in self._sizes.items()
        }
        (source,) = site.op.operands
        parts = postorder([source], lambda x: isinstance(x, Contraction | Stage))
        names = {f"`{x.reads.name}`" for x in parts if x.reads}
        is_copy = len(names) == 1 and not any(
            isinstance(x, Contraction | Stage | Elementwise | Scan) for x in parts
        )
        what = names.pop() if is_copy else _described(source if source.location else site.op)
        return f"{what}, as {NAMES[site.op.dtype]}, {self._tile({dim: extents[dim] for dim in site.op.dims})}"

    def _registers(self) -> str:
        """The registers that loops carry. LLVM needs more, for addresses and operands."""
        size, loops = self._resources.register_bytes, sites(self._stages["sink"])

        def held(values: Iterable[Op]) -> int:
            return sum(ceil_div(x.type.layout.width * x.dtype.itemsize, size) for x in values)

        most = max((held(site.op.iter_args) for site in loops if isinstance(site.op, Reduction)), default=0)
        if not most:
            return "none are carried around a loop"
        return f"a loop carries up to {most} of {self._resources.registers}"

    def _tile(self, extents: Mapping[Dim, int]) -> str:
        spelled = (f"{named(dim)}={n:,}" for dim, n in extents.items() if self._sizes.get(dim) != 1)
        return " by ".join(spelled) or "one element"


def _described(op: Op) -> str:
    if isinstance(op, Elementwise | Reduce):
        return f"the {'reduction by ' * isinstance(op, Reduce)}`{op.function}` at {op.location}"
    return f"the {'product' if isinstance(op, Mma) else 'value'} at {op.location}"


def _main_tiles(body: Block) -> dict[Op, Layout]:
    """The largest result of each line's product, or else the largest value that moves to or from memory."""
    layouts: dict[Op, Layout] = {
        op: op.tile if isinstance(op, Store) else op.type.layout
        for op in body.walk()
        if isinstance(op, Mma | Load | Store)
    }

    def elements(op: Op) -> int:
        return math.prod(layouts[op].extent(dim) for dim in layouts[op].dims)

    ops = sorted((op for op in layouts if elements(op) > 1), key=elements)
    products = {op.location: op for op in ops if isinstance(op, Mma)}.values()
    return {op: layouts[op] for op in layouts if op in (products or ops[-1:])}
