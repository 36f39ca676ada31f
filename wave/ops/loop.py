"""Loops that carry any number of values, and the op that takes one out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from ..ir.builder import Builder
from ..ir.core import NO_VALUE, Op, RegionOp, Type, union
from ..ir.dtypes import i64
from ..ir.launch import Source
from ..ir.layout import Dim
from ..ir.operands import Operand
from .leaves import Parameter, constant_value

POSITION = Type((), i64)
TRIPS = "trips "
"""Begins the name of a dimension that stands for a loop's count. No value has such a dimension."""


class While(Op):
    """Its loop may end here, with the iter_args that this trip began with, unless some row is `unfinished`.

    The body keeps a finished row as it is by masks, so this op saves time and changes no result.
    """

    unfinished = Operand()
    has_effect: ClassVar[bool] = True
    is_hint: ClassVar[bool] = True


class Reduction(RegionOp):
    """A loop. Its body takes a position, then the iter_args.

    With `body.dim` set it is a loop over that dimension's tiles, and the position is the
    multiple of the step at which a tile begins. Without, it counts from start to stop.
    """

    step: int | None = None
    """None leaves the step to the schedule."""
    is_edge: bool = False
    """Whether it takes the one ragged tile that a loop over whole tiles leaves, if there is one."""
    is_one_tile: bool = False
    """Whether its range is no longer than its step, and is taken as one tile wherever it begins."""
    reverse: bool = False
    """Whether it takes the last tile first. Tiling turns that into arithmetic on the position."""
    start, stop = Operand(), Operand()

    @property
    def early_exit(self) -> While | None:
        return next((op for op in self.body.ops if isinstance(op, While)), None)

    @property
    def position(self) -> Op:
        return self.body.arguments[0]

    @property
    def bound_dims(self) -> tuple[Dim, ...]:
        """The rows along which its bounds differ."""
        return union(self.start.dims, self.stop.dims)

    @property
    def runs_at_most_once(self) -> bool:
        start, stop = map(constant_value, self.controls)
        return (
            self.is_edge
            or self.is_one_tile
            or (start is not None and stop is not None and stop - start <= (self.step or 1))
        )

    @property
    def stops_with_dim(self) -> bool:
        return isinstance(self.stop, Parameter) and self.stop.source == Source("size", self.body.dim or "")

    @property
    def covers_dim(self) -> bool:
        """Whether it runs over its whole dimension."""
        return self.stops_with_dim and constant_value(self.start) == 0


class GetResult(Op):
    """What iter_arg number `res_idx` of its one operand holds at the end."""

    res_idx: int

    @property
    def source(self) -> RegionOp:
        (source,) = self.operands
        assert isinstance(source, RegionOp)
        return source

    def verify(self) -> None:
        assert self.source.init_args[self.res_idx].type == self.type


def get_result(source: Op, res_idx: int) -> GetResult:
    assert isinstance(source, RegionOp)
    return GetResult(source.init_args[res_idx].type, (source,), res_idx)


def add_loop(
    builder: Builder,
    bounds: Sequence[Op],
    step: int | None,
    init_args: Sequence[Op],
    body: Callable[..., Sequence[Op]],
    dim: Dim | None = None,
    reverse: bool = False,
) -> Op:
    block = builder.block([POSITION, *(init.type for init in init_args)], body, dim)
    return builder.add(Reduction(NO_VALUE, (*bounds, *init_args), block, step, reverse=reverse))


def add_results(builder: Builder, source: Op) -> list[Op]:
    assert isinstance(source, RegionOp)
    return [builder.add(get_result(source, res_idx)) for res_idx in range(len(source.init_args))]
