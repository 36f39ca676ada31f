"""Uses what this version knows of the sizes."""

from __future__ import annotations

from ..ir.core import Op, Program
from ..ir.dtypes import i64
from ..ir.rewrite import Rewriter
from ..ir.shapes import Shapes
from ..ops.elementwise import Elementwise, broadcast
from ..ops.indexed import Gather, Take
from ..ops.leaves import Parameter, constant
from ..ops.memory import Stage
from ..ops.scan import Scan


def specialize(program: Program, shapes: Shapes) -> Program:
    return _Specialize(program, shapes).run()


class _Specialize(Rewriter):
    def __init__(self, program: Program, shapes: Shapes) -> None:
        super().__init__(program)
        self.shapes = shapes

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        add, largest = self.builder.add, self.shapes.largest
        if isinstance(op, Elementwise):
            operands = tuple(map(self._known, operands))
        elif isinstance(op, Gather | Take) and 0 in map(largest, op.indexing.dims):
            # A masked load may go to the first element instead, and here there is none.
            return add(broadcast(add(constant(0, op.dtype)), op.dims))
        elif isinstance(op, Scan) and largest(op.dim) <= 1:
            return operands[op.res_idx]
        new = super().rewrite(op, operands)
        # A scan has a loop nest to itself.
        return add(Stage(new.type, (new,))) if isinstance(op, Scan) else new

    def _known(self, op: Op) -> Op:
        is_size = isinstance(op, Parameter) and op.source.kind == "size"
        size = self.shapes.static_size(op.source.name) if isinstance(op, Parameter) and is_size else None
        return op if size is None else self.builder.add(constant(size, i64))
