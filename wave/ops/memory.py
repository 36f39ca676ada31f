"""Reading and writing whole tiles, and keeping one in scratch."""

from __future__ import annotations

from dataclasses import field
from typing import ClassVar

from ..ir.core import NO_VALUE, Buffer, Op, Type, union
from ..ir.dtypes import i1
from ..ir.layout import Dim
from ..ir.operands import Operand


class Read(Op):
    buffer: Buffer
    elements_per_thread: int | None = field(default=None, kw_only=True)
    """The user's limit on the length of a GPU thread's vectors."""

    @property
    def reads(self) -> Buffer:
        return self.buffer


class Write(Op):
    """Under per-row bounds, the value and the mask may have dimensions that the buffer lacks."""

    buffer: Buffer
    elements_per_thread: int | None = field(default=None, kw_only=True)
    value, mask = Operand(), Operand()

    has_effect: ClassVar[bool] = True

    @property
    def writes(self) -> Buffer:
        return self.buffer

    @property
    def space(self) -> tuple[Dim, ...]:
        return union(self.buffer.dims, *(operand.dims for operand in self.operands))

    def verify(self) -> None:
        assert (self.value.dtype, self.mask.dtype) == (self.buffer.dtype, i1)


class Clear(Write):
    """Fills with zeros a memory that the kernel makes, before any other access to it."""

    is_overwritten: bool = False
    """Whether it is known that no element is read or returned before it is written."""


class Stage(Op):
    """The source, computed once and kept in scratch."""

    along: Dim | None = None
    """The dimension that is contiguous in scratch, if not the plan's vector dimension."""

    panel: int | None = None
    """Packs the vector dimension in strips this wide, each contiguous, as an `mma` reads them."""

    deferred: bool = False
    """The first loop nest that uses the value computes it, and stores it on the way."""

    zeroed: Dim | None = None
    """A product sums along this, and would rather find zeros past the tile's end than mask them."""

    is_sampled: bool = False
    """Takes want only some of the elements, or each once, and had better read them from a tensor."""
    source = Operand()

    def simplify(self) -> Op:
        source, plain = self.source, self.along is None and self.panel is None
        # A deferred source is not in scratch yet, and counts on this op's nest to put it there.
        return source if plain and isinstance(source, Stage) and not source.deferred else self


class Sorted(Stage, kw_only=True):
    """The source's integers in ascending order `along` a dimension. Only a Take uses it."""

    levels: Dim
    """The size of `along` is 2 to the power of this one's."""


def read(buffer: Buffer) -> Read:
    return Read(Type(buffer.dims, buffer.dtype), (), buffer)


def write(x: Op, mask: Op, buffer: Buffer) -> Write:
    return Write(NO_VALUE, (x, mask), buffer)
