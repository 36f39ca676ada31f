"""Decides what goes through a GPU's shared memory, and lets products accumulate in place."""

from __future__ import annotations

import math
from collections import Counter

from ..errors import WaveError
from ..ir.core import Op, Program, without
from ..ir.rewrite import Rewriter
from ..ops.elementwise import Elementwise, cast
from ..ops.memory import Read, Stage
from ..ops.mma import Mma
from ..ops.reduce import Contraction
from ..schedule.footprint import touched
from ..schedule.gpu.plan import GpuPlan
from ..schedule.workload import sites
from .contraction import LONGEST_CHAIN
from .storage import staged_bytes
from .trees import inlined

_SHARE_FOR_CHOICES = 0.75  # the rest is left for what has to be staged


def stage_for_threads(program: Program, plan: GpuPlan) -> Program:
    return _Stage(program, plan).run()


def accumulate_in_place(program: Program, plan: GpuPlan) -> Program:
    return _Accumulate(program, plan).run()


class _Stage(Rewriter):
    def __init__(self, program: Program, plan: GpuPlan) -> None:
        super().__init__(program)
        self.plan = plan
        self.sites = {site.op: site for site in sites(program.body)}
        self.factors = {operand for op in self.sites if isinstance(op, Mma) for operand in op.operands[:2]}
        self.staged: dict[Op, int] = {}
        self.users_tiles: dict[Op, int] = {}

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        plan = self.plan
        if isinstance(op, Mma):
            operands = (*(self._factor(op, operand) for operand in operands[:2]), *operands[2:])
        new = super().rewrite(op, operands)
        changes = isinstance(op, Read) and op.buffer in plan.written
        if (changes or isinstance(op, Contraction)) and not plan.is_resident(new):
            return self.builder.add(Stage(new.type, (new,)))
        if isinstance(op, Read) and not changes and op not in self.factors and self._is_transposed(op):
            stage = Stage(new.type, (new,), along=touched(op, plan.shapes).unit_dim)
            return self._if_it_fits(stage, op, plan.staging.get(op.buffer))
        return new

    def _is_transposed(self, read: Read) -> bool:
        """Whether lanes would stride through it, though the tile is deep along its contiguous dimension."""
        plan, unit_dim = self.plan, touched(read, self.plan.shapes).unit_dim
        lead = plan.vector_dims[:1]
        crosses = unit_dim is not None and unit_dim not in lead and set(lead) <= set(read.dims)
        return crosses and not plan.roles and plan.waves.get(unit_dim or "", 1) >= 8

    def _factor(self, op: Mma, operand: Op) -> Op:
        """Many threads use each element of a product's operand, so they fetch it once, together."""
        plan, use = self.plan, self.plan.matrix_use(op)
        reads = [value.buffer for value in inlined(plan, operand) if isinstance(value, Read)]
        asked = next((plan.staging[buffer] for buffer in reads if buffer in plan.staging), None)
        if not plan.is_uniform(operand) and (asked or plan.result_axes(op) is not None):
            rows = without(operand.dims, op.contracted)
            along = use.k if use else next((dim for dim in rows if dim in plan.roles), None)
            operand = self._if_it_fits(Stage(operand.type, (operand,), along=along), op, asked)
        return operand if use else self.builder.add(cast(operand, op.dtype))

    def _if_it_fits(self, stage: Stage, user: Op, asked: bool | None) -> Op:
        plan, (value,), steps = self.plan, stage.operands, self.sites[user].steps
        size = staged_bytes(plan, stage, steps)
        if asked is False or size is None:
            return value
        bounded = plan.resident | plan.waves.keys() | steps.keys()
        sized_by_user = bounded.issuperset(value.dims) and not plan.sized_by_user.isdisjoint(value.dims)
        if sized_by_user and (asked or isinstance(user, Mma)):
            self._check_users_tile(stage, user)
        limit = plan.target.shared_bytes * (1 if asked or sized_by_user else _SHARE_FOR_CHOICES)
        if sum((self.staged | {value: size}).values()) > limit:
            return value
        self.staged[value] = size
        return self.builder.add(stage)

    def _check_users_tile(self, stage: Stage, user: Op) -> None:
        """Rounding up to whole register tiles does not count: a small tile is no reason to refuse."""
        plan, target, (value,) = self.plan, self.plan.target, stage.operands
        extents, along = plan.extents(self.sites[user].steps), stage.along or plan.vector_dim(value.dims)
        lengths = {dim: extents[dim] for dim in value.dims}
        if along is not None:
            lengths[along] += plan.row_padding(lengths[along], value.type)
        size = self.users_tiles[value] = math.prod(lengths.values()) * value.dtype.itemsize
        total = sum(self.users_tiles.values())
        if total > target.shared_bytes:
            tile = " x ".join(f"{dim}={extents[dim]}" for dim in value.dims)
            raise WaveError(
                f"this schedule needs {total} bytes of shared memory, {size} of them for a tile of {tile}, "
                f"but a workgroup on {target.name} has {target.shared_bytes}",
                "Use smaller tiles, or mark an operand wave.GLOBAL to read it in place.",
                user.location,
            )


class _Accumulate(Rewriter):
    """`acc + mma(a, b)` becomes `mma(a, b, acc)`, which halves the registers that the result takes."""

    def __init__(self, program: Program, plan: GpuPlan) -> None:
        super().__init__(program)
        self.plan = plan
        self.sites = {site.op: site for site in sites(program.body)}
        yields = (value for op in self.sites if op.region for value in op.region.yields)
        self.users = Counter([*yields, *(operand for op in self.sites for operand in op.operands)])

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if isinstance(op, Elementwise) and op.function == "add":
            product = op.operands[1]
            if (
                isinstance(product, Mma)
                and len(product.operands) == 2
                and self.users[product] == 1
                and set(product.dims) == set(op.dims)
                and self.sites[product].loops == self.sites[op].loops
                and self.plan.is_resident(product)
                and not self._is_long_chain(product)
            ):
                acc, new = operands
                return self.builder.add(new.replace(type=op.type, operands=(*new.operands, acc)))
        return super().rewrite(op, operands)

    def _is_long_chain(self, product: Mma) -> bool:
        """Added one by one, that many terms would lose digits. A matrix instruction adds many at a time."""
        terms = math.prod(map(self.plan.shapes.largest, product.contracted))
        return terms > LONGEST_CHAIN and product.dtype.is_floating_point and not self.plan.matrix_use(product)
