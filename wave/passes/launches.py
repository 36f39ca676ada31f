"""Decides where a kernel is cut into several launches: at long reductions that leave too little to spread.

The sum of one long row would be one workgroup. Cut, it is a launch that sums parts, and one that sums those.
`part_counts.py` says into how many parts, `partials.py` makes the cut, and `partial_scans.py` that of a scan.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..analysis.dependents import dependents, inputs, sources
from ..analysis.merges import merges
from ..analysis.sites import sites
from ..analysis.workload import Workload
from ..errors import user_location
from ..ir.core import Buffer, Op, Program, RegionOp, Type, without
from ..ir.dtypes import i1
from ..ir.layout import Dim
from ..ir.shapes import Shapes, contiguous_strides
from ..ops.atomics import commute
from ..ops.indexed import Indexed, Take, atomic_of
from ..ops.loop import Reduction
from ..ops.mma import is_reproducible
from ..ops.reduce import Contraction, Reduce
from ..ops.scan import Scan
from ..schedule.constraints import Request, Requests
from ..schedule.dimensions import spread_dims
from ..schedule.plan import Plan
from . import part_counts
from .part_counts import Count, elements, elements_read
from .partial_scans import carrying, consumers, finishing, results_of_scan, totalling
from .partials import Parts, computing, contractions_in_parts, loop_in_parts, results_of, resuming, with_parts
from .unroll import rounds_of, unrolled

_MOST_UNROLLED_LAUNCHES = 64  # enough to bisect an f64; each is planned and loaded apart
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
    program: Program,
    shapes: Shapes,
    requests: Requests,
    planner: Planner,
    has_slow_processors: bool,
    earlier: int,
) -> tuple[list[LaunchProgram], Shapes]:
    """The launches in order, and the shapes with those of the partial results.

    Those are named by their launch, counting on from the `earlier` ones.
    """
    cutter = _Cutter(program, shapes, requests, planner, has_slow_processors, earlier)
    while cutter.cut_reduction() or (has_slow_processors and (cutter.cut_scan() or cutter.cut_rounds())):
        pass
    rest = (
        [LaunchProgram(cutter.program, requests)] if cutter.program.written() or not cutter.launches else []
    )
    return [*cutter.launches, *rest], cutter.shapes


def _reductions(ops: Iterable[Op], shapes: Shapes) -> Iterator[tuple[Op, Dim]]:
    for op in ops:
        if isinstance(op, Reduction) and op.body.dim is not None:
            yield op, op.body.dim
        elif isinstance(op, Contraction):
            dims = (dim for dim in op.contracted if not dim.startswith(_PARTS))
            yield from (
                (op, dim)
                for dim in sorted(dims, key=lambda dim: -min(shapes.sizes[dim], _LONG_ENOUGH_TO_CUT))
            )


class _Cutter:
    def __init__(
        self,
        program: Program,
        shapes: Shapes,
        requests: Requests,
        planner: Planner,
        has_slow_processors: bool,
        earlier: int,
    ) -> None:
        self.program, self.shapes, self.requests, self.planner = program, shapes, requests, planner
        self.has_slow_processors, self.earlier = has_slow_processors, earlier
        self.launches: list[LaunchProgram] = []

    @property
    def _launch(self) -> str:
        return f"launch {self.earlier + len(self.launches) + 1}"

    def cut_reduction(self) -> bool:
        return any(
            self._try_reduction(op, dim) for op, dim in _reductions(self.program.body.ops, self.shapes)
        )

    def cut_scan(self) -> bool:
        return any(self._try_scan(op) for op in self.program.body.ops if isinstance(op, Scan))

    def cut_rounds(self) -> bool:
        """A loop whose every round reduces a long row is written out, if its first round can then be cut."""
        whole = self.program
        for loop in (op for op in whole.body.ops if isinstance(op, Reduction)):
            long = {op for op, dim in _reductions(loop.body.ops, self.shapes) if self._may_cut(dim)}
            rounds = rounds_of(loop, self.shapes)
            if rounds and 0 < rounds * len(long) <= _MOST_UNROLLED_LAUNCHES:
                self.program = unrolled(whole, loop, rounds)
                if self.cut_reduction():
                    return True
                self.program = whole
        return False

    def _may_cut(self, dim: Dim) -> bool:
        """Whether the user has left the grid to the compiler, and enough is read along `dim`."""
        requests = self.requests
        is_open = not (requests.workgroups or requests.waves or dim in requests.unspread)
        return is_open and elements_read(self.program, dim, self.shapes) >= part_counts.WORTH_A_LAUNCH

    def _late(self, dim: Dim, besides: Collection[Op] = ()) -> set[Op]:
        """What a launch over parts of `dim` cannot compute."""
        program, written = self.program, self.program.written()
        if any(is_reproducible(x) and _is_serial(x, dim) for x in program.body.walk()):
            return set(program.body.walk())
        return dependents(
            program.body, lambda x: x not in besides and (_is_serial(x, dim) or x.reads in written)
        )

    def _try_reduction(self, op: Op, dim: Dim) -> bool:
        program, requested = self.program, dim in self.requests.workgroups
        if not (_ends_in_atomics(program, dim) if requested else self._may_cut(dim)):
            return False
        late, loop = self._late(dim), op if isinstance(op, Reduction) else None
        if not late.isdisjoint(inputs(op)) or (loop and not _is_divisible(loop, program)):
            return False
        ready = (x for x in program.body.ops if late.isdisjoint(x.operands))
        contractions: list[Op] = [x for x in ready if isinstance(x, Contraction) and dim in x.contracted]
        return self._cut(results_of(loop) if loop else contractions, loop, dim, requested)

    def _cut(self, values: Sequence[Op], loop: Reduction | None, dim: Dim, requested: bool) -> bool:
        buffers = self._buffers([*values, *self._handed_on(values, loop, dim)])
        first = computing(self.program, buffers, set(loop.body.walk()) if loop else ())
        reads, workload = elements_read(first, dim, self.shapes), Workload(first, self.shapes.sizes)
        follows_bounds = False
        if requested:
            count = part_counts.as_requested(self.shapes.sizes[dim], self.requests.workgroups[dim].tile)
        elif reads < part_counts.WORTH_A_LAUNCH:
            return False
        else:
            plan = self.planner(self.program, self.shapes, self.requests)
            first_plan = (
                partial(self.planner, first, *self._setting(first)) if self.has_slow_processors else None
            )
            if not (needed := part_counts.for_reduction(first, values, dim, plan, first_plan)):
                return False
            count, follows_bounds = needed, loop is not None and part_counts.has_own_parts(loop, plan)
        operands = list(dict.fromkeys(operand for value in values for operand in value.operands))
        only_reduces = loop is None and all(isinstance(value, Reduce) for value in values)
        if only_reduces and elements(operands, self.shapes) * _MUCH_SMALLER <= reads:
            # The work lies before the reduction, and keeps its own best schedule without a loop round it.
            buffers = self._buffers(operands)
            self._add(computing(self.program, buffers))
            self.program = resuming(self.program, buffers)
            return True
        if _repeats_too_much(workload, dim, count) and not requested:
            return False
        parts = self._parts(dim, count)
        if loop:
            parts = parts._replace(granule=math.lcm(parts.granule, loop.step or 1))
            self._add_loop(first, parts, loop.bound_dims if follows_bounds else None)
        else:
            # A plain reduction combines across lanes once for each step, so it takes long ones.
            others = (x for x in workload.contractions if dim not in x.contracted)
            plain = only_reduces and not workload.loops and all(map(_merges_parts, others))
            step = parts.granule if plain and dim not in self.requests.steps else None
            self._add(contractions_in_parts(first, parts, step), parts)
        buffers |= {value: with_parts(buffers[value], parts) for value in values}
        self.program = resuming(self.program, buffers, [loop] if loop else ())
        return True

    def _add_loop(self, first: Program, parts: Parts, rows: Sequence[Dim] | None) -> None:
        """`rows` are given if each one's own range is to be divided."""
        cut = loop_in_parts(first, parts, follows_bounds=rows is not None)
        # Parts seem to multiply the work that has them. That must not make another dimension worth spreading.
        shapes, requests = self._setting(first)
        workload = Workload(first, shapes.sizes)
        whole = without(workload.dims, spread_dims(workload, shapes, requests))
        self._add(cut, parts, rows or (), whole)

    def _try_scan(self, scan: Scan) -> bool:
        program, dim = self.program, scan.dim
        if not self._may_cut(dim) or dim in self.requests.steps:
            return False
        late = self._late(dim, besides=results_of_scan(program, scan))
        if not late.isdisjoint(scan.operands):
            return False
        count = part_counts.for_scan(scan, self.planner(program, self.shapes, self.requests))
        alone = Workload(computing(program, self._buffers([scan])), self.shapes.sizes)
        if count is None or _repeats_too_much(alone, dim, count):
            return False
        parts, rows = self._parts(dim, count), without(scan.dims, [dim])

        def for_each_value() -> list[Buffer]:
            return [self._buffer(i, Type(rows, x.dtype)) for i, x in enumerate(scan.values)]

        totals = for_each_value()
        self._add(totalling(program, scan, parts, totals), parts)
        totals, carries = ([with_parts(x, parts) for x in group] for group in (totals, for_each_value()))
        self._add(carrying(program, scan, totals, carries))
        writes, contractions, stored = consumers(program, scan, late)
        buffers = self._buffers([*contractions, *stored])
        self._add(finishing(computing(program, buffers, writes), scan, parts, carries), parts)
        buffers |= {value: with_parts(buffers[value], parts) for value in contractions}
        self.program = resuming(program, buffers, writes)
        return True

    def _handed_on(self, values: Sequence[Op], loop: Reduction | None, dim: Dim) -> list[Op]:
        """What this launch merges from earlier partial results, and later launches need again.

        It is stored, so that all see the same number, and a chain of launches does not redo all its merges.
        """
        body, most, cut = self.program.body, elements(values, self.shapes), {*values, *filter(None, [loop])}
        in_loop = dependents(body, lambda op: dim in op.space)  # with every result of a loop that has `dim`
        kept = {
            op
            for op in sources(values) & dependents(body, _merges_parts) - cut - in_loop
            if not any(x.startswith(_PARTS) for x in op.dims)
            if op.dtype != i1 and elements([op], self.shapes) <= most
        }
        effects = [(*site.parents, site.op)[0] for site in sites(body) if site.op.has_effect]
        needed = sources(effects, kept | cut)
        return [op for op in body.ops if op in kept and op in needed]

    def _parts(self, dim: Dim, count: Count) -> Parts:
        return Parts(dim, f"{_PARTS}{dim} in {self._launch}", *count)

    def _buffer(self, number: int, type: Type) -> Buffer:
        return Buffer(f"partial {number} of {self._launch}", type.dims, type.dtype)

    def _buffers(self, values: Sequence[Op]) -> dict[Op, Buffer]:
        return {x: self._buffer(i, x.type) for i, x in enumerate(values)}

    def _partials(self, program: Program) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in program.buffers() if buffer not in self.shapes.strides)

    def _setting(
        self, program: Program, parts: Parts | None = None, rows: Sequence[Dim] = ()
    ) -> tuple[Shapes, Requests]:
        """For a new launch, in which a workgroup takes one part, and one of the `rows`."""
        sizes, tiles = dict(self.shapes.sizes), dict(self.requests.workgroups)
        if parts:
            sizes[parts.dim] = parts.number
            tiles |= dict.fromkeys((parts.dim, *rows), Request(1, user_location()))
        shapes, serial = replace(self.shapes, sizes=sizes), Workload(program, sizes).serial
        strides = {x: contiguous_strides([*map(shapes.static_size, x.dims)]) for x in self._partials(program)}
        tiles = {dim: tile for dim, tile in tiles.items() if dim not in serial}
        return replace(shapes, strides={**shapes.strides, **strides}), replace(
            self.requests, workgroups=tiles
        )

    def _add(
        self,
        program: Program,
        parts: Parts | None = None,
        rows: Sequence[Dim] = (),
        whole: Sequence[Dim] = (),
    ) -> None:
        partials = self._partials(program)
        self.shapes, requests = self._setting(program, parts, rows)
        requests = replace(requests, unspread={*requests.unspread, *whole})
        self.launches.append(LaunchProgram(program, requests, partials))


def _repeats_too_much(workload: Workload, dim: Dim, count: Count) -> bool:
    """Each part does again all that lacks the dimension."""
    return workload.work(lacking=dim) * count.number > workload.work()


def _merges_parts(op: Op) -> bool:
    return isinstance(op, Contraction) and any(dim.startswith(_PARTS) for dim in op.contracted)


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
    if merges(loop) is None:
        return False
    per_part = dependents(loop.body, lambda op: _is_serial(op, dim))
    if any(isinstance(op, RegionOp | Take | Scan) for op in per_part):
        return False
    if not per_part.isdisjoint(x for op in inside if isinstance(op, Indexed) for x in op.strides.values()):
        return False  # a stride cannot differ from part to part
    for buffer in {op.reads or op.writes for op in inside} & program.written():
        if not commute([atomic_of(op) for op in program.body.walk() if buffer in (op.reads, op.writes)]):
            return False
    return True


def _ends_in_atomics(program: Program, dim: Dim) -> bool:
    after = dependents(program.body, lambda op: _is_serial(op, dim))
    effects = (site for site in sites(program.body) if site.op.has_effect)
    return all(atomic_of(site.op) for site in effects if not after.isdisjoint((site.op, *site.parents)))
