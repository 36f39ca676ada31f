"""Moves a rearrangement of a register into the reads that the register is computed from.

    rename(exp(read(x)), {M: N})        becomes        exp(read(x, at={M: index(N)}))

The register then needs no scratch, and workgroups may divide M. This is done where each position is a scalar
or runs along one dimension, forwards or backwards, so that the reads stay contiguous, and for a
stage that is only sampled.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

from ..analysis.dependents import cone
from ..ir.core import Op, Program, Type, union
from ..ir.dtypes import i1
from ..ir.layout import Dim
from ..ops.elementwise import POINTWISE, Broadcast, Elementwise, broadcast, is_call, uniform_value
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
        if type(stage) is not Stage or at.keys() & self.sites[op].looped:
            return self.copy(op)
        if not (all(map(_is_run, at.values())) or (stage.is_sampled and _is_exact(stage.source, at))):
            return self.copy(op)
        in_range = {} if uniform_value(take.mask) else {dim: self._is_within(dim, x) for dim, x in at.items()}
        if stage.is_sampled:  # whose takes have one position, and the cheapest check of it
            in_range = dict.fromkeys(in_range, take.mask)
        moved = moved_into_reads(self, stage.source, at, in_range)
        return self.add(broadcast(moved, op.dims)) if moved else self.copy(op)

    def _is_within(self, dim: Dim, position: Op) -> Op:
        above = self.apply("lt", self.constant(-1), position)
        return self.apply("and", above, self.apply("lt", position, self.add(size(dim))))


def moved_into_reads(
    rewriter: Pass, value: Op, at: Mapping[Dim, Op], in_range: Mapping[Dim, Op]
) -> Op | None:
    """A new value computed again at other positions; None unless it is a short pointwise function of reads.

    `in_range` has a condition for each position that may be out of range.
    """
    values = cone([value], at)
    if not _can_be_redone(values) or any(map(rewriter.builder.is_pinned, values)):
        return None
    moved: dict[Op, Op] = {}
    for op in values:
        redone = op.replace(operands=tuple(moved.get(x, x) for x in op.operands))
        moved[op] = _moved(rewriter, redone, at, in_range)
    return moved.get(value, value)


def can_be_sampled(value: Op, dims: Collection[Dim]) -> bool:
    """Whether `moved_into_reads` can give the value's very bits at other positions along `dims`."""
    return _can_be_redone(cone([value], dims)) and _is_exact(value, dims)


def _can_be_redone(values: Collection[Op]) -> bool:
    return len(values) <= _MOST_REPEATED_OPS and all(isinstance(x, (*POINTWISE, Index, Read)) for x in values)


def _moved(rewriter: Pass, op: Op, at: Mapping[Dim, Op], in_range: Mapping[Dim, Op]) -> Op:
    if isinstance(op, Index):
        return at[op.dims[0]]
    dims = union(*(at[dim].dims if dim in at else (dim,) for dim in op.dims))
    if not isinstance(op, Read):
        return rewriter.add(op.replace(type=Type(dims, op.dtype)))
    indexing = indexing_of(op)
    new = {dim: at[dim] for dim in indexing.own if dim in at}
    mask, *positions = op.operands or [rewriter.constant(True, i1)]
    # A position that the read already has may count on its `index` being in range.
    checks = [in_range[dim] for dim in op.dims if dim in in_range]
    mask = functools.reduce(functools.partial(rewriter.apply, "and"), checks, mask)
    operands, indexing = (mask, *positions, *new.values()), indexing._replace(at=(*indexing.at, *new))
    gather = Gather(Type(dims, op.dtype), operands, op.buffer, indexing)
    return rewriter.add(gather.replace(elements_per_thread=op.elements_per_thread))


def _is_exact(value: Op, dims: Collection[Dim]) -> bool:
    """Whether computing the value again is sure to give the same bits."""
    rounded = (x for x in cone([value], dims) if isinstance(x, Elementwise) and x.dtype.is_floating_point)
    return all(is_call(x, "where", "neg", "abs") for x in rounded)


def _is_run(position: Op) -> bool:
    while isinstance(position, Broadcast) or is_call(position, "add", "sub", "neg"):
        varying = [x for x in position.operands if x.dims]
        if len(varying) != 1:
            break
        (position,) = varying
    return isinstance(position, Index) or not position.dims
