"""Folding, common subexpressions, hoisting and dead code. It runs on tiles and on pieces alike.

The Builder shares, hoists and folds single ops. This file adds what needs a view of whole regions.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..ir.core import Op, Program, RegionOp
from ..ops.elementwise import Broadcast, Detach, is_call
from ..ops.leaves import constant_value
from ..ops.loop import GetResult, Reduction, While
from ..ops.pieces import LoadPiece
from .base import Pass

# The exponents for which PyTorch, too, does not call pow.
_REPEATED_PRODUCTS = (1, 2, 3)
_POWERS = {0.5: "sqrt", -0.5: "rsqrt", -1.0: "reciprocal"}


def canonicalize(program: Program) -> Program:
    return remove_dead_code(_Fold(program).run())


def remove_dead_code(program: Program) -> Program:
    return _RemoveDead(program).run()


def origin(value: Op) -> Op:
    """Follows a chain of GetResults back through the loops that hand the value on unchanged."""
    while isinstance(value, GetResult) and _is_unchanged(value.source, value.res_idx):
        value = value.source.init_args[value.res_idx]
    return value


def _is_unchanged(op: RegionOp, res_idx: int) -> bool:
    return origin(op.body.yields[res_idx]) in (op.iter_args[res_idx], op.init_args[res_idx])


class _Fold(Pass):
    def rewrite(self, op: Op) -> Op:
        if isinstance(op, GetResult) and (source := origin(op)) is not op:
            return self.new[source]
        if isinstance(op, Detach):
            return self.new[op.source]
        if isinstance(op, RegionOp):
            return self._region(op)
        if isinstance(op, LoadPiece) and op.is_needed and constant_value(self.new[op.is_needed]) is False:
            # Its address is constant, so it would leave the loop that only runs if a whole piece is there.
            return self.add(Broadcast(op.type, (self.constant(0, op.dtype),)))
        if is_call(op, "pow") and (power := self._power(*self.on_new_operands(op).operands)):
            return power
        return self.copy(op)

    def _region(self, op: RegionOp) -> Op:
        """An iter_arg that never changes is replaced by its init_arg, which leaves it dead."""
        unchanged = {op.iter_args[i]: x for i, x in enumerate(op.init_args) if _is_unchanged(op, i)}

        def body(*arguments: Op) -> list[Op]:
            pairs = zip(op.body.arguments, arguments)
            values = [self.new[unchanged[old]] if old in unchanged else new for old, new in pairs]
            return self.copy_block(op.body, *values)

        return self.copy_region(op, body)

    def _power(self, base: Op, exponent: Op) -> Op | None:
        value = constant_value(exponent)
        if value in _REPEATED_PRODUCTS:
            return functools.reduce(partial(self.apply, "mul"), [base] * int(value))
        if value in _POWERS and base.dtype.is_floating_point:
            return self.apply(_POWERS[value], base)
        return None


class _RemoveDead(Pass):
    """A value is live if an effect depends on it. A `res_idx` is live if its result or its iter_arg is."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.live: set[Op] = set()
        self.live_results: defaultdict[Op, list[int]] = defaultdict(list)
        pending: list[Op] = []
        carried_by: dict[Op, tuple[RegionOp, int]] = {}
        for op in program.body.walk():
            if isinstance(op, RegionOp):
                carried_by.update((argument, (op, i)) for i, argument in enumerate(op.iter_args))
            elif isinstance(op, GetResult):
                carried_by[op] = op.source, op.res_idx
            acting = (op, *op.body.walk()) if isinstance(op, RegionOp) else (op,)
            if any(x.has_effect and not isinstance(x, While) for x in acting):
                pending.append(op)
        while pending:
            if (op := pending.pop()) in self.live:
                continue
            self.live.add(op)
            pending += op.controls if isinstance(op, RegionOp) else op.operands
            if isinstance(op, Reduction) and op.early_exit:
                pending.append(op.early_exit)
            if op in carried_by:
                parent, res_idx = carried_by[op]
                self.live_results[parent] = sorted({*self.live_results[parent], res_idx})
                pending += parent.init_args[res_idx], parent.body.yields[res_idx]

    def copy_ops(self, ops: Sequence[Op]) -> None:
        super().copy_ops([op for op in ops if op in self.live])

    def rewrite(self, op: Op) -> Op:
        if isinstance(op, GetResult):
            return self.copy(op, res_idx=self.live_results[op.source].index(op.res_idx))
        if isinstance(op, RegionOp):
            groups, kept = (op.init_args, op.iter_args, op.body.yields), self.live_results[op]
            init_args, iter_args, yields = (tuple(group[i] for i in kept) for group in groups)
            body = replace(op.body, arguments=(*op.counters, *iter_args), yields=yields)
            op = op.replace(init_args=init_args, body=body)
        return self.copy(op)
