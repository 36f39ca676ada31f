"""Chooses the next reductions that should share a loop.

A reduction over a long dimension gains from a loop in three cases:

- Its operands hold a product that is larger than what it is made from, as attention's scores are.
- It needs another's result, and their operands are in no memory, or too long for any cache. A softmax of
  ordinary rows has no loop.
- A mask lets the loop leave positions out.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...analysis.dependents import cone, dependents, inputs, varies
from ...ir.builder import Builder
from ...ir.core import Op, Program, RegionOp, postorder, without
from ...ir.dtypes import STORAGE_ONLY
from ...ir.layout import Dim
from ...ir.shapes import Shapes
from ...ops.elementwise import POINTWISE, is_call
from ...ops.indexed import Indexed, Take
from ...ops.leaves import Index
from ...ops.memory import Read, Sorted, Stage
from ...ops.mma import Mma, is_reproducible
from ...ops.reduce import Contraction, Reduce, combining_function
from ...ops.scan import Scan
from ...schedule.constraints import Requests
from ..tasks import needed_by
from ..ties import is_sum, tied_values
from .conditions import Fact, conjuncts
from .masks import Mask, find_masks
from .repairs import Peak, Repairs, Term

LONGEST_WHOLE = 128  # positions: a loop's step is about this long, so it would run once
_TOO_SHORT_TO_SKIP = 32  # positions: a register tile or two, of which bounds could leave out none
_WIDEST_ROW = 512  # a row that is reduced from up to this many elements is no small part of the work
_OUTSIDE_CACHES = 1 << 21  # positions: a second pass over such a row must fetch it again


class Group(NamedTuple):
    dim: Dim
    outer: tuple[Dim, ...]
    """Other dimensions that the reductions fold. Each gets a loop of step 1 round the one over `dim`."""
    terms: dict[Contraction, Term]
    peaks: list[Peak]
    masks: list[Mask]
    repeated: set[Op]
    """Sums that are computed in the loop and elsewhere, and must first get a fixed order to agree."""


def next_group(program: Program, shapes: Shapes, requests: Requests, looped: Collection[Dim]) -> Group | None:
    """`looped` are the dimensions that have been given loops so far."""
    search = _Search(program, shapes, requests, looped)
    return next(filter(None, map(search.group_of, search.reductions)), None)


class _Search:
    def __init__(self, program: Program, shapes: Shapes, requests: Requests, looped: Collection[Dim]) -> None:
        self.body, self.shapes, self.requests, self.looped = program.body, shapes, requests, looped
        self.tied = {*filter(is_sum, tied_values(program))}
        self.is_pinned = Builder(program.written()).is_pinned
        self.reductions = [
            op
            for op in program.body.ops
            if isinstance(op, Contraction) and not is_reproducible(op) and self._long_dims(op, op.contracted)
        ]

    def group_of(self, seed: Contraction) -> Group | None:
        dims = self._folded_dims(seed)
        dim = self._long_dims(seed, dims)[-1]
        if not self._may_gain(cone(seed.inputs, dims), dim):
            return None
        order = seed.inputs[0].dims
        before = [x for x in order[: order.index(dim)] if x in dims and self.shapes.largest(x) > 1]
        outer = without(before, [*self.requests.steps])
        if seed not in (family := self._family(seed, dims, (*outer, dim))):
            return None
        values, whole = cone([x for op in family for x in op.inputs], dims), self._needed_whole(dim)
        if any(isinstance(x, Contraction) and x in whole for x in values):
            return None
        late = dependents(self.body, family)
        terms = self._terms(family, late, dims)
        later = cone([x for op in family if op not in terms for x in op.inputs], dims)
        if any(isinstance(x, Stage) and x in later for op in terms for x in op.inputs):
            return None  # the kernel keeps it, so that every use sees the same bits
        peaks = list(dict.fromkeys(x.repair.peak for x in terms.values() if x.repair and x.repair.peak))
        masks = self._masks(terms.values(), peaks, values, dim, outer)
        is_chain = dim in self.looped or any(x in late for op in family for x in op.inputs)
        repeated = self._repeated(terms, later, dims)
        if any(isinstance(x, Reduce) and not _is_beside_a_product(x, values) for x in repeated):
            return None  # to keep a row of it is several times faster than to sum it twice in a fixed order
        group = Group(dim, outer, terms, peaks, masks, repeated)
        skips = late.isdisjoint(whole) and _skips_much(masks, values, dim)
        return group if skips or self._saves_memory(group, values, is_chain) else None

    def _may_gain(self, values: Sequence[Op], dim: Dim) -> bool:
        """A quick look at one reduction's operands."""
        has_mask = any(is_call(x, "where") for x in values)
        if self.shapes.largest(dim) <= LONGEST_WHOLE:
            return has_mask and any(_is_expanding(x, values) for x in values)
        is_computed = any(isinstance(x, Contraction) or not _is_in_memory(x, values) for x in values)
        return has_mask or is_computed or self._is_streamed(dim)

    def _saves_memory(self, group: Group, values: Sequence[Op], is_chain: bool) -> bool:
        """Whether the loop spares the kernel a large value, or a pass over a long row."""
        if self.shapes.largest(group.dim) <= LONGEST_WHOLE:
            return False
        if self._is_streamed(group.dim) and (group.peaks or any(x.summary for x in group.terms.values())):
            return True
        avoided = (x for x in values if _is_expanding(x, values) or (is_chain and self._is_costly(x, values)))
        return any(all(self._outgrows(x, op) for op in group.terms) for x in avoided)

    def _terms(
        self, family: Sequence[Contraction], late: Collection[Op], dims: tuple[Dim, ...]
    ) -> dict[Contraction, Term]:
        """The loop will stand in the place of its first reduction, and pinned ops cannot move before that."""
        ops, repairs = self.body.ops, Repairs(family, late, dims, self.shapes)
        unready = set(filter(self.is_pinned, ops[ops.index(family[0]) :]))
        return {
            op: term
            for op in family
            if (term := repairs.term(op)) and unready.isdisjoint(postorder([term.of_tile], lambda _: False))
        }

    def _masks(
        self,
        terms: Collection[Term],
        peaks: Sequence[Peak],
        values: Sequence[Op],
        dim: Dim,
        outer: Sequence[Dim],
    ) -> list[Mask]:
        if any(term.summary for term in terms):
            return []
        reductions = [x.of_tile for x in terms] + [x.of_tile for x in peaks]
        masks = find_masks(reductions, [x.top for x in peaks], dim, outer, self.shapes)
        # Past a row's bounds a tile holds anything, which must not reach other rows.
        mixed = {along for x in values for along in _mixed_dims(x)}
        return [mask for mask in masks if not varies(mask.fact.condition, mixed)]

    def _repeated(self, terms: Collection[Contraction], later: Sequence[Op], dims: Sequence[Dim]) -> set[Op]:
        found = self.tied.intersection(cone([x for op in terms for x in op.inputs], dims))
        if found:
            acting = (op for op in self.body.ops if op.has_effect or isinstance(op, RegionOp))
            found &= needed_by(acting, terms)
        if any(combining_function(op) in ("maximum", "minimum") for op in terms):
            # So that `exp(s - max(s))` is 1 at the peak, however large the scores are.
            products = (x for x in later if isinstance(x, Mma) and len(x.contracted) == 1)
            found.update(x for x in products if not x.reproducible and x.a.dtype not in STORAGE_ONLY)
        return found

    def _is_streamed(self, dim: Dim) -> bool:
        return self.shapes.sizes[dim] >= _OUTSIDE_CACHES

    def _long_dims(self, op: Contraction, among: Sequence[Dim]) -> list[Dim]:
        """In the order of the operand's dimensions. None if the user has spread one, or one is empty."""
        largest, spread = self.shapes.largest, {*self.requests.workgroups, *self.requests.waves}
        if any(dim in spread or largest(dim) == 0 for dim in op.contracted):
            return []
        dims = [dim for dim in op.inputs[0].dims if dim in among and largest(dim) > _TOO_SHORT_TO_SKIP]
        return [dim for dim in dims if largest(dim) > LONGEST_WHOLE] or dims

    def _folded_dims(self, seed: Contraction) -> tuple[Dim, ...]:
        """What the loops fold. A plain reduction of several dimensions can leave the others for later."""
        if isinstance(seed, Mma) or len(seed.contracted) == 1:
            return seed.contracted
        shared = {x for x in cone(seed.inputs, seed.contracted) if isinstance(x, Contraction)}
        for op in self.reductions:
            leads = isinstance(op, Mma) or len(op.contracted) == 1
            if (
                leads
                and {*op.contracted} <= {*seed.contracted}
                and shared & {*cone(op.inputs, op.contracted)}
            ):
                return op.contracted
        return (self._long_dims(seed, seed.contracted)[-1],)

    def _family(self, seed: Contraction, dims: Sequence[Dim], looped: Sequence[Dim]) -> list[Contraction]:
        """The reductions that a loop could compute by tiles, and that share work with the seed."""
        work, is_streamed = {}, self._is_streamed(looped[-1])
        for op in self.reductions:
            folds_dims = (
                {*dims} <= {*op.contracted} if isinstance(op, Reduce) else {*dims} == {*op.contracted}
            )
            if folds_dims and all(self._can_tile(x, looped) for x in cone(op.inputs, looped)):
                work[op] = {x for x in cone(op.inputs, dims) if _is_work(x) or (is_streamed and x.reads)}
        shared, family = set(work.get(seed, ())), {seed}
        while joining := [op for op in work if op not in family and shared & work[op]]:
            family.update(joining)
            shared.update(*(work[op] for op in joining))
        return [op for op in work if op in family]

    def _can_tile(self, op: Op, dims: Sequence[Dim]) -> bool:
        kinds = (*POINTWISE, Index, Read, Contraction, Stage, Scan, Take)
        return isinstance(op, kinds) and not self.is_pinned(op) and {*dims}.isdisjoint(_mixed_dims(op))

    def _needed_whole(self, dim: Dim) -> set[Op]:
        """The values along `dim` that something other than a reduction needs, such as a write."""
        users = (op for op in self.body.ops if op.has_effect or isinstance(op, RegionOp | Scan | Take))
        ends = (op for op in users if dim not in op.dims or dim in _mixed_dims(op))
        return set(cone([x for op in ends for x in inputs(op)], [dim]))

    def _outgrows(self, x: Op, reduction: Contraction) -> bool:
        """Whether `x` may be larger than what the loop would carry in its place."""
        carried = math.prod(self.shapes.sizes[dim] for dim in without(reduction.dims, x.dims))
        return math.prod(map(self.shapes.largest, without(x.dims, reduction.dims))) > carried

    def _is_costly(self, x: Op, values: Sequence[Op]) -> bool:
        """Whether a second pass over `x` would have to keep it or to compute it again."""
        if isinstance(x, Contraction):
            return math.prod(self.shapes.sizes[dim] for dim in x.contracted) <= _WIDEST_ROW
        return x.dtype.is_floating_point and not _is_in_memory(x, values)


def _mixed_dims(op: Op) -> tuple[Dim, ...]:
    """The dimensions along which the op needs other positions than its own."""
    match op:
        case Contraction():
            return op.contracted
        case Scan():
            return (op.dim,)
        case Sorted(along=str(along)):
            return (along,)
    return op.indexing.at if isinstance(op, Take) else ()


def _is_work(op: Op) -> bool:
    """Whether it is worth sharing. Positions and conditions cost little, and may bring other masks."""
    return isinstance(op, Contraction | Stage) or (op.dtype.is_floating_point and bool(op.operands))


def _is_expanding(x: Op, values: Sequence[Op]) -> bool:
    """Whether `x` is a product that is larger than all that it is made from."""
    return isinstance(x, Contraction) and not _is_in_memory(x, postorder([x], lambda y: y not in values))


def _is_beside_a_product(x: Op, values: Sequence[Op]) -> bool:
    """Whether `x` is small beside one, as a key's norm is."""
    return any(isinstance(op, Mma) and {*x.dims} < {*op.dims} for op in values)


def _is_in_memory(x: Op, values: Sequence[Op]) -> bool:
    """Whether one of the values is a read that has all of the dimensions of `x`."""
    return any(isinstance(op, Read) and {*x.dims} <= {*op.dims} for op in values)


def _skips_much(masks: Sequence[Mask], values: Sequence[Op], dim: Dim) -> bool:
    """A read's own mask only trims edges, as a rule. Where rows pick one position each, those lie apart."""
    reads = (op for op in values if isinstance(op, Indexed))
    edges = {
        part.condition for op in reads for part in conjuncts(Fact(op.operands[isinstance(op, Take)], True))
    }

    def picks_one(x: Op) -> bool:
        return is_call(x, "eq", "ne") and any(isinstance(y, Index) for y in x.operands)

    conditions = (mask.fact.condition for mask in masks)
    return any(varies(x, [dim]) and x not in edges and not picks_one(x) for x in conditions)
