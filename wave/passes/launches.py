"""Decides where a kernel is cut into several launches: at long reductions that leave too little to spread.

The sum of one long row would be one workgroup. Cut, it is a launch that sums parts, and one that sums those.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..analysis.sites import sites
from ..analysis.workload import Workload
from ..errors import user_location
from ..ir.core import Block, Buffer, Op, Program, RegionOp, uses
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
from .partials import Parts, carried_functions, computing, in_one_loop, in_parts, resuming, with_parts

_WORTH_A_LAUNCH = 1 << 18  # elements read: fewer take less time than a second launch
_WORTH_A_PART = 1 << 14  # elements read: fewer take less time than starting a workgroup
_PARTS_PER_PROCESSOR = 4  # so that the last part keeps the other processors waiting only briefly
_READS_PER_RESULT = 8  # partial results are written and read again, which must cost less than the reading
_MOST_REQUESTED_PARTS = 1024  # the next launch reduces them in one workgroup
_MUCH_SMALLER = 16  # an operand this much smaller than what is read for it is cheap to store whole
_LONG_ENOUGH_TO_CUT = 1024  # among dimensions this long, the outermost is cut
_PARTS = "parts of "


class LaunchProgram(NamedTuple):
    program: Program
    requests: Requests
    partials: tuple[Buffer, ...] = ()
    """The buffers that it fills for later launches."""


Planner = Callable[[Program, Shapes, Requests], Plan]


def cut_into_launches(
    program: Program, shapes: Shapes, requests: Requests, planner: Planner
) -> tuple[list[LaunchProgram], Shapes]:
    """The launches in order, and the shapes with those of the partial results."""
    cutter = _Cutter(program, shapes, requests, planner)
    while any(cutter.try_cut(op, dim) for op, dim in _candidates(cutter.program, cutter.shapes)):
        pass
    rest = (
        [LaunchProgram(cutter.program, requests)] if cutter.program.written() or not cutter.launches else []
    )
    return [*cutter.launches, *rest], cutter.shapes


def _candidates(program: Program, shapes: Shapes) -> Iterator[tuple[Op, Dim]]:
    for op in program.body.ops:
        if isinstance(op, Reduction) and op.body.dim is not None:
            yield op, op.body.dim
        elif isinstance(op, Contraction):
            dims = (dim for dim in op.contracted if not dim.startswith(_PARTS))
            yield from (
                (op, dim)
                for dim in sorted(dims, key=lambda dim: -min(shapes.sizes[dim], _LONG_ENOUGH_TO_CUT))
            )


class _Cutter:
    def __init__(self, program: Program, shapes: Shapes, requests: Requests, planner: Planner) -> None:
        self.program, self.shapes, self.requests, self.planner = program, shapes, requests, planner
        self.launches: list[LaunchProgram] = []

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
        workgroups, processors = plan.occupancy()
        workgroups = max(workgroups, 1)
        if workgroups >= processors or elements < _WORTH_A_LAUNCH * workgroups:
            return 1, 1
        granule = 1 << (_WORTH_A_PART * workgroups * size // elements).bit_length()
        count = min(_PARTS_PER_PROCESSOR * processors // workgroups, ceil_div(size, granule))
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
        self.launches.append(
            LaunchProgram(first, replace(requests, workgroups=tiles), tuple(buffers.values()))
        )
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
    """Whether the loop's tiles may run in any order, and before the rest of the kernel."""
    dim, inside = loop.body.dim or "", set(loop.body.walk())
    if not loop.covers_dim or carried_functions(loop) is None:
        return False
    per_part = _dependents(loop.body, lambda op: _is_serial(op, dim))
    if any(isinstance(op, RegionOp | Take | Scan) for op in per_part):
        return False
    if not per_part.isdisjoint(x for op in inside if isinstance(op, Indexed) for x in op.strides.values()):
        return False  # a stride cannot differ from part to part
    for buffer in {op.reads or op.writes for op in inside} & program.written():
        kinds = {atomic_of(op) for op in program.body.walk() if buffer in (op.reads, op.writes)}
        if len(kinds) > 1 or None in kinds:
            return False
    return True


def _ends_in_atomics(program: Program, dim: Dim) -> bool:
    after = _dependents(program.body, lambda op: _is_serial(op, dim))
    effects = (site for site in sites(program.body) if site.op.has_effect)
    return all(atomic_of(site.op) for site in effects if not after.isdisjoint((site.op, *site.parents)))


def _inputs(op: Op) -> set[Op]:
    """The values that an op uses, its body included, and does not make itself."""
    if not isinstance(op, RegionOp):
        return set(op.operands)
    return {*op.operands, *uses(op.body)} - set(op.body.walk())


def _dependents(block: Block, is_source: Callable[[Op], bool]) -> set[Op]:
    """The sources and what follows from them. A loop follows from all that is in it."""
    found: set[Op] = set()

    def visit(block: Block) -> None:
        for op in block.ops:
            inner: Sequence[Op] = ()
            if isinstance(op, RegionOp):
                visit(op.body)
                inner = op.body.ops + op.body.yields
            if is_source(op) or not found.isdisjoint((*op.operands, *inner)):
                found.add(op)

    visit(block)
    return found
