"""Stages the operands of matrix products in the form in which the innermost loop reads them.

A Stage is hoisted like any other op, so an operand is packed at the outermost loop in which it
is invariant.
"""

from __future__ import annotations

import math
from collections import Counter

from ....analysis.footprint import main_unit_dim
from ....ir.core import Op, Program, without
from ....ir.launch import ceil_div
from ....ops.elementwise import cast, uniform_value
from ....ops.indexed import Take
from ....ops.memory import Read, Stage
from ....ops.mma import Mma
from ....ops.reduce import Contraction
from ....passes.base import PlannedPass
from ....passes.canonicalize import remove_dead_code
from ....tiling.trees import inlined, instructions, is_kept
from ..ops import DotMma, Words, in_words, word_of
from ..schedule.plan import CpuPlan
from ..schedule.register_tiles import contraction_tile

_USES_THAT_REPAY_A_COPY = 3  # a copy costs a read and a write, and makes each later read contiguous
_USES_THAT_REPAY_A_TRANSPOSE = 8  # the same with shuffles, which cost more than the moves
_CHEAP = 4  # instructions: computing such a value again costs no more than loading it
_SLACK = 4  # an operand is better fetched from memory than computed again for every register tile


def pack_operands(program: Program, plan: CpuPlan) -> Program:
    return remove_dead_code(_Pack(program, plan).run())


class _Pack(PlannedPass[CpuPlan]):
    def __init__(self, program: Program, plan: CpuPlan) -> None:
        super().__init__(program, plan)
        self.users = Counter(operand for op in self.sites for operand in set(op.operands))

    def rewrite(self, op: Op) -> Op:
        if not isinstance(op, Mma):
            return self.copy(op)
        factors = [self.new[x] if word_of(op) else self.add(cast(self.new[x], op.dtype)) for x in op.inputs]
        factors = [self._staged(op, old, new) for old, new in zip(op.inputs, factors)]
        streamed = [x for x in factors if isinstance(x, Words) and x.watched_side is not None]
        if len(streamed) == 1 and self.plan.vector_dim_of(op) in op.contracted:
            # Each of its vectors meets only a few others, so it is cheaper to look at the results.
            unwatched = self.add(streamed[0].replace(watched_side=None))
            factors = [unwatched if x in streamed else x for x in factors]
        return self.copy(op, operands=tuple(factors))

    def _staged(self, op: Mma, old: Op, operand: Op) -> Op:
        plan, site, word = self.plan, self.sites[op], word_of(op)
        extents = plan.extents(site.steps)
        if plan.is_turned(op, operand) and plan.fits_cache(operand, in_words(extents, word), _SLACK):
            along = plan.vector_dim_of(op)
            panel = contraction_tile(plan, op, extents)[along or ""]
            return self.add(Stage(operand.type, (operand,), along, panel))
        if is_kept(plan, operand) or not plan.fits_cache(operand, in_words(extents, word), _SLACK):
            return operand
        tile, vector_dim = contraction_tile(plan, op, extents), plan.vector_dim_of(op)
        values = inlined(plan, operand)
        uses = math.prod(ceil_div(extents[dim], tile[dim]) for dim in without(op.dims, operand.dims))
        if len(self.sites[old].loops if old in self.sites else site.loops) < len(site.loops):
            uses *= _USES_THAT_REPAY_A_COPY
        reads = [value for value in values if isinstance(value, Read)]
        unit_dim = main_unit_dim(reads, plan.shapes)
        source = operand
        if word is not None:
            (narrow,) = operand.operands
            taken = narrow.source if isinstance(narrow, Take) else None
            if word.dim == (taken.along if isinstance(taken, Stage) else unit_dim):
                source = narrow
        is_uniform = word is not None and uniform_value(*operand.operands) is not None
        computed = not isinstance(source, Read | Take) and not is_uniform
        transposes = bool(reads) and unit_dim not in op.contracted and uses >= _USES_THAT_REPAY_A_TRANSPOSE
        if vector_dim in operand.dims:
            # Where words are watched for subnormals, a copy also spares watching them at each use.
            is_watched = isinstance(op, DotMma) and op.dot.flushes
            # Windows that lie along the vectors share their cache lines, and a copy of each would not.
            overlaps = isinstance(operand, Take) and any(
                vector_dim in x.strides and x.ratio == 1 for x in plan.windows
            )
            uses = 1 if overlaps else uses
            reordered = (vector_dim in op.dims or is_watched) and uses >= _USES_THAT_REPAY_A_COPY
            is_only_widened = instructions(values) <= 1 and uses < _USES_THAT_REPAY_A_COPY
            wanted = (
                (computed and uses > 1 and not is_only_widened)
                or reordered
                or any(plan.is_strided(x, vector_dim) for x in reads)
            )
        else:
            wanted = computed or transposes  # or it would be computed one scalar at a time
        contracts = any(isinstance(value, Contraction) for value in values)
        asked = [plan.staging[x.buffer] for x in reads if x.buffer in plan.staging]
        if not (any(asked) if asked else wanted):
            return operand
        stage = Stage(operand.type, (operand,))
        if not word and self.users[old] > 1 and (contracts or instructions(values) > _CHEAP):
            return operand  # it is staged for all its users, in the plain form
        if vector_dim in operand.dims and vector_dim in op.dims and (word or not contracts):
            return self.add(stage.replace(panel=tile[vector_dim]))
        if vector_dim in operand.dims or (contracts and not word):
            return self.add(stage)
        along = max(op.contracted, key=extents.__getitem__)
        if unit_dim in operand.dims and not transposes and extents[unit_dim] >= plan.width:
            along = unit_dim
        return self.add(stage if along in plan.resident else stage.replace(along=along))
