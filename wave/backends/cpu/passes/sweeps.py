"""Computes a large product once, where launches that sum it along different dimensions would each do so.

    scores = exp(mma(x, w, dim=K) - peak)              for each tile of N:
    dx = mma(scores, w, dim=N)                             for each tile of M:
    dw = mma(scores, x, dim=M)                                 dw += ...     in iter_args
                                                               dx += ...     in memory

Only the batch is left to spread. If that is too little, N is divided into parts with a `dx` each, which a
later launch adds up. A GPU has too many processors for either. `crossings.py` finds the sums.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from ....analysis.proportion import Proportion
from ....ir.core import Buffer, Op, Program, postorder, without
from ....ir.dtypes import i64
from ....ir.layout import Dim
from ....ir.shapes import Shapes
from ....ops.elementwise import POINTWISE, broadcast
from ....ops.leaves import Index, constant, size
from ....ops.memory import Read, Write, read
from ....ops.mma import Mma
from ....ops.reduce import Contraction, reduce
from ....passes.fission import buffer_for, reduce_rows_first, split_by_results, with_buffers
from ....passes.formulas.expressions import call
from ....passes.formulas.intervals import Interval, intersection, solve
from ....passes.launches import LaunchProgram
from ....passes.partials import Parts, computing, resuming, with_parts
from ....passes.tasks import needed_by, ops_within
from ....schedule.constraints import Requests
from .crossings import Crossing, Side, find_crossing
from .sweep_loops import SweepLoops, in_parts, stored


def sweep_product(
    program: Program, shapes: Shapes, requests: Requests
) -> tuple[list[LaunchProgram], Shapes] | None:
    """The sweep, with what comes before and after it, if the kernel has such sums."""
    program = reduce_rows_first(program, shapes)
    proportion = Proportion(program, shapes)
    if (crossing := find_crossing(program, proportion, requests)) is None:
        return None
    outer, writes = crossing.outer, _final_writes(program, crossing)
    done = *writes, *crossing.large_writes
    rest = needed_by((op for op in program.body.ops if _acts(op) and op not in done), ())
    values = [*crossing.given, *crossing.in_memory, *(op for op in crossing.inner.sums if op in rest)]
    buffers = {op: buffer_for(op, i, proportion) for i, op in enumerate(values)}
    parts, own_requests, given = None, requests, {op: buffers[op] for op in crossing.given}
    if crossing.parts > 1:
        parts, shapes, own_requests = in_parts(
            outer.dim, crossing.parts, crossing.steps[outer.dim], shapes, requests
        )
        buffers |= {op: with_parts(buffers[op], parts) for op in outer.sums}
    shapes = with_buffers(shapes, buffers.values())
    before, shapes = split_by_results(computing(program, given), shapes, requests)
    if crossing.masks:  # the sweep leaves out what is masked
        before += (_filling(program, op.buffer) for op in crossing.large_writes)
    sweep = _Sweep(program, crossing, buffers, writes, shapes).run(parts)
    after, shapes = split_by_results(resuming(program, buffers, done), shapes, requests)
    launches = [x for x in (*before, LaunchProgram(sweep, own_requests), *after) if x.program.written()]
    return [launches[0]._replace(partials=(*buffers.values(), *launches[0].partials)), *launches[1:]], shapes


def _filling(program: Program, buffer: Buffer) -> LaunchProgram:
    fill = SweepLoops(program, (), {}, {})
    fill.computed([stored(constant(0, buffer.dtype), buffer)])
    return LaunchProgram(fill.finish(), Requests())


def _acts(op: Op) -> bool:
    return any(x.has_effect for x in ops_within(op))


def _final_writes(program: Program, crossing: Crossing) -> list[Write]:
    """The writes that can follow the inner loops at once, so that their sums need no buffer."""
    found, touched, written = list[Write](), set[Buffer | None](), program.written()
    known = {*crossing.inner.sums, *crossing.given}
    for op in program.body.ops:
        if type(op) is Write and op.buffer not in touched:
            values = postorder(op.operands, known.__contains__)
            is_ready = all(
                x in known or not x.operands or isinstance(x, (*POINTWISE, Index, Read)) for x in values
            )
            fits = any(x in values and set(x.dims) == set(op.space) for x in crossing.inner.sums)
            if is_ready and fits and written.isdisjoint(x.reads for x in values):
                found.append(op)
        touched.update(buffer for x in ops_within(op) for buffer in (x.reads, x.writes))
    return found


class _Sweep(SweepLoops):
    def __init__(
        self,
        program: Program,
        crossing: Crossing,
        buffers: Mapping[Op, Buffer],
        writes: Sequence[Write],
        shapes: Shapes,
    ) -> None:
        given = {op: buffers[op] for op in crossing.given}
        super().__init__(program, [buffers[op] for op in crossing.in_memory], crossing.steps, given)
        self.crossing, self.buffers, self.writes, self.shapes = crossing, buffers, writes, shapes

    def run(self, parts: Parts | None) -> Program:
        outer, across = self.crossing.outer, self.crossing.across
        self.computed([stored(constant(0, op.dtype), self.buffers[op]) for op in self.crossing.in_memory])
        self.loops(
            (*(across.looped if across else ()), *outer.looped),
            [],
            self._outer_tile,
            lambda: self.range_of(outer.dim, parts),
        )
        return self.finish()

    def _outer_tile(self, _: Sequence[Op]) -> Sequence[Op]:
        inner = self.crossing.inner
        zeros = self.computed([broadcast(constant(0, op.dtype), op.dims) for op in inner.sums])
        totals = self.loops(inner.looped, zeros, self._inner_tile, self._inner_bounds)
        stores = (stored(op, self.buffers[op]) for op in inner.sums if op in self.buffers)
        self.computed([*self.writes, *stores], dict(zip(inner.sums, totals)))
        return []

    def _inner_tile(self, totals: Sequence[Op]) -> Sequence[Op]:
        outer, inner = self.crossing.outer, self.crossing.inner
        self.computed(self.crossing.large_writes)
        for op in self.crossing.in_memory:
            total = call("add", read(self.buffers[op]), self._term(op, inner) if op in outer.sums else op)
            self.computed([stored(total, self.buffers[op])])
        terms = [call("add", total, self._term(op, outer)) for total, op in zip(totals, inner.sums)]
        return self.computed(terms, {x: x for x in totals})

    def _inner_bounds(self) -> Sequence[Op]:
        """What any row of the outer tile needs. The formula keeps its masks, so wider bounds do no harm."""
        dim, found = self.crossing.inner.dim, self._interval(self.crossing.inner.dim)
        ends = {"minimum": found.start or constant(0, i64), "maximum": found.stop or size(dim)}
        rows = {function: without(end.dims, self.crossing.batch) for function, end in ends.items()}
        return self.computed([reduce(f, end, rows[f]) if rows[f] else end for f, end in ends.items()])

    def _interval(self, dim: Dim, rows: Iterable[Dim] | None = None) -> Interval:
        """Where the masks hold. With `rows`, only those count that vary along no other dimension."""
        facts = (x for x in self.crossing.masks if rows is None or set(x.condition.dims) <= {dim, *rows})
        return functools.reduce(intersection, (solve(x, dim, self.shapes) for x in facts), Interval())

    def _term(self, op: Contraction, other: Side) -> Op:
        """A factor's rows that every mask leaves out may hold anything, and must not meet the zeros."""

        def cleared(factor: Op) -> Op:
            found = Interval() if other.dim in factor.dims else self._interval(other.dim, factor.dims)
            if not found.narrows:
                return factor
            start = call("maximum", found.start or constant(0, i64), 0)
            stop = call("minimum", found.stop or size(other.dim), size(other.dim))
            return call("where", call("lt", start, stop), factor, constant(0, factor.dtype))

        return op.replace(operands=tuple(map(cleared, op.inputs))) if isinstance(op, Mma) else op
