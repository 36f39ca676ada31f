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
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from ....analysis.proportion import Proportion
from ....errors import user_location
from ....ir.builder import Builder
from ....ir.core import Buffer, Op, Program, postorder, without
from ....ir.dtypes import i1, i64
from ....ir.layout import Dim
from ....ir.shapes import Shapes
from ....ops.elementwise import POINTWISE, broadcast
from ....ops.leaves import Index, constant, size
from ....ops.loop import add_loop, add_results
from ....ops.memory import Read, Write, read, write
from ....ops.mma import Mma
from ....ops.reduce import Contraction, reduce
from ....passes.canonicalize import canonicalize
from ....passes.fission import buffer_for, may_split, reduce_rows_first, split_by_results, with_buffers
from ....passes.formulas.expressions import call
from ....passes.formulas.intervals import Interval, intersection, solve
from ....passes.launches import LaunchProgram
from ....passes.normalize import normalize
from ....passes.partials import Parts, bounds_of_parts, computing, resuming, with_parts
from ....passes.tasks import needed_by, ops_within
from ....schedule.constraints import Request, Requests
from .crossings import Crossing, Side, find_crossing


def split_with_sweep(
    program: Program, shapes: Shapes, requests: Requests
) -> tuple[list[LaunchProgram], Shapes]:
    """Like `split_by_results`, which takes what comes before the sweep and after it."""
    if not may_split(program, shapes, requests):
        return [LaunchProgram(program, requests)], shapes
    rewritten = reduce_rows_first(program, shapes)
    proportion = Proportion(rewritten, shapes)
    if (crossing := find_crossing(rewritten, proportion, requests)) is None:
        return split_by_results(program, shapes, requests)
    program, outer = rewritten, crossing.outer
    writes = _final_writes(program, crossing)
    rest = needed_by((op for op in program.body.ops if _acts(op) and op not in writes), ())
    stored = [*crossing.given, *outer.sums, *(op for op in crossing.inner.sums if op in rest)]
    buffers = {op: buffer_for(op, i, proportion) for i, op in enumerate(stored)}
    parts, own_requests = None, requests
    if crossing.parts > 1:
        parts = Parts(
            outer.dim, f"parts of {outer.dim} in a sweep", crossing.parts, crossing.steps[outer.dim]
        )
        buffers |= {op: with_parts(buffers[op], parts) for op in outer.sums}
        shapes = replace(shapes, sizes={**shapes.sizes, parts.dim: parts.number})
        own_requests = replace(requests, workgroups={parts.dim: Request(1, user_location())})
    shapes = with_buffers(shapes, buffers.values())
    before, shapes = split_by_results(
        computing(program, {x: buffers[x] for x in crossing.given}), shapes, requests
    )
    sweep = _Sweep(program, crossing, buffers, writes, parts, shapes).run()
    after, shapes = split_by_results(resuming(program, buffers, writes), shapes, requests)
    launches = [x for x in (*before, LaunchProgram(sweep, own_requests), *after) if x.program.written()]
    return [launches[0]._replace(partials=(*buffers.values(), *launches[0].partials)), *launches[1:]], shapes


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


class _Sweep:
    def __init__(
        self,
        program: Program,
        crossing: Crossing,
        buffers: Mapping[Op, Buffer],
        writes: Sequence[Write],
        parts: Parts | None,
        shapes: Shapes,
    ) -> None:
        self.name, self.crossing, self.buffers, self.writes = program.name, crossing, buffers, writes
        self.parts, self.shapes = parts, shapes
        self.builder = Builder(
            {*program.written(), *(buffers[x] for x in crossing.outer.sums)}, program.location
        )

    def run(self) -> Program:
        outer, true = self.crossing.outer, constant(True, i1)
        for op in outer.sums:
            self._computed([write(constant(0, op.dtype), true, self.buffers[op])])
        whole = self._computed([constant(0, i64), size(outer.dim)])
        bounds = bounds_of_parts(self.builder, self.parts, *whole) if self.parts else None
        self._loops(outer.looped, [], self._outer_tile, lambda: bounds)
        return normalize(canonicalize(Program(self.name, self.builder.finish())))

    def _loops(
        self,
        dims: Sequence[Dim],
        inits: Sequence[Op],
        body: Callable[[Sequence[Op]], Sequence[Op]],
        bounds: Callable[[], Sequence[Op] | None],
    ) -> Sequence[Op]:
        """`bounds` gives those of the last loop, if it has any."""
        if not dims:
            return body(inits)
        ends = (bounds() if len(dims) == 1 else None) or self._computed([constant(0, i64), size(dims[0])])

        def tile(_: Op, *iter_args: Op) -> Sequence[Op]:
            return self._loops(dims[1:], iter_args, body, bounds)

        loop = add_loop(self.builder, ends, self.crossing.steps[dims[0]], inits, tile, dims[0])
        return add_results(self.builder, loop)

    def _outer_tile(self, _: Sequence[Op]) -> Sequence[Op]:
        inner = self.crossing.inner
        zeros = self._computed([broadcast(constant(0, op.dtype), op.dims) for op in inner.sums])
        totals = self._loops(inner.looped, zeros, self._inner_tile, self._inner_bounds)
        stores = (write(op, constant(True, i1), self.buffers[op]) for op in inner.sums if op in self.buffers)
        self._computed([*self.writes, *stores], dict(zip(inner.sums, totals)))
        return []

    def _inner_tile(self, totals: Sequence[Op]) -> Sequence[Op]:
        outer, inner = self.crossing.outer, self.crossing.inner
        for op in outer.sums:
            total = call("add", read(self.buffers[op]), self._term(op, inner))
            self._computed([write(total, constant(True, i1), self.buffers[op])])
        terms = [call("add", total, self._term(op, outer)) for total, op in zip(totals, inner.sums)]
        return self._computed(terms, {x: x for x in totals})

    def _inner_bounds(self) -> Sequence[Op] | None:
        """What any row of the outer tile needs. The formula keeps its masks, so wider bounds do no harm."""
        dim, found = self.crossing.inner.dim, self._interval(self.crossing.inner.dim)
        if not found.narrows:
            return None
        ends = {"minimum": found.start or constant(0, i64), "maximum": found.stop or size(dim)}
        rows = {function: without(end.dims, self.crossing.batch) for function, end in ends.items()}
        return self._computed([reduce(f, end, rows[f]) if rows[f] else end for f, end in ends.items()])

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

    def _computed(self, roots: Sequence[Op], known: Mapping[Op, Op] | None = None) -> list[Op]:
        """Adds the expressions where the builder stands, which shares and hoists their parts."""
        values, given, add = dict(known or {}), self.crossing.given, self.builder.add
        for op in postorder(roots, lambda x: x in values or x in given):
            self.builder.location = op.location or self.builder.location
            if op in given:
                values[op] = add(broadcast(add(read(self.buffers[op])), op.dims))
            elif op not in values:
                values[op] = add(op.replace(operands=tuple(values[x] for x in op.operands)))
        return [values[x] for x in roots]
