"""Wraps a contraction over a long, untiled dimension in a loop, where that keeps its data in cache."""

from __future__ import annotations

from ..ir.core import Op, Program, tree
from ..ir.layout import Dim
from ..ops.elementwise import POINTWISE
from ..ops.leaves import Index, size
from ..ops.loop import Reduction, add_loop, get_result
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
        self.taken: tuple[Dim | None, ...] = ()
        """The dimensions of the open loops and of their bounds, over which no further loop may run."""
        self.redone: set[Op] = set()
        """The values that some loop made here already computes."""

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if isinstance(op, Reduction):
            outer, self.taken = self.taken, (*self.taken, op.body.dim, *op.bound_dims)
            loop = super().rewrite(op, operands)
            self.taken = outer
            return loop
        if isinstance(op, Contraction) and (dim := self._long_dim(op)):
            inputs = self._inputs(operands, dim)
            if inputs is not None and len(self.redone.intersection(inputs)) <= _MOST_REPEATED_OPS:
                self.redone.update(inputs)
                return self._wrap(op.replace(operands=operands), dim, inputs)
        return super().rewrite(op, operands)

    def _long_dim(self, op: Contraction) -> Dim | None:
        plan = self.plan
        if not plan.blocks(op) or is_reproducible(op):
            return None
        whole = (dim for dim in op.contracted if dim in plan.steps and dim not in (*self.taken, *plan.waves))
        return next((dim for dim in whole if plan.shapes.largest(dim) > plan.steps[dim]), None)

    def _inputs(self, operands: tuple[Op, ...], dim: Dim) -> list[Op] | None:
        """The values with `dim` that lead to the operands, in order; None if one cannot be redone."""
        inputs = [value for value in tree(operands, lambda x: dim not in x.dims) if dim in value.dims]
        redoable = (
            isinstance(x, (*POINTWISE, Index, Read)) and not self.builder.is_pinned(x) for x in inputs
        )
        return inputs if all(redoable) else None

    def _wrap(self, op: Contraction, dim: Dim, inputs: list[Op]) -> Op:
        add = self.builder.add
        function = combining_function(op)

        def body(_: Op, so_far: Op) -> list[Op]:
            tiles: dict[Op, Op] = {}
            for value in (*inputs, op):
                tiles[value] = add(value.replace(operands=tuple(tiles.get(x, x) for x in value.operands)))
            return [self.apply(function, so_far, tiles[op])]

        init = self.filled(identity(function, op.dtype), op.type)
        bounds = self.constant(0), add(size(dim))
        return add(get_result(add_loop(self.builder, bounds, self.plan.steps[dim], [init], body, dim), 0))
