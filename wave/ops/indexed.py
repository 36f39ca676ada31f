"""Reaching elements by computed positions, or through a view that factors dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..ir.core import Op, union, without
from ..ir.dtypes import i1
from ..ir.layout import Dim
from .memory import Read, Write


class Indexing(NamedTuple):
    """Its operands come last among an op's: the positions along `at`, then a scalar for each slope."""

    axes: tuple[tuple[Dim, ...], ...]
    """For each dimension of the source, the view's dimensions that it is factored into."""

    at: tuple[Dim, ...] = ()
    """The view's dimensions whose positions are given. The others are taken at their own."""

    slopes: tuple[tuple[Dim, Dim], ...] = ()
    """For `(A, D)`, the position along `A` grows by that scalar with each step along `D`."""

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(dim for axis in self.axes for dim in axis)

    @property
    def own(self) -> tuple[Dim, ...]:
        return without(self.dims, self.at)

    def positions(self, operands: Sequence[Op]) -> dict[Dim, Op]:
        return dict(zip(self.at, operands[len(operands) - len(self.at) - len(self.slopes) :]))

    def coefficients(self, operands: Sequence[Op]) -> dict[tuple[Dim, Dim], Op]:
        return dict(zip(self.slopes, operands[len(operands) - len(self.slopes) :]))

    def reach(self, operands: Sequence[Op]) -> tuple[Dim, ...]:
        """The view's dimensions, with those of the positions in place of the ones that they stand for."""
        positions = self.positions(operands)

        def standing_for(dim: Dim) -> tuple[Dim, ...]:
            along = tuple(step for indexed, step in self.slopes if indexed == dim)
            return positions[dim].dims + along if dim in positions else (dim,)

        return union(*map(standing_for, self.dims))

    def __str__(self) -> str:
        view = ", ".join("*".join(axis) for axis in self.axes)
        slopes = "".join(f", {indexed} by {step}" for indexed, step in self.slopes)
        return f"[{view}] at ({', '.join(self.at)}{slopes})"


@dataclass(frozen=True, eq=False)
class Gather(Read):
    """The first operand is true only where all positions are in range. Elsewhere the value means nothing."""

    indexing: Indexing

    def verify(self) -> None:
        assert self.operands[0].dtype == i1
        assert set(self.dims) == set(union(self.indexing.reach(self.operands), self.operands[0].dims))


@dataclass(frozen=True, eq=False)
class Scatter(Write):
    """Its mask is true only where all positions are in range."""

    indexing: Indexing

    atomic: str | None = None
    """Joins each value to what is there, by add, maximum or minimum."""

    @property
    def space(self) -> tuple[Dim, ...]:
        return union(self.indexing.reach(self.operands), *(operand.dims for operand in self.operands))


@dataclass(frozen=True, eq=False)
class Take(Op):
    """A Gather from a value in scratch. Operands: a Stage, then a Gather's."""

    indexing: Indexing


@dataclass(frozen=True, eq=False)
class Reshape(Op):
    """Splits `whole` into `parts`, or merges those into it, whichever the operand has."""

    whole: Dim
    parts: tuple[Dim, ...]


Indexed = Gather | Scatter | Take


def indexing_of(op: Read | Write) -> Indexing:
    return op.indexing if isinstance(op, Gather | Scatter) else plain_indexing(op.buffer.dims)


def atomic_of(op: Op) -> str | None:
    return op.atomic if isinstance(op, Scatter) else None


def own_axes(op: Read | Write) -> dict[Dim, tuple[int, tuple[Dim, ...]]]:
    """For each dimension that is taken at its own position: the buffer's axis, and that one's factors."""
    indexing = indexing_of(op)
    return {dim: (i, axis) for i, axis in enumerate(indexing.axes) for dim in axis if dim not in indexing.at}


def plain_indexing(dims: Sequence[Dim], at: Sequence[Dim] = ()) -> Indexing:
    return Indexing(tuple((dim,) for dim in dims), tuple(at))


def scatter_reference(
    flat: torch.Tensor, offsets: torch.Tensor, values: torch.Tensor, atomic: str | None
) -> torch.Tensor:
    if atomic is None:
        return flat.index_put((offsets,), values)
    return flat.scatter_reduce(
        0, offsets, values, {"add": "sum", "maximum": "amax", "minimum": "amin"}[atomic]
    )
