"""How lists of tensors of given shapes run: which items share a launch, and what each call must check.

All that depends on shapes is done once, item by item. What depends on addresses is done for all at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from ..elements import byte_span
from ..ir.core import Buffer, Program
from ..ir.dtypes import Number
from ..ops.atomics import commute
from ..ops.indexed import atomic_of
from ..passes.canonicalize import remove_dead_code
from ..runtime.fresh import in_pytorch
from ..runtime.pages import ask_for_huge_pages, is_read_only
from ..tiling.lists import MOST_ITEMS
from .arguments import CheckedCall
from .constants import Binder
from .list_launch import Addresses, ListLaunch, packs_tensors
from .overlap import WriteCheck
from .preparation import Preparation
from .traces import Trace
from .version import Version

Columns = Mapping[str, Sequence[torch.Tensor]]
"""For each name, every item's tensor."""

_MOST_PACKED_BYTES = 1 << 26  # Vulkan promises bindings of twice this
_NO_WRITES = WriteCheck({}, {}, (), ())


def addresses_of(tensors: Sequence[torch.Tensor]) -> Addresses:
    return numpy.fromiter(map(torch.Tensor.data_ptr, tensors), numpy.int64, len(tensors))


class Item(Preparation):
    """What items with the same sizes and strides have in common."""

    def __init__(self, call: CheckedCall, trace: Trace, version: Version) -> None:
        super().__init__(version.compilation, call)
        self.trace, self.version, bound = trace, version, trace.constants.bound
        self._bind = Binder(bound, version.target, in_pytorch(call.device)) if bound else None
        self.adds_tensors = bool(self._fresh or self._bind)
        self.written = self.check_writes.written
        self.own_names = {buffer.name for buffer in call.buffers.values()}
        """The arguments that are not the same tensor as an earlier one."""
        self.written_buffers = {call.buffers[name].name for name in self.written}

    def more_tensors(self) -> dict[str, torch.Tensor]:
        """The results, the partial results and the constants."""
        tensors = {name: allocate() for name, allocate in self._fresh}
        for name in tensors.keys() & self._huge:
            ask_for_huge_pages(tensors[name])
        if self._bind:
            self._bind(tensors, _NO_WRITES)
        return tensors


class _Batch(NamedTuple):
    """Items that share their launches."""

    numbers: list[int]
    launches: list[ListLaunch]


class ListPlan:
    def __init__(self, items: Sequence[Item], columns: Columns) -> None:
        self.items = items
        self.traces = {item.trace for item in items}
        self._scalar_checks = {item.check_scalars for item in items if item.check_scalars}
        self._names, self._batches = list(columns), [*_batches(items)]
        self.left_over = sorted(set(range(len(items))).difference(*(x.numbers for x in self._batches)))
        """The items that need a plain call."""
        tensors = [x for column in columns.values() for x in column]
        self.spans = numpy.array([byte_span(x) for x in tensors])
        cells = [(name, item) for name in columns for item in items]
        self._written = [i for i, (name, item) in enumerate(cells) if name in item.written]
        # A tensor to which all items only add counts as one, since the order of the additions is free.
        totals = {
            name
            for name, column in columns.items()
            if all(x is column[0] and name in item.own_names for x, item in zip(column, items))
            and _only_accumulate(self.traces, name)
        }
        self._distinct = numpy.flatnonzero([
            self.spans[i] and name in item.own_names and (name not in totals or i % len(items) == 0)
            for i, (name, item) in enumerate(cells)
        ])  # fmt: skip
        self._constants = [x for trace in self.traces for x in trace.constants.bound.values()]
        self._lengths = numpy.array([*self.spans[self._distinct], *map(byte_span, self._constants)], int)
        is_written = [name in item.written_buffers for name, item in (cells[i] for i in self._distinct)]
        self._is_written = numpy.array(is_written + [False] * len(self._constants), bool)

    def check_scalars(self, scalars: Mapping[str, Number]) -> None:
        for check in self._scalar_checks:
            check(scalars)

    def can_write_at_once(self, tensors: Sequence[torch.Tensor], addresses: Addresses, lent: bool) -> bool:
        """Whether what is written lies apart from all else. Only `lent` memory may be read-only."""
        if not self._written:
            return True
        if lent and any(is_read_only(tensors[i], int(self.spans[i])) for i in self._written):
            return False
        starts = numpy.concatenate([addresses[self._distinct], addresses_of(self._constants)])
        order = starts.argsort()
        starts, is_written = starts[order], self._is_written[order]
        ends = starts + self._lengths[order]
        any_end, written_end = (numpy.maximum.accumulate(x)[:-1] for x in (ends, ends * is_written))
        return not (starts[1:] < numpy.where(is_written[1:], any_end, written_end)).any()

    def run(
        self, tensors: Sequence[torch.Tensor], addresses: Addresses, scalars: Mapping[str, Number]
    ) -> list[Any]:
        """Gives each item's results. `tensors` has the columns end to end."""
        count, items = len(self.items), self.items
        results: list[Any] = [None] * count
        for numbers, launches in self._batches:
            starts = dict(zip(self._names, range(0, len(tensors), count)))
            columns = {name: [tensors[start + i] for i in numbers] for name, start in starts.items()}
            places = dict(zip(self._names, addresses.reshape(-1, count)[:, numbers]))
            if items[numbers[0]].adds_tensors:
                more = [items[i].more_tensors() for i in numbers]
                for name in more[0]:
                    columns[name] = [each[name] for each in more]
                    places[name] = addresses_of(columns[name])
                for i, each in zip(numbers, more):
                    results[i] = items[i].trace.returned.pack(each)
            for launch in launches:
                launch.run(columns, places, scalars)
        left_over = set(self.left_over)
        torch.autograd.graph.increment_version(
            [tensors[i] for i in self._written if i % count not in left_over]
        )
        return results


def _only_accumulate(traces: set[Trace], name: str) -> bool:
    return commute({kind for trace in traces for kind in _accesses(trace.program, name)})


def _accesses(program: Program, name: str) -> Iterator[str | None]:
    """For each access to the argument: its function, if it is an atomic. A used result is a plain read."""
    for op in remove_dead_code(program).body.walk():
        if any(isinstance(buffer, Buffer) and buffer.name == name for buffer in (op.reads, op.writes)):
            yield atomic_of(op)


def _batches(items: Sequence[Item]) -> Iterator[_Batch]:
    groups: dict[Version, list[int]] = {}
    for i, item in enumerate(items):
        # A back end may have a way of its own for some kernels, which takes no lists.
        if all("lists" in x.stages for x in item.version.launches) and all(item.geometry.sizes.values()):
            groups.setdefault(item.version, []).append(i)
    for version, group in groups.items():
        for numbers in _in_parts(group, items):
            geometries = [items[i].geometry for i in numbers]
            launches = [x for x in version.launches if x.interface.written]
            yield _Batch(numbers, [ListLaunch(x, version.target, geometries) for x in launches])


def _in_parts(group: Sequence[int], items: Sequence[Item]) -> Iterator[list[int]]:
    part: list[int] = []
    total = 0
    for i in group:
        geometry = items[i].geometry
        largest = max((geometry.span(x) * x.dtype.itemsize for x in geometry.strides), default=0)
        size = largest * packs_tensors(items[i].version.target)
        if part and (len(part) == MOST_ITEMS or total + size > _MOST_PACKED_BYTES):
            yield part
            part, total = [], 0
        part.append(i)
        total += size
    yield part
