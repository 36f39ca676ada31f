"""Ops on one scalar or one vector, which only expansion makes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ..ir.core import Buffer, Op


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
