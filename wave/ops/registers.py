"""Ops on register tiles, which the `tile` pass makes and expansion takes apart."""

from __future__ import annotations

from typing import ClassVar

from ..ir.core import Buffer, Op
from ..ir.layout import Dim, Layout
from ..ir.operands import Operand, OperandsByKey, OptionalOperand
from .elementwise import uniform_value


class _Access(Op):
    """A load or a store. An element's address is `offset + displacement + sum(position * stride)`.

    Positions that are masked, or at or past a limit, touch no memory, and what they load means nothing.
    """

    buffer: Buffer
    strides = OperandsByKey[Dim](lambda op: op.tile.dims)
    limits = OperandsByKey[Dim](lambda op: op.tile.dims)

    @property
    def tile(self) -> Layout:
        return self.type.layout


class Load(_Access):
    mask, displacement, offset = Operand(), Operand(), Operand()

    @property
    def reads(self) -> Buffer:
        return self.buffer


class Store(_Access):
    """An atomic one whose type is not NO_VALUE gives what the elements held, or 0 where it stores nothing."""

    layout: Layout
    atomic: str | None = None
    value, mask, displacement, offset = Operand(), Operand(), Operand(), Operand()
    expected = OptionalOperand()
    has_effect: ClassVar[bool] = True

    @property
    def tile(self) -> Layout:
        return self.layout

    @property
    def writes(self) -> Buffer:
        return self.buffer


def is_plain(op: Load | Store) -> bool:
    """Whether it has neither a mask nor a displacement."""
    return uniform_value(op.mask) is True and uniform_value(op.displacement) == 0


class Below(Op):
    """Whether the position along the type's one dimension is less than the limit."""

    limit = Operand()


class Relayout(Op):
    """The same tile, in the same threads, with another dimension along the vectors."""

    source = Operand()

    def verify(self) -> None:
        assert all(self.source.type.layout.extent(dim) == self.type.layout.extent(dim) for dim in self.dims)


class Swap(Op):
    """Each position along `dim` takes the value of the one that differs from it in the bit `distance`."""

    dim: Dim
    distance: int
    source = Operand()
