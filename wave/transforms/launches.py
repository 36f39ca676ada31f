"""Decides where a kernel is cut into several launches: at long reductions that leave too little to spread."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..errors import user_location
from ..ir.core import Block, Buffer, Op, Program
from ..ir.launch import ceil_div
from ..ir.layout import Dim
from ..ir.shapes import Shapes, contiguous_strides
from ..ops.indexed import Indexed, Take, atomic_of
from ..ops.loop import GetResult, Reduction
from ..ops.memory import Read
from ..ops.mma import is_reproducible
from ..ops.reduce import Contraction, Reduce
from ..ops.scan import Scan
from ..schedule.constraints import Request, Requests
from ..schedule.plan import Plan
from ..schedule.workload import Workload, sites
from .partials import Parts, computing, in_one_loop, in_parts, resuming, slot_functions, with_parts

# In elements read.
_WORTH_A_LAUNCH = 1 << 18
_WORTH_A_PART = 1 << 14

_PARTS_PER_PROCESSOR = 4
_READS_PER_RESULT = 8
_MOST_REQUESTED_PARTS = 1024
_MUCH_SMALLER = 16
_PARTS = "parts of "


class Launch(NamedTuple):
    program: Program
    requests: Requests
    partials: tuple[Buffer, ...] = ()
    """What it leaves for later ones."""


Planner = Callable[[Program, Shapes, Requests], Plan]


def cut_into_launches(
    program: Program, shapes: Shapes, requests: Requests, planner: Planner
) -> tuple[list[Launch], Shapes]:
    """The launches in order, and the shapes with those of the partial results."""
    cutter = _Cutter(program, shapes, requests, planner)
    while any(cutter.try_cut(op, dim) for op, dim in _candidates(cutter.program, cutter.shapes)):
        pass
    rest = [Launch(cutter.program, requests)] if cutter.program.written() or not cutter.launches else []
    return [*cutter.launches, *rest], cutter.shapes


def _candidates(program: Program, shapes: Shapes) -> Iterator[tuple[Op, Dim]]:
    for op in program.body.ops:
        if isinstance(op, Reduction) and op.body.dim is not None:
            yield op, op.body.dim
        elif isinstance(op, Contraction):
            dims = (dim for dim in op.contracted if not dim.startswith(_PARTS))
            yield from ((op, dim) for dim in sorted(dims, key=lambda dim: -min(shapes.sizes[dim], 1024)))


class _Cutter:
    def __init__(self, program: Program, shapes: Shapes, requests: Requests, planner: Planner) -> None:
        self.program, self.shapes, self.requests, self.planner = program, shapes, requests, planner
        self.launches: list[Launch] = []

    def try_cut(self, op: Op, dim: Dim) -> bool:
        program, requests = self.program, self.requests
        requested = dim in requests.workgroups
        if requested:
            if not _ends_in_atomics(program, dim):
                return False
        elif (
            requests.workgroups
            or requests.waves
            or dim in requests.unspread
            or self._elements_read(program, dim) < _WORTH_A_LAUNCH
        ):
            return False
        written = program.written()
        if any(is_reproducible(x) and _is_serial(x, dim) for x in program.body.walk()):
            return False
        late = _dependents(program.body, lambda x: _is_serial(x, dim) or x.reads in written)
        loop = op if isinstance(op, Reduction) else None
        if not late.isdisjoint(_inputs(op)) or (loop is not None and not _is_divisible(loop, program)):
            return False
        if loop is None:
            ready = (x for x in program.body.ops if late.isdisjoint(x.operands))
            values: list[Op] = [x for x in ready if isinstance(x, Contraction) and dim in x.contracted]
        else:
            values = [x for x in program.body.ops if isinstance(x, GetResult) and loop in x.operands]
        return self._cut(values, loop, dim, requested)

    def _cut(self, values: Sequence[Op], loop: Reduction | None, dim: Dim, requested: bool) -> bool:
        buffers = self._buffers(values)
        first = computing(self.program, buffers, loop)
        elements = self._elements_read(first, dim)
        count, granule = self._as_requested(dim) if requested else self._as_needed(elements, values, dim)
        if count < 2 and not requested:
            return False
        workload = Workload(first, self.shapes.sizes)
        operands = list(dict.fromkeys(operand for value in values for operand in value.operands))
        only_reduces = loop is None and all(isinstance(value, Reduce) for value in values)
        if only_reduces and sum(workload.points(x.dims) for x in operands) * _MUCH_SMALLER <= elements:
            # The work lies before the reduction, and keeps its own best schedule without a loop round it.
            buffers = self._buffers(operands)
            self._add(
                computing(self.program, buffers), resuming(self.program, buffers), buffers, self.requests
            )
            return True
        if workload.work(lacking=dim) * count > workload.work() and not requested:
            return False
        if loop is None:
            # A plain reduction combines across lanes once for each step, so it takes long ones.
            plain = len(workload.contractions) == len(values) and only_reduces and not workload.loops
            first = in_one_loop(first, dim, granule if plain and dim not in self.requests.steps else None)
        step = (loop and loop.step) or 1
        parts = Parts(
            dim, f"{_PARTS}{dim} in launch {len(self.launches) + 1}", count, math.lcm(granule, step)
        )
        buffers = {value: with_parts(buffer, parts) for value, buffer in buffers.items()}
        self.shapes = replace(self.shapes, sizes={**self.shapes.sizes, parts.dim: count})
        tiles = {**self.requests.workgroups, parts.dim: Request(1, user_location())}
        requests = replace(self.requests, workgroups=tiles)
        self._add(in_parts(first, parts), resuming(self.program, buffers, loop), buffers, requests)
        return True

    def _as_requested(self, dim: Dim) -> tuple[int, int]:
        tile = self.requests.workgroups[dim].tile or _WORTH_A_PART
        return min(max(ceil_div(self.shapes.sizes[dim], tile), 1), _MOST_REQUESTED_PARTS), tile

    def _as_needed(self, elements: int, values: Sequence[Op], dim: Dim) -> tuple[int, int]:
        """How many parts, and what their length is a multiple of."""
        if elements < _WORTH_A_LAUNCH:
            return 1, 1
        plan, size = self.planner(self.program, self.shapes, self.requests), self.shapes.sizes[dim]
        workgroups = max(plan.workgroups, 1)
        if workgroups >= plan.processors or elements < _WORTH_A_LAUNCH * workgroups:
            return 1, 1
        granule = 1 << (_WORTH_A_PART * workgroups * size // elements).bit_length()
        count = min(_PARTS_PER_PROCESSOR * plan.processors // workgroups, ceil_div(size, granule))
        # The parts' results are written and read again, which must cost less than the reading itself.
        results = self._elements(values)
        return min(count, max(2, elements // (_READS_PER_RESULT * max(results, 1)))), granule

    def _elements_read(self, program: Program, dim: Dim) -> int:
        return self._elements(op for op in program.body.walk() if isinstance(op, Read) and dim in op.dims)

    def _elements(self, values: Iterable[Op]) -> int:
        return sum(math.prod(self.shapes.sizes[dim] for dim in x.dims) for x in values)

    def _buffers(self, values: Sequence[Op]) -> dict[Op, Buffer]:
        launch = len(self.launches) + 1
        return {x: Buffer(f"partial {i} of launch {launch}", x.dims, x.dtype) for i, x in enumerate(values)}

    def _add(self, first: Program, rest: Program, buffers: dict[Op, Buffer], requests: Requests) -> None:
        serial = Workload(first, self.shapes.sizes).serial
        tiles = {dim: tile for dim, tile in requests.workgroups.items() if dim not in serial}
        self.launches.append(Launch(first, replace(requests, workgroups=tiles), tuple(buffers.values())))
        static = self.shapes.static_size
        strides = {buffer: contiguous_strides([*map(static, buffer.dims)]) for buffer in buffers.values()}
        self.program, self.shapes = rest, replace(self.shapes, strides={**self.shapes.strides, **strides})


def _is_serial(op: Op, dim: Dim) -> bool:
    match op:
        case Contraction():
            return dim in op.contracted
        case Reduction():
            return dim == op.body.dim
        case Take():
            return dim in op.indexing.at
    return isinstance(op, Scan) and dim == op.dim


def _is_divisible(loop: Reduction, program: Program) -> bool:
    """Whether its tiles may run in any order, and before the rest of the kernel."""
    dim, inside = loop.body.dim or "", set(loop.body.walk())
    if not loop.covers_dim or slot_functions(loop) is None:
        return False
    per_part = _dependents(loop.body, lambda op: _is_serial(op, dim))
    if any(isinstance(op, Reduction | Take | Scan) for op in per_part):
        return False
    slopes = (
        x for op in inside if isinstance(op, Indexed) for x in op.indexing.coefficients(op.operands).values()
    )
    if not per_part.isdisjoint(slopes):
        return False  # a stride cannot differ from part to part
    for buffer in {op.reads or op.writes for op in inside} & program.written():
        kinds = {atomic_of(op) for op in program.body.walk() if buffer in (op.reads, op.writes)}
        if len(kinds) > 1 or None in kinds:
            return False
    return True


def _ends_in_atomics(program: Program, dim: Dim) -> bool:
    after = _dependents(program.body, lambda op: _is_serial(op, dim))
    effects = (site for site in sites(program.body) if site.op.has_effect)
    return all(atomic_of(site.op) for site in effects if not after.isdisjoint((site.op, *site.loops)))


def _inputs(op: Op) -> set[Op]:
    """The values from outside it that an op uses."""
    if op.region is None:
        return set(op.operands)
    inside = set(op.region.walk())
    blocks = [op.region, *filter(None, (x.region for x in inside))]
    used = [
        *(operand for x in (op, *inside) for operand in x.operands),
        *(y for b in blocks for y in b.yields),
    ]
    return set(used) - inside


def _dependents(block: Block, is_source: Callable[[Op], bool]) -> set[Op]:
    """The sources and what follows from them. A loop follows from all that is in it."""
    found: set[Op] = set()

    def visit(block: Block) -> None:
        for op in block.ops:
            inner: Sequence[Op] = ()
            if op.region is not None:
                visit(op.region)
                inner = op.region.ops + op.region.yields
            if is_source(op) or not found.isdisjoint((*op.operands, *inner)):
                found.add(op)

    visit(block)
    return found
