"""Sums the columns of rows in the same pass that reduces and writes those rows.

    dx = (grad - x * sum(grad * x, dim=N)) * scale          for each part of M, a row at a time:
    dweight = sum(grad * x, dim=M)                              write dx
                                                                dweight += ...

Two launches would each fetch all of `grad` and `x` from memory. A later launch adds up the parts' sums.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....analysis.footprint import footprint
from ....analysis.proportion import Proportion
from ....ir.core import Op, Program, postorder, union, without
from ....ir.launch import ceil_div
from ....ir.layout import Dim
from ....ir.shapes import Shapes
from ....ops.elementwise import POINTWISE, broadcast
from ....ops.leaves import Index, constant
from ....ops.memory import Read, Write
from ....ops.reduce import Reduce
from ....passes.fission import buffer_for, split_by_results, with_buffers
from ....passes.formulas.expressions import call
from ....passes.launches import LaunchProgram
from ....passes.partials import resuming, with_parts
from ....schedule.constraints import Requests
from ..schedule.plan import processors
from .sweep_loops import SweepLoops, in_parts, stored

_LONGEST_ROW = 1 << 14  # elements: longer rows, of a few tensors, would leave L2 before their last use
_SHORTEST_PART = 32  # rows: each part's sums are written and read again
_PARTS_PER_PROCESSOR = 4  # so that the last keeps the other processors waiting only briefly


class _Rows(NamedTuple):
    sums: list[Reduce]
    writes: list[Write]
    dims: tuple[Dim, ...]
    """Those of the rows, outermost first. The last is divided into parts."""
    parts: int


def sweep_rows(
    program: Program, shapes: Shapes, requests: Requests
) -> tuple[list[LaunchProgram], Shapes] | None:
    """The sweep and what follows it, if the kernel has such sums."""
    proportion = Proportion(program, shapes)
    found = (
        x
        for x in _candidates(program, proportion)
        if {*x.dims}.isdisjoint({*requests.steps, *requests.unspread})
    )
    if (rows := next(found, None)) is None:
        return None
    dim = rows.dims[-1]
    parts, shapes, own_requests = in_parts(dim, rows.parts, 1, shapes, requests)
    buffers = {op: with_parts(buffer_for(op, i, proportion), parts) for i, op in enumerate[Op](rows.sums)}
    sweep = SweepLoops(program, (), dict.fromkeys(rows.dims, 1), {})

    def tile(totals: Sequence[Op]) -> Sequence[Op]:
        sweep.computed(rows.writes)
        return sweep.computed([call("add", *pair) for pair in zip(totals, rows.sums)], {x: x for x in totals})

    zeros = sweep.computed([broadcast(constant(0, op.dtype), x.dims) for op, x in buffers.items()])
    totals = sweep.loops(rows.dims, zeros, tile, lambda: sweep.range_of(dim, parts))
    sweep.computed([*map(stored, totals, buffers.values())], {x: x for x in totals})
    shapes = with_buffers(shapes, buffers.values())
    after, shapes = split_by_results(resuming(program, buffers, rows.writes), shapes, requests)
    return [LaunchProgram(sweep.finish(), own_requests, (*buffers.values(),)), *after], shapes


def _candidates(program: Program, proportion: Proportion) -> Iterator[_Rows]:
    ops, written, sizes = program.body.ops, program.written(), proportion.shapes.sizes
    accessed = [buffer for op in program.body.walk() for buffer in (op.reads, op.writes)]
    sums = [op for op in ops if isinstance(op, Reduce) and op.function == "add" and op.dtype.itemsize >= 4]
    writes = [op for op in ops if type(op) is Write and accessed.count(op.buffer) == 1]

    def needs(op: Op) -> list[Op]:
        return postorder(op.operands, lambda _: False)

    def is_by_rows(op: Op, dims: Sequence[Dim]) -> bool:
        """Whether a row can be computed without the others, and before the rest of the kernel."""
        return all(
            {*x.contracted}.isdisjoint(dims)
            if isinstance(x, Reduce)
            else (isinstance(x, (*POINTWISE, Index, Read)) or not x.operands) and x.reads not in written
            for x in needs(op)
        )

    for seed in sums:
        dims, space = tuple(x for x in seed.source.dims if x in seed.contracted), {*seed.space}
        own_sums = [
            x for x in sums if {*x.contracted} == {*dims} and {*x.space} == space and is_by_rows(x, dims)
        ]
        own_writes = [x for x in writes if {*dims} <= {*x.space} <= space and is_by_rows(x, dims)]
        of_sums, of_writes = ({x for op in group for x in needs(op)} for group in (own_sums, own_writes))
        row = union(*(x.contracted for x in of_writes if isinstance(x, Reduce)))
        length, batch = proportion.points(row), proportion.points(without(seed.dims, row))
        shared = (x for x in of_sums & of_writes if isinstance(x, Read) and {*x.dims} == space)
        is_shared = any(footprint(x, proportion.shapes).unit_dim in row for x in shared)
        if is_shared and {*row} <= space and 0 < length <= _LONGEST_ROW and batch:
            most = min(sizes[dims[-1]], proportion.points(dims) // _SHORTEST_PART)
            parts = min(most, ceil_div(_PARTS_PER_PROCESSOR * processors(), batch))
            if parts * batch >= processors():
                yield _Rows(own_sums, own_writes, dims, parts)
