"""Takes the sort of a long row out of its one workgroup, into launches of its own.

The first stores the keys, with all else that is costly and that both they and the rest of the kernel need, so
that both see the same numbers. `merge_sort.py` orders them. The rest then gathers from memory where it took
from scratch, and so workgroups may divide the row.
"""

from __future__ import annotations

from collections.abc import Collection

from ....analysis.dependents import dependents, sources
from ....ir.core import Buffer, Op, Program, without
from ....ir.layout import Dim
from ....ir.shapes import Shapes
from ....ops.elementwise import broadcast
from ....ops.indexed import Take
from ....ops.loop import GetResult
from ....ops.memory import Sorted, Stage, read
from ....ops.reduce import Contraction
from ....passes.base import Pass
from ....passes.canonicalize import canonicalize
from ....passes.fission import may_split, with_buffers
from ....passes.launches import LaunchProgram
from ....passes.part_counts import elements
from ....passes.partials import computing
from ....passes.takes import can_be_sampled, moved_into_reads
from ....passes.tasks import ops_within
from .merge_sort import merge_sort

_LONG = 1 << 14  # keys: more fit no processor's shared memory
_MANY_ROWS = 64  # so many fill the machine anyway, if each has no more than that
_LONGEST = 1 << 30  # each doubling of the longest row that a version serves is one more launch


def split_at_long_sorts(launch: LaunchProgram, shapes: Shapes) -> tuple[list[LaunchProgram], Shapes]:
    """The launches in order, and the shapes with those of the values that they hand on."""
    program, requests, partials = launch
    sort = next((op for op in program.body.ops if isinstance(op, Sorted) and _is_long(op, shapes)), None)
    if sort is None or not may_split(program, shapes, requests):
        return [launch], shapes
    written = program.written()
    unready = dependents(program.body, lambda op: op is sort or op.reads in written)
    handed_on = _handed_on(program, sort, unready, shapes)
    if sort.source in unready or not all(_is_like_a_tensor(x, program, shapes) for x in (sort, *handed_on)):
        return [launch], shapes
    number, along = len(shapes.strides), sort.along or ""
    buffers = {x: Buffer(f"value {number + i} for a sort", x.dims, x.dtype) for i, x in enumerate(handed_on)}
    keys = Buffer(f"keys {number}", (*without(sort.dims, [along]), along), sort.dtype)
    first = computing(program, buffers | {sort.source: keys})
    shapes = with_buffers(shapes, [*buffers.values(), keys])
    sorting, in_order, shapes = merge_sort(program, keys, shapes)
    rest = _FromMemory(program, buffers | {sort: in_order}, shapes).run()
    later, shapes = split_at_long_sorts(LaunchProgram(canonicalize(rest), requests), shapes)
    return [LaunchProgram(first, requests, (*partials, *buffers.values(), keys)), *sorting, *later], shapes


def _is_long(sort: Sorted, shapes: Shapes) -> bool:
    along = sort.along or ""
    length, is_few = shapes.sizes[along], elements([sort], shapes) < _MANY_ROWS * _LONG
    return (length > _LONG or (length == _LONG and is_few)) and shapes.largest(along) <= _LONGEST


def _takes_along_a_long_row(op: Op, shapes: Shapes) -> bool:
    """A row that is padded to be long is more than half as long."""
    return isinstance(op, Take) and any(2 * shapes.sizes[dim] > _LONG for dim in op.indexing.at)


def _handed_on(program: Program, sort: Sorted, unready: Collection[Op], shapes: Shapes) -> list[Op]:
    """What is stored beside the keys: rows that are taken from, and the costly values behind both."""
    rearranged = {
        op.source
        for op in program.body.walk()
        if isinstance(op, Take) and _takes_along_a_long_row(op, shapes)
        if type(op.source) is Stage and not can_be_sampled(op.source.source, op.indexing.at)
    }
    stages = [op for op in program.body.ops if op in rearranged and op not in unready]
    costly = {op for op in sources([sort.source, *stages]) if isinstance(op, Contraction | GetResult | Stage)}
    writers = (op for op in program.body.ops if any(x.writes for x in ops_within(op)))
    needed = sources(writers, {sort, *costly})
    return [op for op in program.body.ops if op in costly and op in needed]


def _is_like_a_tensor(value: Op, program: Program, shapes: Shapes) -> bool:
    """Whether a memory has the value's rows, and about as many elements. Attention's scores would not do."""
    rows = sorted((x for x in value.dims if shapes.largest(x) > 1), key=shapes.sizes.__getitem__)[:-1]
    tensors = (read(x) for x in program.buffers() if set(rows) <= set(x.dims))
    return any(elements([value], shapes) <= 2 * elements([x], shapes) for x in tensors)


class _FromMemory(Pass):
    def __init__(self, program: Program, buffers: dict[Op, Buffer], shapes: Shapes) -> None:
        super().__init__(program)
        self.shapes = shapes
        # What is staged may be used as it was before, too.
        self.buffers = {x.source: y for x, y in buffers.items() if type(x) is Stage} | buffers
        self.stages: dict[Op, Op] = {}
        """For the takes from a stage that is now in memory."""

    def rewrite(self, op: Op) -> Op:
        if op in self.buffers:
            value = self.add(broadcast(self.add(read(self.buffers[op])), op.dims))
            self.stages[op] = self.add(Stage(op.type, (value,)))
            return value
        if not isinstance(op, Take):
            return self.copy(op)
        take = self.on_new_operands(op).replace(source=self.stages.get(op.source, self.new[op.source]))
        moved = self._may_move(take, self.sites[op].looped) and moved_into_reads(
            self, take.source.operands[0], take.positions, dict.fromkeys(take.indexing.at, take.mask)
        )
        return self.add(broadcast(moved, op.dims) if moved else take)

    def _may_move(self, take: Take, looped: Collection[Dim]) -> bool:
        stage, along = take.source, take.indexing.at
        is_long = _takes_along_a_long_row(take, self.shapes) and set(along).isdisjoint(looped)
        return is_long and type(stage) is Stage and can_be_sampled(stage.source, along)
