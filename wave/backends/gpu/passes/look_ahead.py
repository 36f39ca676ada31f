"""What the passes share that do some of a loop's work in an earlier iteration."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.core import Op, Program, postorder
from ....ir.dtypes import DType, i64
from ....ops.elementwise import cast
from ....ops.integers import Int, as_int, as_op
from ....ops.loop import Reduction
from ....ops.registers import Load
from ....passes.base import Pass


class LookAhead(Pass):
    def __init__(self, program: Program, counter: DType) -> None:
        """Loops count in `counter`."""
        super().__init__(program)
        self.counter = counter

    def at(self, loop: Reduction, position: Int, roots: Sequence[Op], exists: Op | None = None) -> list[Op]:
        """`roots` for another iteration, with their operands added. `exists` masks that iteration's loads."""
        inside, new = set(loop.body.ops), {loop.position: as_op(self.builder, position)}
        moved = {}
        for op in (op for op in postorder(roots, lambda x: x not in inside) if op in inside):
            moved[op] = op.replace(operands=tuple(new.get(x) or self.new[x] for x in op.operands))
            if exists is not None and isinstance(load := moved[op], Load):
                moved[op] = load.replace(mask=self.apply("and", load.mask, exists))
            if not op.has_effect:
                new[op] = self.add(moved[op])
        return [moved[root] for root in roots]

    def is_before(self, a: Int, b: Int) -> Op:
        return self._as_counters("lt", a, b)

    def following(self, loop: Reduction, position: Int) -> Int:
        """In a new loop. The last iteration fetches its own tile again, which takes no branch and no mask."""
        (start, stop), step = (as_int(self.builder, x) for x in loop.controls), loop.step or 1
        least = self._as_counters("minimum", position + step, start + (stop - start - 1) // step * step)
        return as_int(self.builder, self.add(cast(least, i64)))

    def _as_counters(self, function: str, a: Int, b: Int) -> Op:
        """A GPU's scalar unit cannot compare in 64 bits."""
        operands = (self.add(cast(as_op(self.builder, x), self.counter)) for x in (a, b))
        return self.apply(function, *operands)
