"""Loops that carry any number of values, and the op that takes one out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..ir.builder import Builder
from ..ir.core import NO_VALUE, Block, Op, Type, union
from ..ir.dtypes import i64
from ..ir.launch import Source
from ..ir.layout import Dim
from .leaves import Parameter, constant_value

POSITION = Type((), i64)


@dataclass(frozen=True, eq=False)
class Reduction(Op):
    """Operands: start, stop, then the init_args. The body takes a position, then the iter_args.

    With `body.dim` set it is a loop over that dimension's tiles, and the position is the
    multiple of the step at which a tile begins. Without, it counts from start to stop.
    """

    body: Block
    step: int | None = None
    """None leaves the step to the schedule."""

    is_edge: bool = False
    """It takes the one ragged tile that a loop over whole tiles leaves, if there is one."""

    @property
    def region(self) -> Block:
        return self.body

    @property
    def bounds(self) -> tuple[Op, ...]:
        return self.operands[:2]

    @property
    def init_args(self) -> tuple[Op, ...]:
        return self.operands[2:]

    @property
    def iter_args(self) -> tuple[Op, ...]:
        return self.body.arguments[1:]

    @property
    def bound_dims(self) -> tuple[Dim, ...]:
        return union(*(bound.dims for bound in self.bounds))

    @property
    def covers_dim(self) -> bool:
        """Whether it runs over its whole dimension."""
        start, stop = self.bounds
        whole = isinstance(stop, Parameter) and stop.source == Source("size", self.body.dim or "")
        return whole and constant_value(start) == 0

    def verify(self) -> None:
        slots = zip(self.init_args, self.iter_args, self.body.yields, strict=True)
        assert all(init.type == argument.type == yielded.type for init, argument, yielded in slots)
        assert all(self.body.dim not in init.dims for init in self.init_args)


@dataclass(frozen=True, eq=False)
class GetResult(Op):
    """What slot `res_idx` of a loop holds when the loop ends."""

    res_idx: int

    def verify(self) -> None:
        (loop,) = self.operands
        assert isinstance(loop, Reduction)
        assert loop.init_args[self.res_idx].type == self.type


def get_result(loop: Op, res_idx: int) -> GetResult:
    assert isinstance(loop, Reduction)
    return GetResult(loop.init_args[res_idx].type, (loop,), res_idx)


def add_loop(
    builder: Builder,
    bounds: Sequence[Op],
    step: int | None,
    init_args: Sequence[Op],
    body: Callable[..., Sequence[Op]],
    dim: Dim | None = None,
    is_edge: bool = False,
) -> Op:
    block = builder.block([POSITION, *(init.type for init in init_args)], body, dim)
    return builder.add(Reduction(NO_VALUE, (*bounds, *init_args), block, step, is_edge))


def add_results(builder: Builder, loop: Op) -> list[Op]:
    assert isinstance(loop, Reduction)
    return [builder.add(get_result(loop, res_idx)) for res_idx in range(len(loop.init_args))]
