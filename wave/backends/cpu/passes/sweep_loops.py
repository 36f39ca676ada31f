"""Writes a launch that puts a formula's values inside loops of its own choosing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from ....errors import user_location
from ....ir.builder import Builder
from ....ir.core import Buffer, Op, Program, postorder
from ....ir.dtypes import i1, i64
from ....ir.layout import Dim
from ....ir.shapes import Shapes
from ....ops.elementwise import broadcast
from ....ops.leaves import constant, size
from ....ops.loop import add_loop, add_results
from ....ops.memory import read, write
from ....passes.canonicalize import canonicalize
from ....passes.normalize import normalize
from ....passes.partials import Parts, bounds_of_parts
from ....schedule.constraints import Request, Requests

Body = Callable[[Sequence[Op]], Sequence[Op]]
"""From the iter_args to their next values."""


def in_parts(
    dim: Dim, number: int, granule: int, shapes: Shapes, requests: Requests
) -> tuple[Parts, Shapes, Requests]:
    """Parts of `dim`, and the setting of a launch in which a workgroup takes one."""
    parts = Parts(dim, f"parts of {dim} in a sweep", number, granule)
    return (
        parts,
        replace(shapes, sizes={**shapes.sizes, parts.dim: number}),
        replace(requests, workgroups={parts.dim: Request(1, user_location())}),
    )


def stored(value: Op, buffer: Buffer) -> Op:
    return write(value, constant(True, i1), buffer)


class SweepLoops:
    def __init__(
        self,
        program: Program,
        written: Collection[Buffer],
        steps: Mapping[Dim, int],
        given: Mapping[Op, Buffer],
    ) -> None:
        """`written` are the new buffers that it writes, and `given` the values that it reads from others."""
        self.name, self.steps, self.given = program.name, steps, given
        self.builder = Builder({*program.written(), *written}, program.location)

    def finish(self) -> Program:
        return normalize(canonicalize(Program(self.name, self.builder.finish())))

    def loops(
        self, dims: Sequence[Dim], inits: Sequence[Op], body: Body, bounds: Callable[[], Sequence[Op]]
    ) -> Sequence[Op]:
        """`bounds` gives those of the last loop."""
        if not dims:
            return body(inits)

        def tile(_: Op, *iter_args: Op) -> Sequence[Op]:
            return self.loops(dims[1:], iter_args, body, bounds)

        ends = bounds() if len(dims) == 1 else self.range_of(dims[0])
        return add_results(
            self.builder, add_loop(self.builder, ends, self.steps[dims[0]], inits, tile, dims[0])
        )

    def range_of(self, dim: Dim, parts: Parts | None = None) -> Sequence[Op]:
        whole = self.computed([constant(0, i64), size(dim)])
        return bounds_of_parts(self.builder, parts, *whole) if parts else whole

    def computed(self, roots: Sequence[Op], known: Mapping[Op, Op] | None = None) -> list[Op]:
        """Adds the expressions where the builder stands, which shares and hoists their parts."""
        values, add = dict(known or {}), self.builder.add
        for op in postorder(roots, lambda x: x in values or x in self.given):
            self.builder.location = op.location or self.builder.location
            if op in self.given:
                values[op] = add(broadcast(add(read(self.given[op])), op.dims))
            elif op not in values:
                values[op] = add(op.replace(operands=tuple(values[x] for x in op.operands)))
        return [values[x] for x in roots]
