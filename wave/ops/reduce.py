"""Reductions along named dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field

import torch

from ..errors import WaveError
from ..ir.core import Op, Type, union, without
from ..ir.dtypes import DType, Number, limits
from ..ir.layout import Dim
from ..ir.operands import Operand


class Contraction(Op):
    """An op that folds the `contracted` dimensions away."""

    contracted: tuple[Dim, ...]

    masked: tuple[tuple[int, Dim], ...] = field(default=(), kw_only=True)
    """Pairs of an input's number and a dimension. Past the tile's end, row bounds have made it neutral."""

    @property
    def inputs(self) -> tuple[Op, ...]:
        """The operands that have the contracted dimensions."""
        return self.operands

    @property
    def space(self) -> tuple[Dim, ...]:
        return union(self.dims, self.contracted)


class Reduce(Contraction):
    """`function` is add, mul, maximum, fmax or minimum. An init is an elementwise op on the result.

    A register tile that keeps a contracted dimension holds each lane's own part.
    """

    function: str
    source = Operand()

    def verify(self) -> None:
        assert self.source.dtype == self.dtype
        assert set(self.contracted) <= set(self.source.dims) <= set(self.space)


REFERENCES: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "add": torch.sum,
    "mul": torch.prod,
    "maximum": torch.amax,
    "minimum": torch.amin,
}


def combining_function(op: Contraction) -> str:
    return op.function if isinstance(op, Reduce) else "add"


def identity(function: str, dtype: DType) -> Number:
    least, greatest = limits(dtype)
    return {"add": 0, "mul": 1, "maximum": least, "fmax": least, "minimum": greatest}[function]


def reduce(function: str, x: Op, dims: Sequence[Dim], gained: Sequence[Dim] = ()) -> Reduce:
    """`gained` are the dimensions of the per-row bounds that limit `dims`."""
    if missing := without(dims, x.dims):
        dim = missing[0]
        raise WaveError(
            f"cannot reduce over {dim}: the value has dimensions [{', '.join(x.dims)}]",
            "Name one of the value's own dimensions in dim=."
            if x.dims
            else f"To count positions, sum Register[{dim}, f32](1).",
        )
    return Reduce(Type(without(union(x.dims, gained), dims), x.dtype), (x,), tuple(dims), function)
