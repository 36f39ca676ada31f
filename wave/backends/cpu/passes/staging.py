"""Decides which values go through scratch. The rest are inlined into the nests that use them.

A loop nest is made for each write, each Stage, each iter_arg in scratch and each resident value.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ....analysis.footprint import footprint
from ....analysis.sites import Site
from ....ir.core import Argument, Block, Op, Program, RegionOp, without
from ....ir.layout import Dim
from ....ops.elementwise import POINTWISE, pointwise_cost
from ....ops.indexed import Previous
from ....ops.loop import GetResult
from ....ops.memory import Read, Stage, Write
from ....ops.mma import Mma
from ....ops.reduce import Contraction
from ....ops.scan import Scan
from ....passes.base import Pass
from ....tiling.iter_args import carried_in_scratch
from ..ops import Words
from ..schedule.plan import CpuPlan
from ..schedule.register_tiles import contraction_tile

_CHEAPER_THAN_A_ROUND_TRIP = 4  # instructions, against a store and a load
_COSTLIEST = (
    1000  # shared operands count twice, so without a cap a long chain's cost would grow without bound
)


def stage_values(program: Program, plan: CpuPlan) -> Program:
    return _InsertStages(program, _Placement(program, plan).staged).run()


@dataclass(eq=False)
class _Nest:
    earliness: int
    block: Block
    vector_dim: Dim | None
    tile: dict[Dim, int] | None = None
    """Its register tile, which the first contraction that is inlined sets."""
    contracts: bool = False
    """Whether a contraction is, or may yet be, part of it."""
    write: Write | None = None
    has_product: bool = False
    """Whether one is inlined. Its sums fill the registers, so a second one's loop would spill."""


class _Use(NamedTuple):
    nest: _Nest
    space: frozenset[Dim]
    """What the loops around the use run over."""
    takes: type[Contraction] | None
    """The kind of contraction that may be inlined here."""


class _Placement:
    """Walks backwards, so that all of a value's uses are known when its turn comes."""

    def __init__(self, program: Program, plan: CpuPlan) -> None:
        self.plan, self.written = plan, program.written()
        self.staged: dict[Op, bool] = {}
        """For each value to stage, whether it is deferred."""
        self.uses: defaultdict[Op, set[_Use]] = defaultdict(set)
        self.nests = 0
        self.costs: dict[Op, int] = {}
        self.follows_contraction: set[Op] = set()
        self._measure(program)
        self._visit(program.body, {})

    def _measure(self, program: Program) -> None:
        for op in program.body.walk():
            if isinstance(op, POINTWISE) and not self.plan.is_resident(op):
                self.costs[op] = min(
                    _COSTLIEST, pointwise_cost(op) + sum(self.costs.get(x, 0) for x in op.operands)
                )
                after = (
                    x for x in op.operands if isinstance(x, Contraction) or x in self.follows_contraction
                )
                if any(len(x.dims) == len(op.dims) for x in after):
                    self.follows_contraction.add(op)

    def _visit(self, block: Block, steps: dict[Dim, int]) -> None:
        for op in reversed(block.ops):
            if isinstance(op, RegionOp):
                in_scratch = carried_in_scratch(self.plan, op)[::-1]
                for res_idx in in_scratch:
                    self._root(op.body.yields[res_idx], op.body)
                self._visit(op.body, steps | Site(op, (op,)).steps)
                for res_idx in in_scratch:
                    self._root(op.init_args[res_idx], block)
            elif isinstance(op, Write):
                vector_dim = self.plan.vector_dim_of(op)
                contiguous = vector_dim in (None, footprint(op, self.plan.shapes).unit_dim)
                use = self._use(op.space, vector_dim, block, Contraction if contiguous else None)
                use.nest.write = op
                for operand in op.operands:
                    self.uses[operand].add(use)
            elif isinstance(op, Stage):
                self._root(op.source, block, op)
            elif not isinstance(op, Argument | GetResult | Previous):
                self._place(op, block, steps)

    def _place(self, op: Op, block: Block, steps: dict[Dim, int]) -> None:
        uses, extents = self.uses[op], self.plan.extents(steps)
        if isinstance(op, Contraction):
            own_nest = self.plan.is_resident(op) or not self._inline(op, uses, block, extents)
            if own_nest:
                uses = {self._use(op.dims, self.plan.vector_dim_of(op), block, None)}
                if not self.plan.is_resident(op):
                    self.staged[op] = False
            takes = Mma if own_nest and not isinstance(op, Mma) else None
            tile = contraction_tile(self.plan, op, extents) if isinstance(op, Mma) else {}
            shared = [dim for dim in op.dims if 1 < extents[dim] <= tile.get(dim, 0)]
            for operand in op.operands:
                # One register tile takes all the rows that share this operand, so it is used once.
                space = self._looped(without(op.space, without(shared, operand.dims)))
                self.uses[operand] |= {_Use(use.nest, space, takes) for use in uses}
            for use in uses:
                use.nest.contracts = True
            return
        if self.plan.is_resident(op):
            return
        if self._is_worth_keeping(op, uses, block, extents):
            first = max((use.nest for use in uses), key=lambda nest: nest.earliness)
            # Two products in one nest would spill each other's accumulators.
            needs_own_nest = isinstance(op, Read) or (
                first.tile is not None and op in self.follows_contraction
            )
            self.staged[op] = not needs_own_nest and all(
                self._covers_once(use, op, block) for use in uses if use.nest is first
            )
            if self.staged[op]:
                uses = {use for use in uses if use.nest is first}
            else:
                uses = {self._use(op.dims, self.plan.vector_dim(op.dims), block, Contraction)}
        if isinstance(op, Words):
            uses = {use._replace(takes=None) for use in uses}
        for use in uses:
            use.nest.contracts |= op in self.follows_contraction
        for operand in op.operands:
            self.uses[operand] |= uses

    def _is_worth_keeping(self, op: Op, uses: set[_Use], block: Block, extents: dict[Dim, int]) -> bool:
        if isinstance(op, Read) and op.buffer in self.written:
            # The value is what the memory held here, not where it is used.
            return not self._is_added_to_at_once(op, uses, block)
        if not self.plan.fits_cache(op, extents):
            return False
        repeated = len(uses) > 1 or any(
            use.space != self._looped(op.dims) or use.nest.block is not block for use in uses
        )
        if isinstance(op, Read):
            # Only a nest with no contraction can shape its register tile for a transpose.
            strided = [use for use in uses if self.plan.is_strided(op, use.nest.vector_dim)]
            return any(repeated or use.nest.contracts for use in strided) and self.plan.staging.get(
                op.buffer, True
            )
        return repeated and (
            self.costs.get(op, 0) > _CHEAPER_THAN_A_ROUND_TRIP or op in self.follows_contraction
        )

    def _is_added_to_at_once(self, op: Read, uses: set[_Use], block: Block) -> bool:
        """Whether the read is only part of the next write of its memory, each element of its own."""
        after = block.ops[block.ops.index(op) :]
        write = next((x for x in after if isinstance(x, RegionOp) or x.writes == op.buffer), None)
        return (type(op), type(write)) == (Read, Write) and all(
            use.nest.write is write and use.takes is Contraction and self._covers_once(use, op, block)
            for use in uses
        )

    def _inline(self, op: Contraction, uses: set[_Use], block: Block, extents: dict[Dim, int]) -> bool:
        """Makes the contraction part of its one user's nest, if that nest can take its register tile."""
        # A reduction gains more from a nest of its own, into which the product before it can go.
        (x, *_), is_reduction = op.inputs, not isinstance(op, Mma)
        if len(uses) != 1 or (is_reduction and (isinstance(x, Mma) or x in self.follows_contraction)):
            return False
        (use,) = uses
        if use.takes is None or not isinstance(op, use.takes) or not self._covers_once(use, op, block):
            return False
        tile = {
            dim: size for dim, size in contraction_tile(self.plan, op, extents).items() if dim in use.space
        }
        if use.nest.tile is None:
            use.nest.tile = tile
        if use.nest.tile != tile or (use.nest.has_product and not is_reduction):
            return False
        use.nest.has_product |= not is_reduction
        return True

    def _covers_once(self, use: _Use, op: Op, block: Block) -> bool:
        same_loops = use.nest.block is block and use.space == self._looped(op.dims)
        return same_loops and use.nest.vector_dim == self.plan.vector_dim_of(op)

    def _root(self, value: Op, block: Block, stage: Stage | None = None) -> None:
        vector_dim = (stage and stage.along) or self.plan.vector_dim(value.dims)
        shaped = isinstance(value, Scan) or (stage is not None and (stage.along or stage.panel))
        self.uses[value].add(self._use(value.dims, vector_dim, block, None if shaped else Contraction))

    def _use(
        self, space: tuple[Dim, ...], vector_dim: Dim | None, block: Block, takes: type[Contraction] | None
    ) -> _Use:
        """The use that a new nest makes."""
        self.nests += 1
        return _Use(_Nest(self.nests, block, vector_dim), self._looped(space), takes)

    def _looped(self, dims: tuple[Dim, ...]) -> frozenset[Dim]:
        return frozenset(dims) - self.plan.resident


class _InsertStages(Pass):
    def __init__(self, program: Program, staged: dict[Op, bool]) -> None:
        super().__init__(program)
        self.staged = staged

    def rewrite(self, op: Op) -> Op:
        new = self.copy(op)
        if op in self.staged:
            return self.add(Stage(new.type, (new,), deferred=self.staged[op]))
        return new
