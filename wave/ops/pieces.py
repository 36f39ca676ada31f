"""Ops on one scalar or one vector, which only expansion makes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import ClassVar

from ..ir.builder import Builder
from ..ir.core import Buffer, Op, Type
from ..ir.dtypes import DType
from ..ir.layout import Digit, Layout, Owner
from ..ir.operands import Operand, OptionalOperand

ELEMENTS = "element"
"""The one dimension of a vector. What it was along no longer matters once a tile is in pieces."""


@cache
def piece_type(dtype: DType, width: int) -> Type:
    digits = {ELEMENTS: [Digit(Owner.ELEMENT, width)]} if width > 1 else {}
    return Type.laid_out(Layout.of(digits), dtype)


class LoadPiece(Op):
    """The mask is a vector, or true. The stride may be a vector: how far each element is from the offset."""

    buffer: Buffer
    offset, stride, mask = Operand(), Operand(), Operand()
    is_needed = OptionalOperand()
    """Where it is false, the offset has been moved to a harmless place, and any value will do."""

    @property
    def reads(self) -> Buffer:
        return self.buffer


class StorePiece(Op):
    """Its address is a LoadPiece's. The guard is a scalar that says whether to store at all."""

    buffer: Buffer

    atomic: str | None = None
    """Joins the value to what is there, indivisibly. Its result, if it has one, is a Store's."""
    offset, stride, mask, value, guard = Operand(), Operand(), Operand(), Operand(), Operand()
    expected = OptionalOperand()

    has_effect: ClassVar[bool] = True

    @property
    def writes(self) -> Buffer:
        return self.buffer


class Shuffle(Op):
    """Picks elements from two vectors, or scalars, laid end to end."""

    picks: tuple[int, ...]

    def simplify(self) -> Op:
        first = self.operands[0]
        return first if first.type == self.type and self.picks == tuple(range(len(self.picks))) else self


def assemble(builder: Builder, elements: Sequence[tuple[Op, int]]) -> Op:
    """A piece of a power of two elements, each given as a piece and its index in that piece."""
    elements = [_origin(*element) for element in elements]
    sources = list(dict.fromkeys(piece for piece, _ in elements))
    first, last, count = sources[0], sources[-1], len(elements)
    if len(sources) <= 2 and first.type == last.type:
        picks = tuple(i if piece is first else first.type.layout.width + i for piece, i in elements)
    else:
        first, last = assemble(builder, elements[: count // 2]), assemble(builder, elements[count // 2 :])
        picks = tuple(range(count))
    return builder.add(Shuffle(piece_type(first.dtype, count), (first, last), picks))


def _origin(piece: Op, place: int) -> tuple[Op, int]:
    while isinstance(piece, Shuffle):
        operand, place = divmod(piece.picks[place], piece.operands[0].type.layout.width)
        piece = piece.operands[operand]
    return piece, place
