"""Writes MLIR as text, one function body at a time.

Text, rather than IREE's Python bindings, keeps the compiler out of the user's process: nothing to
import on the way to `.mlir`, and no native state that a `fork` or a second thread could corrupt.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..errors import Location
from ..ir.dtypes import NAMES, DType, Number, bf16, convert, f16, f32, f64, i1, i8, i16, i64, rounded, u32

# MLIR's integers have no sign. bf16 and the 8-bit floats are integers too, which hold their bits: IREE's own
# emulation of them does not cover every op we emit.
ELEMENT_TYPES = {x: name if x in (i1, f16, f32, f64) else f"i{8 * x.itemsize}" for x, name in NAMES.items()}
BITS: dict[int, DType] = {1: i8, 2: i16, 4: u32, 8: i64}
"""An integer dtype of so many bytes."""

# For a step of a lowering that is marked `overridable`, what a target emits in its place.
# A key is the step, or the step and the one dtype to replace it for.
Overrides = Mapping[Callable[..., Any] | tuple[Callable[..., Any], DType], Callable[..., Any]]


def type_of(dtype: DType, width: int) -> str:
    element = ELEMENT_TYPES[dtype]
    return element if width == 1 else f"vector<{width}x{element}>"


def native_type_of(dtype: DType, width: int) -> str:
    """`type_of` with MLIR's own bf16, for the few instructions that take or give one."""
    return type_of(dtype, width).replace("i16", "bf16") if dtype == bf16 else type_of(dtype, width)


def stored_dtype(dtype: DType) -> DType:
    """PyTorch keeps a bool in a byte."""
    return i8 if dtype == i1 else dtype


def quoted(text: str) -> str:
    """`text` as an MLIR string literal, with quotes and unprintable bytes escaped."""
    plain = range(0x20, 0x7F)
    data = text.encode(errors="replace")
    return '"' + "".join(chr(b) if b in plain and b not in b'"\\' else f"\\{b:02X}" for b in data) + '"'


@dataclass(frozen=True, slots=True)
class Value:
    """An SSA value: a scalar if `width` is 1, else a one-dimensional vector."""

    name: str
    dtype: DType
    width: int

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.width)

    def __str__(self) -> str:
        return self.name


class Writer:
    """Collects the lines of a function body. Constants are pooled and come first."""

    def __init__(self) -> None:
        self.location: Location | None = None
        self.overrides: Overrides = {}
        self._constants: dict[tuple[str, DType, int], Value] = {}
        self._head: list[str] = []
        self._lines: list[str] = []
        self._aliases: dict[Location, str] = {}
        self._indent = ""
        self._count = 0

    def name(self) -> str:
        self._count += 1
        return f"%{self._count}"

    def line(self, text: str) -> None:
        """A whole op, or the closing line of one with regions."""
        if self.location is not None:
            alias = self._aliases.setdefault(self.location, f"#at{len(self._aliases)}")
            text = f"{text} loc({alias})"
        self._lines.append(self._indent + text)

    def op(self, text: str, dtype: DType, width: int) -> Value:
        """An op with one result."""
        result = Value(self.name(), dtype, width)
        self.line(f"{result} = {text}")
        return result

    @contextmanager
    def region(self, opening: str) -> Iterator[None]:
        """Indents what is written inside. The caller closes the brace that `opening` ends with."""
        self._lines.append(self._indent + opening)
        outer, self._indent = self._indent, self._indent + "  "
        yield
        self._indent = outer

    @contextmanager
    def only_if(self, condition: Value | None) -> Iterator[None]:
        """Puts what is written inside under an `scf.if`, unless `condition` is None."""
        if condition is None:
            yield
            return
        with self.region(f"scf.if {condition} {{"):
            yield
        self.line("}")

    def constant(self, value: Number, dtype: DType, width: int = 1) -> Value:
        literal = _literal(value, dtype)
        key = literal, dtype, width
        if key not in self._constants:
            result = self._constants[key] = Value(self.name(), dtype, width)
            literal = literal if width == 1 else f"dense<{literal}>"
            self._head.append(f"{result} = arith.constant {literal} : {result.type}")
        return self._constants[key]

    def splat(self, x: Value, width: int) -> Value:
        return self.op(f"vector.broadcast {x} : {x.type} to {type_of(x.dtype, width)}", x.dtype, width)

    def element(self, x: Value, position: int) -> Value:
        if x.width == 1:
            return x
        return self.op(f"vector.extract {x}[{position}] : {type_of(x.dtype, 1)} from {x.type}", x.dtype, 1)

    def vector_of(self, elements: Sequence[Value]) -> Value:
        dtype, width = elements[0].dtype, len(elements)
        if width == 1:
            return elements[0]
        return self.op(
            f"vector.from_elements {', '.join(map(str, elements))} : {type_of(dtype, width)}", dtype, width
        )

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        return self.op(f"vector.shuffle {a}, {b} {list(picks)} : {a.type}, {b.type}", a.dtype, len(picks))

    def each_element(self, function: Callable[[Value], Value], x: Value) -> Value:
        return self.vector_of([function(self.element(x, i)) for i in range(x.width)])

    def reinterpret(self, x: Value, dtype: DType) -> Value:
        """The same bits as another dtype of their size."""
        if ELEMENT_TYPES[x.dtype] == ELEMENT_TYPES[dtype]:
            return Value(x.name, dtype, x.width)
        return self.op(f"arith.bitcast {x} : {x.type} to {type_of(dtype, x.width)}", dtype, x.width)

    def positions(self, dtype: DType, width: int) -> Value:
        """The vector 0, 1, 2, ..."""
        return self.op(f"arith.constant dense<{list(range(width))}> : {type_of(dtype, width)}", dtype, width)

    def body(self) -> list[str]:
        return self._head + self._lines

    def location_aliases(self) -> list[str]:
        return [f"{alias} = loc({quoted(at.file)}:{at.line}:0)" for at, alias in self._aliases.items()]


def _literal(value: Number, dtype: DType) -> str:
    """Floats are written as their bits, which is exact and covers infinities and NaN."""
    if dtype == f64:
        return "0x" + struct.pack(">d", value).hex().upper()
    if dtype.is_floating_point:
        bits = int(rounded(value, dtype).view(BITS[dtype.itemsize]))
        return f"0x{bits % (1 << 8 * dtype.itemsize):X}" if dtype in (f16, f32) else str(bits)
    number, size = int(convert(value, dtype)), 8 * dtype.itemsize
    return str(number - (1 << size) if number >> size - 1 == 1 else number)  # as if the dtype were signed
