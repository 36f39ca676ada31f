"""Takes a GPU's machine code, and how to launch it, out of the module that IREE compiled."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

# IREE puts a header of 64 bytes before a FlatBuffer, and both name the kind of executable.
_HEADER = re.compile(rb"(CDA1|HIP1)\0{4}.{8}\0{48}(?=.{4}\1)", re.DOTALL)

# The numbers of fields in IREE's cuda_executable_def.fbs and hip_executable_def.fbs.
_EXPORTS, _MODULES = 0, 1
_IMAGE = 0
_NAME, _BLOCK, _SHARED_BYTES, _WORDS, _BINDINGS = range(1, 6)


class DeviceCode(NamedTuple):
    image: bytes
    """PTX, or AMD's code object."""

    name: bytes
    threads: int

    shared_bytes: int
    """What a launch must ask for. AMD's code objects declare their shared memory themselves."""

    pointers: int
    words: int
    """The kernel takes 64-bit pointers, and then 32-bit words."""


def device_code(module: bytes) -> DeviceCode:
    header = _HEADER.search(module)
    assert header is not None, "the module has no code for a GPU"
    root = _Table(module, _follow(module, header.end()))
    export = root.first_table(_EXPORTS)
    return DeviceCode(
        root.first_table(_MODULES).string(_IMAGE),
        export.string(_NAME),
        export.number(_BLOCK),  # the first of three sizes
        export.number(_SHARED_BYTES),
        export.length(_BINDINGS),
        export.number(_WORDS),
    )


class _Table:
    """A FlatBuffer's table. A field that holds its default, 0, is left out."""

    def __init__(self, data: bytes, start: int) -> None:
        directory = start - struct.unpack_from("<i", data, start)[0]
        (size,) = struct.unpack_from("<H", data, directory)
        offsets = struct.unpack_from(f"<{size // 2 - 2}H", data, directory + 4)
        self._data = data
        self._places = {field: start + offset for field, offset in enumerate(offsets) if offset}

    def number(self, field: int) -> int:
        return _word(self._data, self._places[field]) if field in self._places else 0

    def length(self, field: int) -> int:
        """Of a vector or a string, which begins with it."""
        return _word(self._data, _follow(self._data, self._places[field]))

    def string(self, field: int) -> bytes:
        start = self._items(field)
        return self._data[start : start + self.length(field)]

    def first_table(self, field: int) -> _Table:
        return _Table(self._data, _follow(self._data, self._items(field)))

    def _items(self, field: int) -> int:
        return _follow(self._data, self._places[field]) + 4


def _word(data: bytes, place: int) -> int:
    return int.from_bytes(data[place : place + 4], "little")


def _follow(data: bytes, place: int) -> int:
    """A reference counts from its own place."""
    return place + _word(data, place)
