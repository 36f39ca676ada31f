"""Looks a function of four bits up in a vector of its sixteen values.

Unpacking 4-bit weights is such a function: a mask, a conversion, an offset and a scale. The table is
made like any other value, so it is shared, and leaves every loop in which the scale does not change.
"""

from __future__ import annotations

from ....analysis.patterns import match_pattern
from ....ir.core import Op, Program, postorder
from ....ir.dtypes import i1, i16, i32
from ....ops.elementwise import POINTWISE, Broadcast, cast, pointwise_cost, uniform_value
from ....ops.leaves import Index
from ....ops.pieces import piece_type
from ....passes.base import Pass
from ....passes.canonicalize import remove_dead_code
from ....targets.cpu import CpuTarget
from ..ops import Lookup

_ENTRIES = 16
_WORTH_A_TABLE = 4  # instructions: a lookup takes up to three


def use_lookups(program: Program, target: CpuTarget) -> Program:
    if not any(map(_four_bits_of, program.body.walk())):
        return program
    return remove_dead_code(_Lookups(program, target).run())


class _Lookups(Pass):
    def __init__(self, program: Program, target: CpuTarget) -> None:
        super().__init__(program)
        self.target = target
        self.keys: dict[Op, Op] = {}
        """For each vector that depends on one such mask and otherwise on scalars, that mask."""
        self.costly_steps: dict[Op, set[Op]] = {}
        """The ops from the mask to each such vector that cost something, until they are worth a table."""
        self.tables: dict[Op, Op] = {}

    def rewrite(self, op: Op) -> Op:
        keys = {self.keys.get(x) for x in op.operands if not isinstance(x, Broadcast)}
        if _four_bits_of(op):
            self.keys[op], self.costly_steps[op] = op, {op}
        elif isinstance(op, POINTWISE) and len(keys) == 1 and (key := keys.pop()):
            self.keys[op] = key
            earlier = [self.costly_steps[x] for x in op.operands if x in self.keys]
            steps = set[Op]().union(*earlier, [op] if pointwise_cost(op) else [])
            self.costly_steps[op] = next(filter(_is_worth_a_table, earlier), steps)
            fits = (op.dtype.itemsize, op.type.layout.width) in self.target.lookups
            if fits and _is_worth_a_table(steps):
                return self._looked_up(op, key)
        return self.copy(op)

    def _looked_up(self, op: Op, key: Op) -> Op:
        add, tables, source = self.add, self.tables, _four_bits_of(key)
        assert source is not None

        def entries(x: Op, step: Op) -> Op:
            if step is key and x is source:
                return add(Index(piece_type(source.dtype, _ENTRIES), ()))
            return tables.get(x) or add(self.new[x].replace(type=piece_type(x.dtype, _ENTRIES)))

        for step in postorder([op], lambda x: x is key or x in tables or x not in self.keys):
            if step in self.keys and step not in tables:
                operands = tuple(entries(x, step) for x in step.operands)
                tables[step] = add(step.replace(type=piece_type(step.dtype, _ENTRIES), operands=operands))
        return add(
            Lookup(op.type, (tables[op], add(cast(self.new[source], i16 if op.dtype.itemsize == 2 else i32))))
        )


def _is_worth_a_table(steps: set[Op]) -> bool:
    return sum(map(pointwise_cost, steps)) >= _WORTH_A_TABLE


def _four_bits_of(op: Op) -> Op | None:
    """The vector `x`, if `op` is `x & mask` for a mask of up to four low bits."""
    pattern = "and", lambda x: not isinstance(x, Broadcast), lambda x: uniform_value(x) in range(_ENTRIES)
    found = match_pattern(op, pattern) if op.dims and op.dtype != i1 else None
    return found[0] if found else None
