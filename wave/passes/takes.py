"""Moves a rearrangement of a register into the reads that the register is computed from.

    rename(exp(read(x)), {M: N})        becomes        exp(read(x, at={M: index(N)}))

The register then needs no scratch, and workgroups may divide M. This is done where each position is a scalar
or runs along one dimension, forwards or backwards, so that the reads stay contiguous.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from ..ir.core import Op, Program, Type, postorder, union
from ..ir.dtypes import i1
from ..ir.layout import Dim
from ..ops.elementwise import POINTWISE, Broadcast, broadcast, is_call, uniform_value
from ..ops.indexed import Gather, Take, indexing_of
from ..ops.leaves import Index, size
from ..ops.memory import Read, Stage
from .base import Pass
from .canonicalize import remove_dead_code

_MOST_REPEATED_OPS = 48  # without a limit, each take in a chain would double all that came before it


def move_takes_into_reads(program: Program) -> Program:
    has_takes = any(isinstance(op, Take) for op in program.body.walk())
    return remove_dead_code(_MoveTakes(program).run()) if has_takes else program


class _MoveTakes(Pass):
    def rewrite(self, op: Op) -> Op:
        if not isinstance(op, Take):
            return self.copy(op)
        take = self.on_new_operands(op)
        at, stage = take.positions, take.source
        if (
            type(stage) is not Stage
            or at.keys() & self.sites[op].looped
            or not all(map(_is_run, at.values()))
        ):
            return self.copy(op)
        values = [
            x for x in postorder([stage.source], lambda x: not at.keys() & x.dims) if at.keys() & x.dims
        ]
        can_redo = (
            isinstance(x, (*POINTWISE, Index, Read)) and not self.builder.is_pinned(x) for x in values
        )
        if len(values) > _MOST_REPEATED_OPS or not all(can_redo):
            return self.copy(op)
        moved: dict[Op, Op] = {}
        for value in values:
            redone = value.replace(operands=tuple(moved.get(x, x) for x in value.operands))
            moved[value] = self._moved(redone, at, is_in_range=bool(uniform_value(take.mask)))
        return self.add(broadcast(moved[stage.source], op.dims))

    def _moved(self, op: Op, at: Mapping[Dim, Op], is_in_range: bool) -> Op:
        if isinstance(op, Index):
            return at[op.dims[0]]
        dims = union(*(at[dim].dims if dim in at else (dim,) for dim in op.dims))
        if not isinstance(op, Read):
            return self.add(op.replace(type=Type(dims, op.dtype)))
        indexing = indexing_of(op)
        new = {dim: at[dim] for dim in indexing.own if dim in at}
        mask, *positions = op.operands or [self.constant(True, i1)]
        # A position that the read already has may count on its `index` being in range.
        checks = [] if is_in_range else [self._is_within(dim, at[dim]) for dim in op.dims if dim in at]
        mask = functools.reduce(functools.partial(self.apply, "and"), checks, mask)
        operands, indexing = (mask, *positions, *new.values()), indexing._replace(at=(*indexing.at, *new))
        gather = Gather(Type(dims, op.dtype), operands, op.buffer, indexing)
        return self.add(gather.replace(elements_per_thread=op.elements_per_thread))

    def _is_within(self, dim: Dim, position: Op) -> Op:
        above = self.apply("lt", self.constant(-1), position)
        return self.apply("and", above, self.apply("lt", position, self.add(size(dim))))


def _is_run(position: Op) -> bool:
    while isinstance(position, Broadcast) or is_call(position, "add", "sub", "neg"):
        varying = [x for x in position.operands if x.dims]
        if len(varying) != 1:
            break
        (position,) = varying
    return isinstance(position, Index) or not position.dims
