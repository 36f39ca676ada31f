"""Puts in the sizes that this version knows, and removes gathers and scans that those make trivial."""

from __future__ import annotations

from ..ir.core import Op, Program, postorder
from ..ir.shapes import Shapes
from ..ops.elementwise import Elementwise
from ..ops.indexed import Gather, Take
from ..ops.leaves import Parameter
from ..ops.memory import Stage
from ..ops.scan import Scan
from ..tracing.scalar_expressions import evaluate, is_computable
from .base import Pass


def specialize(program: Program, shapes: Shapes) -> Program:
    return _Specialize(program, shapes).run()


def static_value(scalar: Op, shapes: Shapes) -> float | None:
    """The scalar's value, if that follows from constants and static sizes."""
    if not is_computable(scalar):
        return None
    sources = (op.source for op in postorder([scalar], lambda _: False) if isinstance(op, Parameter))
    if any(source.kind != "size" or source.name in shapes.dynamic for source in sources):
        return None
    return float(evaluate(scalar, shapes.sizes, {}))


class _Specialize(Pass):
    def __init__(self, program: Program, shapes: Shapes) -> None:
        super().__init__(program)
        self.shapes = shapes

    def rewrite(self, op: Op) -> Op:
        largest = self.shapes.largest
        if isinstance(op, Elementwise):
            return self.copy(op, operands=tuple(self._known(self.new[x]) for x in op.operands))
        if isinstance(op, Gather | Take) and 0 in map(largest, op.indexing.dims):
            # A masked load may go to the first element instead, and here there is none.
            return self.filled(0, op.type)
        if isinstance(op, Scan) and largest(op.dim) <= 1:
            return self.new[op.values[op.res_idx]]
        new = self.copy(op)
        # A scan has a loop nest to itself.
        return self.add(Stage(new.type, (new,))) if isinstance(op, Scan) else new

    def _known(self, op: Op) -> Op:
        if not isinstance(op, Parameter) or op.source.kind != "size":
            return op
        size = self.shapes.static_size(op.source.name)
        return op if size is None else self.constant(size)
