"""Folding, common subexpressions, hoisting and dead code. It runs on tiles and on pieces alike.

The Builder shares, hoists and folds single ops. This file adds what needs a view of whole loops.
"""

from __future__ import annotations

from ..ir.core import Block, Op, Program
from ..ir.rewrite import Rewriter
from ..ops.elementwise import is_call
from ..ops.leaves import constant_value
from ..ops.loop import GetResult, Reduction, get_result
from .base import Pass

_POWERS = {0.5: "sqrt", -0.5: "rsqrt", -1.0: "reciprocal"}


def canonicalize(program: Program) -> Program:
    return remove_dead_code(_Fold(program).run())


def remove_dead_code(program: Program) -> Program:
    return _RemoveDead(program).run()


def origin(value: Op) -> Op:
    """Follows a chain of GetResults back through the loops that hand the value on unchanged."""
    while isinstance(value, GetResult):
        (loop,) = value.operands
        assert isinstance(loop, Reduction)
        if not _is_unchanged(loop, value.res_idx):
            break
        value = loop.init_args[value.res_idx]
    return value


def _is_unchanged(loop: Reduction, res_idx: int) -> bool:
    yielded = origin(loop.body.yields[res_idx])
    return yielded is loop.iter_args[res_idx] or yielded is loop.init_args[res_idx]


class _Fold(Pass):
    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if isinstance(op, GetResult) and (source := origin(op)) is not op:
            return self.new[source]
        if isinstance(op, Reduction):
            return self._loop(op, operands)
        if is_call(op, "pow") and (power := self._power(*operands)):
            return power
        return super().rewrite(op, operands)

    def _loop(self, loop: Reduction, operands: tuple[Op, ...]) -> Op:
        """A slot that never changes is read from its init_arg, which leaves the slot dead."""
        inits = operands[2:]

        def body(position: Op, *iter_args: Op) -> list[Op]:
            values = [inits[i] if _is_unchanged(loop, i) else arg for i, arg in enumerate(iter_args)]
            return self.copy_block(loop.body, position, *values)

        return self.copy_loop(loop, operands, body)

    def _power(self, base: Op, exponent: Op) -> Op | None:
        """The exponents for which PyTorch, too, does not call pow."""
        value = constant_value(exponent)
        if value in (1, 2, 3):
            result = base
            for _ in range(int(value) - 1):
                result = self.apply("mul", result, base)
            return result
        if value in _POWERS and base.dtype.is_floating_point:
            return self.apply(_POWERS[value], base)
        return None


class _RemoveDead(Rewriter):
    """A value is live if an effect depends on it. A loop's slot is live if its result or iter_arg is."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.live: set[Op] = set()
        self.slots: dict[Op, list[int]] = {}
        self._mark(program.body)

    def _mark(self, body: Block) -> None:
        pending: list[Op] = []
        slot_of: dict[Op, tuple[Op, int]] = {}
        for op in body.walk():
            if isinstance(op, Reduction):
                self.slots[op] = []
                slot_of.update((argument, (op, i)) for i, argument in enumerate(op.iter_args))
            elif isinstance(op, GetResult):
                slot_of[op] = op.operands[0], op.res_idx
            if op.has_effect or (op.region is not None and any(o.has_effect for o in op.region.walk())):
                pending.append(op)
        while pending:
            op = pending.pop()
            if op in self.live:
                continue
            self.live.add(op)
            pending += op.bounds if isinstance(op, Reduction) else op.operands
            if op in slot_of:
                loop, res_idx = slot_of[op]
                assert isinstance(loop, Reduction)
                self.slots[loop] = sorted({*self.slots[loop], res_idx})
                pending += loop.init_args[res_idx], loop.body.yields[res_idx]

    def copy_ops(self, block: Block) -> None:
        for op in block.ops:
            if op not in self.live:
                continue
            self.builder.location = op.location
            if isinstance(op, Reduction):
                self.new[op] = self._loop(op)
            elif isinstance(op, GetResult):
                (loop,) = op.operands
                self.new[op] = self.builder.add(
                    get_result(self.new[loop], self.slots[loop].index(op.res_idx))
                )
            else:
                self.new[op] = self.rewrite(op, tuple(self.new[operand] for operand in op.operands))

    def _loop(self, loop: Reduction) -> Op:
        slots = self.slots[loop]
        arguments = (loop.body.arguments[0], *(loop.iter_args[i] for i in slots))
        kept = Block(loop.body.ops, arguments, tuple(loop.body.yields[i] for i in slots), loop.body.dim)
        operands = (*loop.bounds, *(loop.init_args[i] for i in slots))
        return self.rewrite(loop.replace(body=kept), tuple(self.new[operand] for operand in operands))
