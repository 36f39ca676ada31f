"""Runs many items of a list in one launch, by the table that `tiling/lists.py` describes.

A binding is the lowest of the items' tensors, and the others lie at distances from it. A simulator or a
Vulkan device cannot reach the memory between tensors, so those get one copy that holds them all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy
import torch

from ..backends.registry import backend_for
from ..ir.core import Buffer, Program
from ..ir.dtypes import Number
from ..ir.launch import ALIGNMENT, Source, Spread, round_up
from ..pipeline import Lowered
from ..runtime.geometry import Geometry
from ..targets.target import Target
from ..tiling.lists import MOST_ITEMS, columns_of, table_for, tensors_of, unit_of_distance

Addresses = numpy.typing.NDArray[numpy.int64]

_WORKGROUPS = "workgroups of all items"
_CYCLES_OF_A_WORKGROUP = 1e6  # so many that a CPU wakes its threads, which costs less than one item's checks


def packs_tensors(target: Target) -> bool:
    return target.simulated or target.copies_tensors


class InPlace:
    """The items' tensors for one buffer, where they are."""

    def __init__(self, buffer: Buffer, items: Sequence[Geometry]) -> None:
        self._leads = [item.misalignments.get(buffer, 0) for item in items]
        self._lead_bytes = numpy.array(self._leads) * buffer.dtype.itemsize
        self.length = 1
        """The elements that a launch must provide for."""

    def bind(self, tensors: Sequence[torch.Tensor], addresses: Addresses) -> tuple[torch.Tensor, Addresses]:
        """The binding, and the bytes from it to each tensor's aligned start."""
        starts = addresses - self._lead_bytes
        lowest = tensors[first := starts.argmin()]
        if lead := self._leads[first]:
            lowest = lowest.detach().as_strided((1,), (1,), lowest.storage_offset() - lead)
        return lowest, starts - starts[first]

    def write_back(self, binding: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
        pass


class Packed(InPlace):
    """The items' tensors for one buffer, copied end to end. Each keeps its strides and its alignment."""

    def __init__(self, buffer: Buffer, items: Sequence[Geometry]) -> None:
        super().__init__(buffer, items)
        self._dtype, self._spans = buffer.dtype, [item.span(buffer) for item in items]
        vector = ALIGNMENT // buffer.dtype.itemsize
        lengths = (round_up(lead + span, vector) for lead, span in zip(self._leads, self._spans))
        *self._starts, self.length = accumulate(lengths, initial=0)

    def bind(self, tensors: Sequence[torch.Tensor], addresses: Addresses) -> tuple[torch.Tensor, Addresses]:
        binding = torch.empty(self.length, dtype=self._dtype, device="cpu")
        starts = self._shared_starts(tensors)
        for tensor, start, lead, span in zip(tensors, starts, self._leads, self._spans):
            binding.narrow(0, start + lead, span).copy_(tensor.data.as_strided((span,), (1,)))
        return binding, numpy.array(starts) * self._dtype.itemsize

    def write_back(self, binding: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
        for tensor, start, lead in zip(tensors, self._shared_starts(tensors), self._leads):
            tensor.data.copy_(binding.as_strided(tensor.shape, tensor.stride(), start + lead))

    def _shared_starts(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Items that add to one tensor must add to one copy."""
        first: dict[int, int] = {}
        return [first.setdefault(id(tensor), start) for tensor, start in zip(tensors, self._starts)]


class ListLaunch:
    """One of a version's launches, for items of these geometries."""

    def __init__(self, lowered: Lowered, target: Target, items: Sequence[Geometry]) -> None:
        program, interface, backend = lowered.stages["tile"], lowered.interface, backend_for(target)
        assert isinstance(program, Program)
        self._device, self._table = items[0].device, table_for(target)
        kind = Packed if packs_tensors(target) else InPlace
        self._tensors = [
            (x.name, kind(x, items), unit_of_distance(x, target), x in interface.written)
            for x in tensors_of(program)
        ]
        columns, rows, counts = columns_of(program), [], []
        for item in items:
            tiles, count, *_ = backend.resources(interface, item.sizes)
            values = item.values() | {Source("tile", dim): tile for dim, tile in tiles.items()}
            values |= {Source("offset", x.name): lead for x, lead in item.misalignments.items()}
            rows += [values.get(source, 0) for source in columns]
            counts.append(count)
        *firsts, total = accumulate(counts, initial=0)
        entries = [*firsts, *[total] * (MOST_ITEMS - len(firsts)), *rows]
        self._entries = torch.tensor(entries, dtype=self._table.dtype, device="cpu").numpy()
        self._row_length = len(columns)

        # To the launcher, this is a kernel on flat tensors, with one dimension of workgroups.
        lengths = {name: tensors.length for name, tensors, *_ in self._tensors}
        lengths[self._table.name] = len(entries)
        flat = {x: x._replace(dims=(f"elements of {x.name}",), is_padded=False) for x in interface.tensors}
        interface = replace(
            interface,
            bindings=[flat.get(x, x) for x in interface.bindings],
            written=frozenset(flat[x] for x in interface.written),
            grid=[Spread(_WORKGROUPS, 1, 1, 1)],
            work=[(_CYCLES_OF_A_WORKGROUP, (_WORKGROUPS,))],
        )
        sizes = {dim: max(item.sizes[dim] for item in items) for dim in items[0].sizes}  # for scratch
        sizes |= {x.dims[0]: lengths[x.name] for x in flat.values()} | {_WORKGROUPS: total}
        self._launcher = backend.launcher(lowered.mlir, interface, target)
        strides: dict[Buffer, tuple[int, ...]] = dict.fromkeys(flat.values(), (1,))
        self._launch = self._launcher.prepare(Geometry(sizes, strides, {}, self._device))

    def run(
        self,
        tensors: Mapping[str, Sequence[torch.Tensor]],
        addresses: Mapping[str, Addresses],
        scalars: Mapping[str, Number],
    ) -> None:
        entries, bindings = self._entries.copy(), {}
        for column, (name, placed, unit, _) in enumerate(self._tensors):
            bindings[name], distances = placed.bind(tensors[name], addresses[name])
            entries[MOST_ITEMS + column :: self._row_length] = distances // unit
        table = torch.from_numpy(entries)
        if self._device.type != "cpu":  # from pinned memory, the copy waits for nothing
            table = table.pin_memory().to(self._device, non_blocking=True)
        self._launch.run(bindings | {self._table.name: table}, scalars)
        for name, placed, _, is_written in self._tensors:
            if is_written:
                placed.write_back(bindings[name], tensors[name])
