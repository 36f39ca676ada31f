"""Bindings, shared memory and private memory, with every access checked.

A pointer's top bits say which region it came from, so an access that strays is caught even where
real addresses would put it inside a neighbour.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from .fault import Fault, unknown
from .ir import Type, round_up
from .races import RaceDetector
from .values import BYTE, Array, bitcast, dtype_of, select, uniform

_OFFSET_BITS = 54
_MOST_REGIONS = 1 << 64 - _OFFSET_BITS
_WIDEST_WORD = 8
_ATOMIC_WORD = 4
_GARBAGE = 0xFF  # a NaN in every float type

Change = Callable[..., Array]
"""Takes a region's elements, then each lane's index and operands. Gives what each lane found there."""


def _base(region: int) -> int:
    """In the middle of the region's addresses, to leave room for negative offsets."""
    return (2 * region + 1) << _OFFSET_BITS - 1


def address_of(region: int) -> Array:
    if region >= _MOST_REGIONS:
        raise unknown(f"how to keep more than {_MOST_REGIONS} buffers apart")
    return uniform(_base(region), np.uint64)


@dataclass(eq=False)
class Region:
    name: str
    size: int
    data: Array
    """Bytes, padded so that they can be viewed as words of any width."""

    is_writable: bool = True
    origins: Array = field(default_factory=lambda: uniform(0, np.int64))
    """Where in the data each thread's copy starts."""

    races: RaceDetector | None = None

    @staticmethod
    def holding(name: str, contents: Array, is_writable: bool) -> Region:
        """One copy for all threads."""
        data = np.zeros(round_up(len(contents), _WIDEST_WORD), np.uint8)
        data[: len(contents)] = contents
        return Region(name, len(contents), data, is_writable)

    @staticmethod
    def unwritten(name: str, size: int, owners: Array, races: RaceDetector | None = None) -> Region:
        """A copy for each of the owners, which are numbered from 0."""
        stride = round_up(size, _WIDEST_WORD)
        return Region(
            name, size, np.full(owners.size * stride, _GARBAGE, np.uint8), True, owners * stride, races
        )


class Memory:
    def __init__(self, regions: Sequence[Region], first_group: int) -> None:
        self._regions, self._first_group = regions, first_group

    def load(self, pointers: Array, type: Type, alignment: int, active: Array) -> Array:
        words, loaded = _words(type, alignment), None
        for region, offsets, lanes in self._resolve(pointers, type, alignment, active, "read"):
            if region.races:
                region.races.read(offsets, type.stored_bytes, lanes)
            data, indices = _indexed(region, offsets, words)
            part = data.take(indices)
            loaded = part if loaded is None else select(lanes, part, loaded)
        assert loaded is not None
        return bitcast(loaded, words, type)

    def store(self, pointers: Array, value: Array, type: Type, alignment: int, active: Array) -> None:
        words = _words(type, alignment)
        for region, offsets, lanes in self._resolve(pointers, type, alignment, active, "write"):
            self._check_writable(region, lanes)
            if region.races:
                region.races.write(offsets, type.stored_bytes, lanes)
            data, indices = _indexed(region, offsets, words)
            indices, stored, chosen = np.broadcast_arrays(indices, bitcast(value, type, words), lanes)
            if lanes.size > 1:
                indices, stored = indices[chosen], stored[chosen]
            data[indices] = stored

    def update(
        self, pointers: Array, operands: Sequence[Array], type: Type, active: Array, change: Change
    ) -> Array:
        """An atomic access. Gives what each lane found.

        It may cover a buffer's last bytes with a whole word, if it leaves the rest of that word as it is.
        """
        shape = np.broadcast_shapes(pointers.shape, active.shape, *(x.shape for x in operands))
        found = np.zeros(shape, dtype_of(type))
        for region, offsets, lanes in self._resolve(pointers, type, type.size, active, "update"):
            self._check_writable(region, lanes)
            if region.races:
                raise unknown("atomics on shared memory")
            data, indices = _indexed(region, offsets, type)
            chosen = np.broadcast_to(lanes, shape)
            flat = (np.broadcast_to(x, shape)[chosen] for x in (indices, *operands))
            found[chosen] = change(data.view(found.dtype), *flat)
            if region.data[region.size :].any():
                raise Fault(
                    f"out-of-bounds update: an atomic changes bytes past the end of {region.name}, "
                    f"which has {region.size} bytes",
                    _CHECK_INDICES,
                )
        return found

    def barrier(self, active: Array) -> None:
        for region in self._regions:
            if region.races:
                region.races.barrier(active)

    def _resolve(
        self, pointers: Array, type: Type, alignment: int, active: Array, access: str
    ) -> Iterator[tuple[Region, Array, Array]]:
        """Each region that active lanes point into, the offsets, and those lanes. Others get offset 0."""
        numbers = pointers >> _OFFSET_BITS
        present = numbers if active.size == 1 else np.extract(*np.broadcast_arrays(active, numbers))
        is_mixed = present.min() != present.max()
        for number in np.unique(present).tolist() if is_mixed else [present.item(0)]:
            lanes = active & (numbers == number) if is_mixed else active
            if not 0 < number < len(self._regions):
                raise Fault(
                    f"out-of-bounds {access}: {self._thread(lanes)} uses an address far from any buffer",
                    _CHECK_INDICES,
                )
            region = self._regions[number]
            offsets = select(lanes, (pointers - _base(number)).view(np.int64), 0)
            self._check(region, offsets, type.stored_bytes, alignment, lanes, access)
            yield region, offsets, lanes

    def _check(
        self, region: Region, offsets: Array, count: int, alignment: int, lanes: Array, access: str
    ) -> None:
        all_bits = int(np.bitwise_or.reduce(offsets, axis=None))
        end = round_up(region.size, _ATOMIC_WORD) if access == "update" else region.size
        if all_bits < 0 or offsets.max() + count > end:
            wrong = (offsets < 0) | (offsets + count > end)
            problem, detail, way_out = "out-of-bounds", f"which has {region.size} bytes", _CHECK_INDICES
        elif all_bits % alignment:
            wrong = offsets % alignment != 0
            problem, detail = "misaligned", f"with an instruction that needs a multiple of {alignment}"
            way_out = "Wave works out alignments, so please report this kernel."
        else:
            return
        wrong, offsets = np.broadcast_arrays(wrong & lanes, offsets)
        raise Fault(
            f"{problem} {access}: {self._thread(wrong)} {access}s {count} bytes "
            f"at offset {offsets[wrong][0]} of {region.name}, {detail}",
            way_out,
        )

    def _check_writable(self, region: Region, lanes: Array) -> None:
        if not region.is_writable:
            raise Fault(
                f"{self._thread(lanes)} writes to {region.name}, which the launch takes to be read-only",
                "Wave works out what a kernel writes, so please report this kernel.",
            )

    def _thread(self, lanes: Array) -> str:
        _, group, thread = np.argwhere(lanes)[0]
        return f"thread {thread} of workgroup {self._first_group + group}"


_CHECK_INDICES = "If the kernel's own indices are right, the fault is Wave's: please report this kernel."


def _words(type: Type, alignment: int) -> Type:
    """The vector of integers as which a value moves: its own elements, if their addresses allow."""
    if type.bits in (16, 32, 64) and alignment * 8 >= type.bits:
        return Type("int", type.bits, type.length)
    return BYTE._replace(length=type.stored_bytes)


def _indexed(region: Region, offsets: Array, words: Type) -> tuple[Array, Array]:
    width = words.bits // 8
    shift = width.bit_length() - 1
    indices = (offsets >> shift) + np.arange(words.length)[:, None, None] + (region.origins >> shift)
    return region.data.view(f"u{width}"), indices
