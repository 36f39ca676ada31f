"""Views a kernel as tasks, and says which of them would hinder each other in one launch.

A task is an effect, or a costly value that can be stored, with what it computes on the way. The two gradients
of a product are two tasks that clash: each sums along a dimension that the other would spread.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass

from ..analysis.dependents import inputs
from ..analysis.proportion import Proportion
from ..analysis.workload import Workload
from ..ir.core import Block, Buffer, Op, Program, RegionOp
from ..ir.layout import Dim
from ..ops.indexed import Take
from ..ops.memory import Stage
from ..ops.reduce import Contraction
from ..ops.scan import Scan

_LONG = 256  # positions: fewer make only a tile or two, so spreading them gains little
_FEW = 16  # positions, which one register tile takes
_ENOUGH_TO_SPREAD = 1024  # positions, which fill a machine whatever else could be spread


@dataclass(frozen=True, eq=False)
class Task:
    root: Op
    ops: frozenset[Op]
    """The root, and what it is computed from as far as other tasks."""
    after: frozenset[Task]
    """The tasks that must not come later, for their values or for the order of a memory's accesses."""
    written: frozenset[Buffer]
    touched: frozenset[Buffer]
    serial: frozenset[Dim]
    spread: frozenset[Dim]
    """What a launch of this task alone could spread."""
    needed: frozenset[Dim]
    """The part of that which no later cut into parts could give back."""
    has_product: bool


def needed_by(roots: Iterable[Op], given: Container[Op]) -> set[Op]:
    """The roots and what they are computed from, without the `given` values and what only those need."""
    found = set(roots)
    pending = list(found)
    while pending:
        new = [x for x in inputs(pending.pop()) if x not in found and x not in given]
        found.update(new)
        pending += new
    return found


def ops_within(op: Op) -> tuple[Op, ...]:
    return (op, *op.body.walk()) if isinstance(op, RegionOp) else (op,)


class Tasks:
    def __init__(self, program: Program, proportion: Proportion, shared: Collection[Op] = ()) -> None:
        """Each of the `shared` values is a task too, which shares no launch with a product of it."""
        self.program, self.proportion, self.shared = program, proportion, shared
        self.by_root: dict[Op, Task] = {}
        self._written = program.written()
        last_write = {
            x.writes: i for i, op in enumerate(program.body.ops) for x in ops_within(op) if x.writes
        }
        for i, op in enumerate(program.body.ops):
            # What reads a memory that is written later cannot be done again at any time.
            is_ordered = any(x.writes or (x.reads and last_write.get(x.reads, 0) > i) for x in ops_within(op))
            if is_ordered or op in shared or self._is_worth_storing(op):
                self.by_root[op] = self._task(op)

    def clash(self, first: Task, second: Task) -> bool:
        """Whether they are better in two launches. `first` comes first in the program."""
        points, follows = self.proportion.points, first in second.after
        if first.root in self.shared and follows and second.has_product:
            return True
        serial = first.serial | second.serial
        if first.written & second.touched or second.written & first.touched:
            # Within a launch, workgroups that meet in a memory could not keep its accesses in order.
            apart, serial = serial, frozenset(self._workload(first.ops | second.ops).serial)
            if points([*(first.spread | second.spread) & (serial - apart)]) >= _LONG:
                return True
        is_starved = points([*(first.spread | second.spread) - serial]) < _ENOUGH_TO_SPREAD
        less, more = sorted(points([*task.spread & serial]) for task in (first, second))
        if less > _FEW and more >= _LONG and (is_starved or first.has_product or second.has_product):
            return True
        if follows:  # a row's statistics and their uses belong together, while there are rows to spread
            return is_starved and points([*first.needed & serial]) > 1
        return points([*(first.needed | second.needed) & serial]) > 1

    def _is_worth_storing(self, op: Op) -> bool:
        if isinstance(op, RegionOp):
            return all(self.proportion.is_outweighed(x.dims) for x in op.init_args)
        is_scan = type(op) is Stage and isinstance(op.source, Scan)
        return (is_scan or isinstance(op, Contraction | Take)) and op not in self.proportion.large

    def _task(self, root: Op) -> Task:
        ops = needed_by([root], self.by_root)
        inner = [x for op in ops for x in ops_within(op)]
        written = frozenset(x.writes for x in inner if x.writes)
        touched = written | self._written.intersection(x.reads for x in inner)
        used = {x for op in ops for x in inputs(op)}
        before = [
            task
            for task in self.by_root.values()
            if task.root in used or task.written & touched or task.touched & written
        ]
        workload = self._workload(ops)
        heaviest = max(workload.sites, key=workload.work_at)
        # A large value lies in scratch with all of each dimension that is not spread or looped over.
        large = {dim for op in ops & self.proportion.large if isinstance(op, Contraction) for dim in op.dims}
        spread = frozenset(large or heaviest.space).difference(workload.serial)
        return Task(
            root,
            frozenset(ops),
            frozenset(before).union(*(task.after for task in before)),
            written,
            touched,
            frozenset(workload.serial),
            spread,
            spread if large or (isinstance(root, RegionOp) and touched) else frozenset(),
            bool(workload.mmas),
        )

    def _workload(self, ops: Container[Op]) -> Workload:
        body = Block(tuple(op for op in self.program.body.ops if op in ops))
        return Workload(Program(self.program.name, body), self.proportion.shapes.sizes)
