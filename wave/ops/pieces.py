"""Ops on one scalar or one vector, which only expansion makes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from ..ir.core import Buffer, Op, Type
from ..ir.dtypes import DType
from ..ir.layout import Digit, Layout, Owner

ELEMENTS = "element"
"""The one dimension of a vector. What it was along no longer matters once a tile is in pieces."""


@cache
def piece_type(dtype: DType, width: int) -> Type:
    digits = {ELEMENTS: [Digit(Owner.ELEMENT, width)]} if width > 1 else {}
    return Type.laid_out(Layout.of(digits), dtype)


@dataclass(frozen=True, eq=False)
class LoadPiece(Op):
    """Operands: offset, the stride between elements, and a mask that is a vector or true.

    In place of the stride may stand a vector: how far each element is from the offset.
    """

    buffer: Buffer

    @property
    def reads(self) -> Buffer:
        return self.buffer


@dataclass(frozen=True, eq=False)
class StorePiece(Op):
    """Operands: a LoadPiece's three, the value, and a scalar that says whether to store at all."""

    buffer: Buffer

    atomic: str | None = None
    """Joins the value to what is there, indivisibly, by add, maximum or minimum."""

    has_effect: ClassVar[bool] = True

    @property
    def writes(self) -> Buffer:
        return self.buffer


@dataclass(frozen=True, eq=False)
class Shuffle(Op):
    """Picks elements from two vectors laid end to end."""

    picks: tuple[int, ...]

    def simplify(self) -> Op:
        first = self.operands[0]
        return first if first.type == self.type and self.picks == tuple(range(len(self.picks))) else self


@dataclass(frozen=True, eq=False)
class Lookup(Op):
    """Operands: sixteen values, and integers whose low four bits pick among them."""
