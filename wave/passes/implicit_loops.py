"""Wraps a contraction over a long dimension in a loop, where that keeps its data in cache or on chip.

`mma(read(a), read(b), dim=K)` becomes a loop over K that reads a tile of each and adds their product.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.core import Op, Program, postorder, union, without
from ..ir.layout import Dim
from ..ops.elementwise import POINTWISE
from ..ops.leaves import Index, size
from ..ops.loop import add_loop, get_result
from ..ops.memory import Read
from ..ops.mma import is_reproducible
from ..ops.reduce import Contraction, combining_function, identity
from ..schedule.plan import Plan
from .base import PlannedPass

# Without a limit, each contraction in a long chain would repeat all that came before it.
_MOST_REPEATED_OPS = 12


def add_implicit_loops(program: Program, plan: Plan) -> Program:
    return _ImplicitLoops(program, plan).run()


class _ImplicitLoops(PlannedPass[Plan]):
    def __init__(self, program: Program, plan: Plan) -> None:
        super().__init__(program, plan)
        self.redone: set[Op] = set()
        """The values that some loop made here already computes."""

    def rewrite(self, op: Op) -> Op:
        if isinstance(op, Contraction) and (dims := self._long_dims(op)):
            new = self.on_new_operands(op)
            inputs = self._inputs(new.operands, dims)
            if inputs is not None and len(self.redone.intersection(inputs)) <= _MOST_REPEATED_OPS:
                self.redone.update(inputs)
                init = self.filled(identity(combining_function(op), op.dtype), op.type)
                return self._wrap(new, dims, inputs, init)
        return self.copy(op)

    def _long_dims(self, op: Contraction) -> list[Dim]:
        """Outermost first: those that the plan takes a position at a time, and one that it takes in tiles."""
        plan, site = self.plan, self.sites[op]
        if not plan.gains_from_blocking(op) or is_reproducible(op):
            return []
        # No further loop may run over the dimensions of the open loops, or of their bounds.
        tiled = union(site.looped, *(loop.bound_dims for loop in site.loops), [*plan.waves])
        whole = (dim for dim in without(op.contracted, tiled) if dim in plan.steps)
        long = [dim for dim in whole if plan.shapes.largest(dim) > plan.steps[dim]]
        singly = [dim for dim in long if plan.steps[dim] == 1]
        return [*singly, *without(long, singly)[:1]]

    def _inputs(self, operands: tuple[Op, ...], dims: Sequence[Dim]) -> list[Op] | None:
        """The values with any of `dims` that lead to the operands, in order; None if one cannot be redone."""

        def lacks_them(value: Op) -> bool:
            return set(dims).isdisjoint(value.dims)

        inputs = [value for value in postorder(operands, lacks_them) if not lacks_them(value)]
        redoable = (
            isinstance(x, (*POINTWISE, Index, Read)) and not self.builder.is_pinned(x) for x in inputs
        )
        return inputs if all(redoable) else None

    def _wrap(self, op: Contraction, dims: Sequence[Dim], inputs: list[Op], init: Op) -> Op:
        add, (dim, *inner) = self.add, dims

        def body(_: Op, so_far: Op) -> list[Op]:
            if inner:
                return [self._wrap(op, inner, inputs, so_far)]
            tiles: dict[Op, Op] = {}
            for value in (*inputs, op):
                tiles[value] = add(value.replace(operands=tuple(tiles.get(x, x) for x in value.operands)))
            return [self.apply(combining_function(op), so_far, tiles[op])]

        bounds = self.constant(0), add(size(dim))
        return add(get_result(add_loop(self.builder, bounds, self.plan.steps[dim], [init], body, dim), 0))
