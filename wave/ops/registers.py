"""Ops on register tiles, which the `tile` pass makes and expansion takes apart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..ir.core import Buffer, Op
from ..ir.layout import Dim, Layout
from .elementwise import Elementwise, uniform_value
from .leaves import constant_value
from .multiples import Multiples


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
class LoadFragments(Load):
    """A matrix instruction's operand, which a wave loads from shared memory in matrices of eight rows."""

    rows: Layout
    """The row of 16 bytes that each lane points to."""

    across: tuple[Dim, ...]
    """For each bit of a matrix's number within one instruction, the dimension that it moves along."""


@dataclass(frozen=True, eq=False)
class Store(Op):
    """Operands: the value, then a Load's, over the dimensions of `layout`."""

    buffer: Buffer
    layout: Layout
    atomic: str | None = None

    is_async: bool = False
    """The value is what `as_copy` takes, and goes past the registers. It has arrived after `AwaitCopies`."""

    has_effect: ClassVar[bool] = True

    @property
    def writes(self) -> Buffer:
        return self.buffer


class Place(NamedTuple):
    """A Load's or a Store's address, by name."""

    layout: Layout
    mask: Op
    displacement: Op
    offset: Op
    strides: dict[Dim, Op]
    limits: dict[Dim, Op]

    @staticmethod
    def of(op: Load | Store) -> Place:
        layout, operands = (
            (op.type.layout, op.operands) if isinstance(op, Load) else (op.layout, op.operands[1:])
        )
        mask, displacement, offset, *rest = operands
        strides, limits = (dict(zip(layout.dims, rest[first:])) for first in (0, len(layout.dims)))
        return Place(layout, mask, displacement, offset, strides, limits)

    @property
    def operands(self) -> tuple[Op, ...]:
        return self.mask, self.displacement, self.offset, *self.strides.values(), *self.limits.values()

    @property
    def is_plain(self) -> bool:
        return uniform_value(self.mask) is True and uniform_value(self.displacement) == 0

    def has_aligned_vectors(self, multiples: Multiples) -> bool:
        """Whether each is contiguous, and begins at a multiple of its length."""
        layout = self.layout
        rows = [x for dim, x in self.strides.items() if dim != layout.vector_dim and layout.extent(dim) > 1]
        return (
            layout.vector_dim is not None
            and constant_value(self.strides[layout.vector_dim]) == layout.element_step == 1
            and uniform_value(self.displacement) == 0
            and multiples.divides(layout.width, self.offset, *rows)
        )


@dataclass(frozen=True, eq=False)
class Prefetch(Op):
    """Asks for the cache line at the operand's offset, which need not be valid, to be brought into L2."""

    buffer: Buffer

    has_effect: ClassVar[bool] = True

    @property
    def reads(self) -> Buffer:
        return self.buffer


@dataclass(frozen=True, eq=False)
class Below(Op):
    """Whether the position along the type's one dimension is less than the operand."""


def bytes_per_thread(value: Op) -> int:
    layout = value.type.layout
    return len([*layout.pieces()]) * layout.width * value.dtype.itemsize


def as_copy(value: Op) -> tuple[Load, Below | None] | None:
    """If the value is a load, or one with zeros past a limit."""
    if isinstance(value, Elementwise) and value.function == "where":
        live, load, other = value.operands
        if isinstance(load, Load) and isinstance(live, Below) and uniform_value(other) == 0:
            return load, live
    return (value, None) if isinstance(value, Load) else None


@dataclass(frozen=True, eq=False)
class Relayout(Op):
    """The same tile, in the same threads, with another dimension along the vectors."""

    def verify(self) -> None:
        before, after = self.operands[0].type.layout, self.type.layout
        assert all(before.extent(dim) == after.extent(dim) for dim in self.dims)


@dataclass(frozen=True, eq=False)
class Swap(Op):
    """Each position along `dim` takes the value of the one that differs from it in the bit `distance`."""

    dim: Dim
    distance: int
