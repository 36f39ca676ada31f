"""Buffers and shared memory as SPIR-V's variables, which are read and written a vector at a time.

A SPIR-V pointer cannot be cast, so a variable's type decides how wide its accesses are. A binding is declared
once for each type through which it is reached. Shared memory can have only one, and is an array of vectors.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....codegen.emit import Access
from ....codegen.math.casts import cast
from ....codegen.math.expr import Expr
from ....codegen.mlir import Value, Writer, stored_dtype, type_of
from ....ir.dtypes import DType, i32, u32
from ....ir.launch import ALIGNMENT

_MOST_ELEMENTS = 4  # of a vector in SPIR-V


class Place(NamedTuple):
    """A pointer to a scalar or a vector."""

    name: str
    dtype: DType
    width: int
    storage: str

    @property
    def type(self) -> str:
        return f"!spirv.ptr<{type_of(self.dtype, self.width)}, {self.storage}>"


class Variables:
    """A module's variables, and its accesses to them."""

    def __init__(self, out: Writer, has_memory_model: bool) -> None:
        self.out = out
        self._has_memory_model = has_memory_model
        self._access = ' ["NonPrivatePointer"]' if has_memory_model else ""
        """Under Vulkan's memory model, a barrier orders only the accesses that say so."""
        self._bound: dict[str, tuple[int, str]] = {}
        self._unbound: dict[str, str] = {}
        self.written: set[int] = set()
        """The bindings that are stored to."""
        self.shared_by_threads: set[int] = set()
        """Those in which a thread may read, after a barrier, what another has written."""

    def in_binding(self, binding: int, dtype: DType, width: int, index: Expr) -> Place:
        """Vector number `index` of the binding, seen as an array of such vectors."""
        array = f"!spirv.rtarray<{type_of(dtype, width)}, stride={width * dtype.itemsize}>"
        symbol = f"@binding{binding}_{width}x{type_of(dtype, 1)}"
        type = f"!spirv.ptr<!spirv.struct<({array} [0])>, StorageBuffer>"
        self._bound[symbol] = binding, type
        member = self.out.op("spirv.Constant 0 : i32", i32, 1)  # AccessChain rejects an arith.constant here
        place = Place(self.out.name(), dtype, width, "StorageBuffer")
        return self._chain(place, symbol, type, [member, cast(index, i32).value])

    def in_shared(self, arena: Arena, *indices: Expr) -> Place:
        """A vector of the arena, or with a second index one of its elements."""
        symbol = f"@shared_{str(arena.dtype).removeprefix('torch.')}"
        array = f"!spirv.array<{arena.vectors} x {type_of(stored_dtype(arena.dtype), arena.width)}>"
        type = self._unbound[symbol] = f"!spirv.ptr<{array}, Workgroup>"
        width = arena.width if len(indices) == 1 else 1
        place = Place(self.out.name(), stored_dtype(arena.dtype), width, "Workgroup")
        return self._chain(place, symbol, type, [cast(index, i32).value for index in indices])

    def private(self, symbol: str, pointee: str) -> str:
        """A pointer to a variable that each thread has for itself."""
        type = self._unbound[symbol] = f"!spirv.ptr<{pointee}, Private>"
        return self._address(symbol, type)

    def load(self, place: Place) -> Value:
        text = (
            f'spirv.Load "{place.storage}" {place.name}{self._access} : {type_of(place.dtype, place.width)}'
        )
        return self.out.op(text, place.dtype, place.width)

    def store(self, place: Place, x: Value) -> None:
        self.out.line(f'spirv.Store "{place.storage}" {place.name}, {x}{self._access} : {x.type}')

    def declarations(self) -> Iterator[str]:
        for symbol, (binding, type) in self._bound.items():
            # Unless told, a driver takes two variables for different memory.
            decoration = "aliased" if binding in self.written else "non_writable"
            # In the older memory model, a barrier orders no other variable.
            decoration += ", coherent" * (binding in self.shared_by_threads and not self._has_memory_model)
            yield f"spirv.GlobalVariable {symbol} bind(0, {binding}) {{{decoration}}} : {type}"
        for symbol, type in self._unbound.items():
            yield f"spirv.GlobalVariable {symbol} : {type}"

    def _address(self, symbol: str, type: str) -> str:
        self.out.line(f"{(name := self.out.name())} = spirv.mlir.addressof {symbol} : {type}")
        return name

    def _chain(self, place: Place, symbol: str, type: str, indices: Sequence[Value]) -> Place:
        element = f"{self._address(symbol, type)}[{', '.join(map(str, indices))}]"
        types = ", ".join([type, *(index.type for index in indices)])
        self.out.line(f"{place.name} = spirv.AccessChain {element} : {types} -> {place.type}")
        return place


class _Array(ABC):
    """Takes a run of elements in as few accesses as its alignment allows."""

    variables: Variables

    def read(self, out: Writer, offset: Value, dtype: DType) -> Value:
        return self.read_run(out, Access(dtype, 1, offset, 1, None))[0]

    def write(self, out: Writer, offset: Value, x: Value) -> None:
        self.write_run(out, Access(x.dtype, 1, offset, 1, None), [x])

    def read_run(self, out: Writer, access: Access) -> list[Value]:
        places = self._places(out, access)
        return [x for place in places for x in _unpacked(out, self.variables.load(place), access.dtype)]

    def write_run(self, out: Writer, access: Access, elements: Sequence[Value]) -> None:
        places = self._places(out, access)
        for place, group in zip(places, _groups(elements, len(places))):
            self.variables.store(place, _packed(out, group, place.dtype))

    @abstractmethod
    def _places(self, out: Writer, access: Access) -> list[Place]:
        """Pointers to equal parts of the run."""


class Binding(_Array):
    """Elements of less than 32 bits travel in whole words, of which a vector holds 16 bytes."""

    def __init__(self, variables: Variables, number: int) -> None:
        self.variables, self.number = variables, number

    def write_run(self, out: Writer, access: Access, elements: Sequence[Value]) -> None:
        self.variables.written.add(self.number)
        super().write_run(out, access, elements)

    def _places(self, out: Writer, access: Access) -> list[Place]:
        dtype, size = access.dtype, access.dtype.itemsize
        count = math.gcd(access.width, access.multiple, ALIGNMENT // size)
        vector = (u32, count * size // 4) if count > _MOST_ELEMENTS else (dtype, count)
        first = _vector_number(out, access.offset, count)
        return [
            self.variables.in_binding(self.number, *vector, first + i if i else first)
            for i in range(access.width // count)
        ]


class Arena(NamedTuple):
    """The shared memory for one dtype."""

    dtype: DType
    bytes: int

    @property
    def width(self) -> int:
        return min(ALIGNMENT // self.dtype.itemsize, _MOST_ELEMENTS)

    @property
    def vectors(self) -> int:
        return -(-self.bytes // (self.width * self.dtype.itemsize))


class SharedArray(_Array):
    def __init__(self, variables: Variables, arena: Arena, start: int) -> None:
        """It begins `start` bytes into the arena, at a whole vector."""
        self.variables, self.arena = variables, arena
        self._first, rest = divmod(start, arena.width * arena.dtype.itemsize)
        assert not rest

    def vector_at(self, offset: Value, after: int = 0) -> Place:
        """The vector that holds an element, or one that comes so many after it."""
        return self.variables.in_shared(self.arena, self._number(offset, after))

    def _places(self, out: Writer, access: Access) -> list[Place]:
        width = self.arena.width
        if math.gcd(access.width, access.multiple) % width == 0:
            return [self.vector_at(access.offset, i) for i in range(access.width // width)]
        return [
            self.variables.in_shared(self.arena, self._number(x), cast(Expr(out, x), u32) & width - 1)
            for x, _ in access.elements(out)
        ]

    def _number(self, offset: Value, after: int = 0) -> Expr:
        return _vector_number(self.variables.out, offset, self.arena.width) + (self._first + after)


def _vector_number(out: Writer, offset: Value, width: int) -> Expr:
    index = cast(Expr(out, offset), u32)
    return index >> width.bit_length() - 1 if width > 1 else index


def _unpacked(out: Writer, vector: Value, dtype: DType) -> list[Value]:
    parts = [out.element(vector, i) for i in range(vector.width)]
    if (count := vector.dtype.itemsize // dtype.itemsize) == 1:
        return [Value(x.name, dtype, 1) for x in parts]
    return [x for word in parts for x in _unpacked(out, _bitcast(out, word, dtype, count), dtype)]


def _packed(out: Writer, elements: Sequence[Value], dtype: DType) -> Value:
    if (count := dtype.itemsize // elements[0].dtype.itemsize) == 1:
        return out.vector_of(elements)
    words = _groups(elements, len(elements) // count)
    return out.vector_of([_bitcast(out, out.vector_of(word), dtype, 1) for word in words])


def _bitcast(out: Writer, x: Value, dtype: DType, width: int) -> Value:
    return out.op(f"spirv.Bitcast {x} : {x.type} to {type_of(dtype, width)}", dtype, width)


def _groups(elements: Sequence[Value], count: int) -> list[Sequence[Value]]:
    size = len(elements) // count
    return [elements[i : i + size] for i in range(0, len(elements), size)]
