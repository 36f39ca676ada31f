"""Splits a kernel into launches where its results reduce along different dimensions.

    return mma(grad, b, dim=N), mma(a, grad, dim=M)

would be one launch that can spread neither M nor N. It becomes one for each product. `tasks.py` says what may
share a launch. A costly value that a later launch needs is stored for it, and a large one is computed again.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ..analysis.dependents import cone, inputs
from ..analysis.proportion import Proportion
from ..analysis.workload import Workload
from ..ir.core import Buffer, Op, Program, RegionOp, postorder, without
from ..ir.dtypes import i1
from ..ir.launch import ALIGNMENT
from ..ir.shapes import Shapes, contiguous_strides
from ..ops.elementwise import FUNCTIONS, POINTWISE, Broadcast, broadcast, pointwise_cost
from ..ops.indexed import Previous, Take
from ..ops.loop import GetResult
from ..ops.memory import Stage, read, write
from ..ops.mma import Mma
from ..ops.reduce import Contraction, Reduce, reduce
from ..ops.scan import Scan
from ..schedule.constraints import Requests
from .base import Pass
from .canonicalize import canonicalize
from .launches import LaunchProgram
from .tasks import Task, Tasks, needed_by
from .ties import tied_values

_WORTH_SPLITTING = 1 << 22  # scalar instructions: fewer are over before a second launch would have begun
_LONG = 256  # positions: a product over fewer is about as fast without a loop
_MOST_LAUNCHES = 12  # each takes about a second to compile
_CHEAP = 8  # instructions: a factor that takes no more is computed again as fast as it is fetched
_DIVISION = FUNCTIONS["div"].cost
_SMALL_BYTES = 1 << 30  # well within what a signed 32-bit offset reaches

Groups = list[list[Task]]


def split_by_results(
    program: Program, shapes: Shapes, requests: Requests
) -> tuple[list[LaunchProgram], Shapes]:
    """The launches in order, and the shapes with those of the values that they hand on."""
    whole = [LaunchProgram(program, requests)], shapes
    if not may_split(program, shapes, requests):
        return whole
    program = reduce_rows_first(program, shapes)
    proportion = Proportion(program, shapes)
    groups = _grouped(Tasks(program, proportion, scans := _scans_in_the_way(program, proportion)))
    if len(groups) > 1 and (shared := _shared_factors(groups, proportion)):
        groups = _grouped(Tasks(program, proportion, shared | scans))
    if not 1 < len(groups) <= _MOST_LAUNCHES:
        return whole
    contents, buffers = _contents(program, groups, proportion)
    if not all(proportion.is_outweighed(x.dims) for x in buffers):
        return whole
    if any(sum(x in ops for ops in contents) > 1 for x in tied_values(program)):
        return whole  # another launch might round it differently
    launches = []
    for ops in contents:
        part = canonicalize(_Part(program, ops, buffers).run())
        partials = tuple(buffer for buffer in buffers.values() if buffer in part.written())
        launches.append(LaunchProgram(part, requests, partials))
    return [x for x in launches if x.program.written()], with_buffers(shapes, buffers.values())


def may_split(program: Program, shapes: Shapes, requests: Requests) -> bool:
    """Whether the user has left the grid to the compiler, and there is work enough for two launches."""
    if requests.workgroups or requests.waves:
        return False
    if any(isinstance(op, Previous) for op in program.body.ops):
        return False  # it cannot be parted from its atomic
    workload = Workload(program, shapes.sizes)
    return sum(map(workload.work_at, workload.sites)) >= _WORTH_SPLITTING


def reduce_rows_first(program: Program, shapes: Shapes) -> Program:
    return _RowsFirst(program, Proportion(program, shapes)).run()


def buffer_for(value: Op, number: int, proportion: Proportion) -> Buffer:
    """Laid out like a memory of the same dimensions. Numbers go on from that of the buffers so far."""
    order = proportion.holder(value.dims) or ()
    dims = (*without(value.dims, order), *(dim for dim in order if dim in value.dims))
    return Buffer(f"value {len(proportion.shapes.strides) + number} handed on", dims, value.dtype)


def with_buffers(shapes: Shapes, buffers: Collection[Buffer]) -> Shapes:
    """The shapes, with what is known of these fresh tensors."""

    def has_whole_rows(buffer: Buffer) -> bool:
        last = buffer.dims[-1]
        return (
            shapes.static_size(last) or shapes.size_multiple(last)
        ) * buffer.dtype.itemsize % ALIGNMENT == 0

    def is_small(buffer: Buffer) -> bool:
        return math.prod(map(shapes.largest, buffer.dims)) * buffer.dtype.itemsize < _SMALL_BYTES

    strides = {x: contiguous_strides([*map(shapes.static_size, x.dims)]) for x in buffers}
    known, whole = shapes.alignment, [x for x in buffers if x.dims and has_whole_rows(x)]
    alignment = known._replace(
        rows=known.rows.union(whole),
        whole=known.whole.union(whole),
        small=known.small.union(filter(is_small, buffers)),
    )
    return replace(shapes, strides={**shapes.strides, **strides}, alignment=alignment)


class _RowsFirst(Pass):
    """A reduction of a large value over several dimensions takes one first, so the others can be spread."""

    def __init__(self, program: Program, proportion: Proportion) -> None:
        super().__init__(program)
        self.proportion = proportion

    def rewrite(self, op: Op) -> Op:
        proportion = self.proportion
        if isinstance(op, Reduce) and op.source in proportion.large and _follows_product(op, proportion):
            for dim in (dim for dim in reversed(op.source.dims) if dim in op.contracted):
                rest = without(op.contracted, [dim])
                if proportion.points(rest) > 1 and proportion.holder(without(op.source.dims, [dim])):
                    rows = self.add(reduce(op.function, self.new[op.source], [dim]))
                    return self.copy(op, source=rows, contracted=rest)
        return self.copy(op)


def _follows_product(op: Reduce, proportion: Proportion) -> bool:
    large = postorder([op.source], lambda x: x not in proportion.large)
    return any(isinstance(x, Mma) and x in proportion.large for x in large)


def _grouped(tasks: Tasks) -> Groups:
    """Each task joins the first launch that it can. Then each launch joins a later one, if it can."""
    order = {task: i for i, task in enumerate(tasks.by_root.values())}
    groups: Groups = []

    def fits(task: Task, group: Sequence[Task]) -> bool:
        return not any(tasks.clash(*sorted((task, other), key=order.__getitem__)) for other in group)

    for task in order:
        earliest = max((i for i, group in enumerate(groups) if not task.after.isdisjoint(group)), default=0)
        if (home := next((group for group in groups[earliest:] if fits(task, group)), None)) is None:
            groups.append(home := [])
        home.append(task)
    for i, group in enumerate(groups):
        for later in groups[i + 1 :]:
            if all(fits(task, later) for task in group):
                later[:0], group[:] = group, []
                break
            if not all(task.after.isdisjoint(group) for task in later):
                break
    return [group for group in groups if group]


def _scans_in_the_way(program: Program, proportion: Proportion) -> set[Op]:
    """Small scans that would keep a reduction of a large product from its loop, such as attention's."""
    found: set[Op] = set()
    for op in program.body.ops:
        if isinstance(op, Contraction) and op not in proportion.large:
            values = cone(op.inputs, dims := [x for x in op.contracted if proportion.points([x]) >= _LONG])
            if any(isinstance(x, Mma) and x in proportion.large for x in values):
                stages = (x for x in values if type(x) is Stage and x not in proportion.large)
                found.update(x for x in stages if isinstance(x.source, Scan) and x.source.dim in dims)
    return found


def _shared_factors(groups: Groups, proportion: Proportion) -> set[Op]:
    """Costly elementwise values that products of several launches take, each again for each of its tiles."""
    products = [[x for x in group if isinstance(x.root, Mma)] for group in groups]
    launches = Counter(op for group in products for op in frozenset().union(*(x.ops for x in group)))
    roots, found = {task.root for group in groups for task in group}, set()
    for factor in (x for group in products for task in group for x in task.root.operands):
        for op in postorder([factor], lambda x: launches[x] > 1 or not isinstance(x, POINTWISE)):
            if launches[op] > 1 and _can_hand_on(op, proportion) and set(op.dims) == set(factor.dims):
                tree = postorder([op], lambda x: not isinstance(x, POINTWISE))
                full = [x for x in tree if len(x.dims) == len(op.dims)]
                if sum(map(pointwise_cost, full)) > _CHEAP or not roots.isdisjoint(full):
                    found.add(op)
    return found


def _can_hand_on(op: Op, proportion: Proportion) -> bool:
    is_computed = isinstance(op, POINTWISE) and not isinstance(op, Broadcast)
    return is_computed and op.dtype != i1 and op not in proportion.large


def _contents(
    program: Program, groups: Groups, proportion: Proportion
) -> tuple[list[set[Op]], dict[Op, Buffer]]:
    """The ops of each launch, and a buffer for each value that a later one takes from it."""
    contents: list[set[Op]] = []
    done: set[Op] = set()
    for group in groups:
        own = {task.root for task in group}
        own |= {op for op in program.body.ops if isinstance(op, GetResult) and op.source in own}
        contents.append(ops := needed_by(own, done))
        # What this launch goes on to make of a value, such as a sum's reciprocal, need not be made again.
        for op in (op for op in program.body.ops if op in ops and _can_hand_on(op, proportion)):
            if any(x in own and len(x.dims) == len(op.dims) for x in op.operands):
                own.add(op)
                # Nor need a costly factor of it, which a later product would compute for each of its tiles.
                own.update(x for x in op.operands if x.dims and pointwise_cost(x) >= _DIVISION and x in ops)
        done |= own
    taken = {x for ops in contents for op in ops for x in inputs(op) if x not in ops}
    handed = [op for op in program.body.ops if op in taken]
    assert not any(isinstance(op, RegionOp) for op in handed)
    return contents, {op: buffer_for(op, i, proportion) for i, op in enumerate(handed)}


class _Part(Pass):
    """Computes the `ops`. It writes those that have a buffer, and reads what else has one."""

    def __init__(self, program: Program, ops: Collection[Op], buffers: Mapping[Op, Buffer]) -> None:
        super().__init__(program)
        self.ops, self.buffers = ops, buffers
        self.taken_from = {op.source for op in program.body.walk() if isinstance(op, Take)}

    def run(self) -> Program:
        self.copy_ops([op for op in self.program.body.ops if op in self.ops or op in self.buffers])
        return Program(self.program.name, self.builder.finish())

    def rewrite(self, op: Op) -> Op:
        if op not in self.buffers:
            return self.copy(op)
        if op in self.ops:
            self.add(write(new := self.copy(op), self.constant(True, i1), self.buffers[op]))
            return new
        value = self.add(broadcast(self.add(read(self.buffers[op])), op.dims))
        return (
            self.add(op.replace(source=value)) if isinstance(op, Stage) and op in self.taken_from else value
        )
