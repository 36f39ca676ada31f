"""Finds accesses to shared memory whose outcome depends on which wave runs first."""

from __future__ import annotations

import numpy as np

from .fault import Fault
from .values import Array

_NOBODY, _SEVERAL = -1, -2


class RaceDetector:
    """Remembers which wave has read and which has written each byte since the last barrier.

    One record stands for all workgroups for as long as they touch the same bytes, as they mostly do.
    """

    def __init__(self, name: str, size: int, waves: Array) -> None:
        self._name, self._size, self._waves = name, size, waves
        self._forget()

    def barrier(self, active: Array) -> None:
        if active.all():
            self._forget()
        else:
            self._separate(active.shape[1])
            self._history[:, active.any(axis=(0, 2))] = _NOBODY

    def read(self, offsets: Array, count: int, active: Array) -> None:
        places, waves = self._touched(offsets, count, active)
        readers, writers = self._history.reshape(2, -1)
        if self._has_writes:
            self._check(writers, places, waves, "reads", "wrote")
        earlier = readers[places]
        readers[places] = waves
        is_shared = (readers[places] != waves) | ((earlier != waves) & (earlier != _NOBODY))
        readers[places[is_shared]] = _SEVERAL

    def write(self, offsets: Array, count: int, active: Array) -> None:
        places, waves = self._touched(offsets, count, active)
        readers, writers = self._history.reshape(2, -1)
        self._check(readers, places, waves, "writes", "read")
        self._check(writers, places, waves, "writes", "wrote")
        writers[places], self._has_writes = waves, True
        self._check(writers, places, waves, "writes", "wrote")  # in this very instruction

    def _forget(self) -> None:
        self._history: Array = np.full((2, 1, self._size), _NOBODY, np.int8)
        self._has_writes = False

    def _separate(self, groups: int) -> None:
        if groups > self._history.shape[1]:
            self._history = self._history.repeat(groups, axis=1)

    def _touched(self, offsets: Array, count: int, active: Array) -> tuple[Array, Array]:
        """Indices into the history, as [byte, lane], and each lane's wave."""
        self._separate(max(offsets.shape[1], active.shape[1]))
        starts = offsets + np.arange(self._history.shape[1])[:, None] * self._size
        starts, waves, active = np.broadcast_arrays(starts, self._waves, active)
        return starts[active] + np.arange(count)[:, None], waves[active]

    def _check(self, record: Array, places: Array, waves: Array, does: str, did: str) -> None:
        others = record[places]
        clashes = (others != waves) & (others != _NOBODY)
        if clashes.any():
            byte, lane = np.argwhere(clashes)[0]
            other = "another wave" if others[byte, lane] == _SEVERAL else f"wave {others[byte, lane]}"
            raise Fault(
                f"a race: wave {waves[lane]} {does} byte {places[byte, lane] % self._size} of {self._name}, "
                f"which {other} {did} with no barrier in between",
                "A barrier is missing. Wave places them, so please report this kernel.",
            )
