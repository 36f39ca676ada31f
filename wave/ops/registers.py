"""Ops on register tiles, which the `tile` pass makes and expansion takes apart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ..ir.core import Buffer, Op
from ..ir.layout import Dim, Layout


@dataclass(frozen=True, eq=False)
class Load(Op):
    """Operands: a mask, then an address: a tile of displacements, the first element's offset,
    a stride per dimension and a limit per dimension.

    Positions that are masked, or at or past a limit, touch no memory of their own, and their values
    mean nothing.
    """

    buffer: Buffer

    @property
    def reads(self) -> Buffer:
        return self.buffer


@dataclass(frozen=True, eq=False)
class Store(Op):
    """Operands: the value, then a Load's, over the dimensions of `layout`."""

    buffer: Buffer
    layout: Layout
    atomic: str | None = None

    has_effect: ClassVar[bool] = True

    @property
    def writes(self) -> Buffer:
        return self.buffer


@dataclass(frozen=True, eq=False)
class Prefetch(Op):
    """Asks for the cache line at the operand's offset, which need not be valid, to be brought into L2."""

    buffer: Buffer

    has_effect: ClassVar[bool] = True


@dataclass(frozen=True, eq=False)
class Below(Op):
    """Whether the position along the type's one dimension is less than the operand."""


@dataclass(frozen=True, eq=False)
class Relayout(Op):
    """The same tile with another dimension along the vectors."""

    def verify(self) -> None:
        before, after = self.operands[0].type.layout, self.type.layout
        assert before.width == after.width
        assert all(before.extent(dim) == after.extent(dim) for dim in self.dims)


@dataclass(frozen=True, eq=False)
class Swap(Op):
    """Each position along `dim` takes the value of the one that differs from it in the bit `distance`."""

    dim: Dim
    distance: int
