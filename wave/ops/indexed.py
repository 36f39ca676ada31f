"""Reaching elements by computed positions, or through a view that factors dimensions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..ir.core import Buffer, Op, union, without
from ..ir.dtypes import i1
from ..ir.layout import Dim
from ..ir.operands import Operand, OperandsByKey, OptionalOperand
from .memory import Read, Write


class Indexing(NamedTuple):
    """How a gather or a scatter views its buffer, and along which dimensions it is given positions."""

    axes: tuple[tuple[Dim, ...], ...]
    """For each dimension of the source, the view's dimensions that it is factored into."""
    at: tuple[Dim, ...] = ()
    """The view's dimensions whose positions are operands. The others are taken at their own."""
    strides: tuple[tuple[Dim, Dim], ...] = ()
    """For each `(A, D)`, a scalar operand says how far the position along `A` moves in a step along `D`."""

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(dim for axis in self.axes for dim in axis)

    @property
    def own(self) -> tuple[Dim, ...]:
        return without(self.dims, self.at)

    def reach(self, positions: Mapping[Dim, Op]) -> tuple[Dim, ...]:
        """The dimensions along which the address changes: the view's own, and those of the positions."""

        def standing_for(dim: Dim) -> tuple[Dim, ...]:
            along = tuple(step for indexed, step in self.strides if indexed == dim)
            return positions[dim].dims + along if dim in positions else (dim,)

        return union(*map(standing_for, self.dims))

    def __str__(self) -> str:
        view = ", ".join("*".join(axis) for axis in self.axes)
        strides = "".join(f", {indexed} by {step}" for indexed, step in self.strides)
        return f"[{view}] at ({', '.join(self.at)}{strides})"


class Indexed(Op):
    """An access by position. Its mask is true only where all positions are in range."""

    indexing: Indexing
    positions = OperandsByKey[Dim](lambda op: op.indexing.at)
    strides = OperandsByKey[tuple[Dim, Dim]](lambda op: op.indexing.strides)


class Gather(Indexed, Read):
    """The mask is true exactly where all positions are in range. Elsewhere the value means nothing."""

    mask = Operand()

    def verify(self) -> None:
        assert self.mask.dtype == i1
        assert set(self.dims) == set(union(reach(self), self.mask.dims))


class Scatter(Indexed, Write):
    atomic: str | None = None
    """Joins each value to what is there, by one of the functions in `ops/atomics.py`."""
    is_private: bool = False
    """Whether the kernel has made the memory, so that no other call can reach it meanwhile."""
    expected = OptionalOperand()
    """What a compare_exchange must find."""

    @property
    def space(self) -> tuple[Dim, ...]:
        return union(reach(self), *(operand.dims for operand in self.operands))


class Previous(Op):
    """For each value that an atomic Scatter sends, what its element held just before. 0 if it is dropped."""

    buffer: Buffer
    update = Operand()

    @property
    def reads(self) -> Buffer:
        return self.buffer


class Take(Indexed):
    """A Gather from a value in scratch. The source is a Stage."""

    source, mask = Operand(), Operand()


class Reshape(Op):
    """Splits `whole` into `parts`, or merges those into it, whichever the source has."""

    whole: Dim
    parts: tuple[Dim, ...]
    source = Operand()


def indexing_of(op: Read | Write) -> Indexing:
    return op.indexing if isinstance(op, Indexed) else plain_indexing(op.buffer.dims)


def reach(op: Read | Write | Indexed) -> tuple[Dim, ...]:
    """The dimensions along which the op's address changes."""
    return op.indexing.reach(op.positions) if isinstance(op, Indexed) else op.buffer.dims


def atomic_of(op: Op) -> str | None:
    return op.atomic if isinstance(op, Scatter) else None


def own_axes(op: Read | Write) -> dict[Dim, tuple[int, tuple[Dim, ...]]]:
    """For each dimension that is taken at its own position: the buffer's axis, and that one's factors."""
    indexing = indexing_of(op)
    return {dim: (i, axis) for i, axis in enumerate(indexing.axes) for dim in axis if dim not in indexing.at}


def plain_indexing(dims: Sequence[Dim], at: Sequence[Dim] = ()) -> Indexing:
    return Indexing(tuple((dim,) for dim in dims), tuple(at))
