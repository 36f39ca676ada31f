"""A GPU's plan: which threads hold what, in each loop nest."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ...ir.core import Argument, Buffer, Op, Type, without
from ...ir.launch import ceil_div, round_up
from ...ir.layout import Digit, Dim, Layout, Owner
from ...ops.loop import GetResult
from ...ops.memory import Stage
from ...ops.mma import MatrixUse, Mma, accumulator_dtype, own_dims
from ...ops.reduce import Contraction
from ...ops.scan import Scan
from ...targets.gpu import GpuTarget
from ...targets.matrix import MatrixInstruction
from ..plan import Plan, Pointwise, TileShape
from .threads import Claims

_PIECES_IN_FLIGHT = 4
_PIECES_OF_A_COPY = 8
_DEEPEST_UNROLLED = 64
_PROCESSORS = 128  # large GPUs have from 80 to 300


@dataclass(frozen=True, kw_only=True)
class GpuPlan(Plan):
    target: GpuTarget

    bits: tuple[Digit, ...]

    fixed: Layout
    """The digits that a dimension has wherever they do not collide with another's. Values in
    registers have these, so they pass from nest to nest and around loops without moving."""

    held_sizes: Mapping[Dim, int]
    """The size of each resident dimension's register tile."""

    roles: Mapping[Dim, str]
    """For dimensions of a product's result: whether they are a matrix instruction's "m" or "n"."""

    scalar_dims: frozenset[Dim]
    """The user keeps these off the lanes and the vectors."""

    sized_by_user: frozenset[Dim]

    written: frozenset[Buffer]

    _in_registers: dict[Op, bool] = field(default_factory=dict, init=False, compare=False)

    @property
    def threads(self) -> int:
        return math.prod(bit.radix for bit in self.bits)

    @property
    def processors(self) -> int:
        return _PROCESSORS

    @property
    def on_chip_bytes(self) -> int:
        return self.target.shared_bytes

    @property
    def may_exceed_grid(self) -> bool:
        most = math.prod(ceil_div(self.shapes.largest(dim), tile) for dim, tile in self.waves.items())
        return bool(most > self.target.most_workgroups)

    def is_resident(self, op: Op) -> bool:
        """What follows from tensors alone is not kept: each nest reads it again, in the layout it needs."""
        decided, stack = self._in_registers, [op]
        while op not in decided:  # operands first, as a chain may be deeper than Python can recurse
            if undecided := [x for x in stack[-1].operands if x not in decided]:
                stack += undecided
            else:
                value = stack.pop()
                decided[value] = self._decide_residence(value)
        return decided[op]

    def is_uniform(self, op: Op) -> bool:
        """Whether a workgroup has just one element of it, which all its threads then hold."""
        return all(self.held_sizes.get(dim) == 1 for dim in op.dims)

    def holds(self, dims: Sequence[Dim]) -> bool:
        claims = Claims(self.bits)
        return all(dim in self.resident and claims.claim(dim, self.fixed.along(dim)) for dim in dims)

    def blocks(self, op: Contraction) -> bool:
        """A product's operands go through shared memory, which takes only a slice of them."""
        return (
            isinstance(op, Mma)
            and self.result_axes(op) is not None
            and not self.resident & set(op.contracted)
        )

    def contraction_shape(self, op: Contraction, extents: Mapping[Dim, int]) -> TileShape:
        use = self.matrix_use(op)
        shape = self._shape(op.dims if use else op.space, extents, self.width, _PIECES_IN_FLIGHT)
        if use is None:
            return shape
        k, depth = use.k, use.instruction.a.extent("k")
        sizes = dict.fromkeys(op.contracted, 1) | {
            k: round_up(max(1, min(extents[k], _DEEPEST_UNROLLED)), depth)
        }
        return shape._replace(sizes=shape.sizes | sizes)

    def pointwise_shape(self, nest: Pointwise, extents: Mapping[Dim, int]) -> TileShape:
        """A copy into scratch is laid out for its source, so that neighbouring lanes read neighbours."""
        sources = [memory for memory in nest.memories if not memory.buffer.is_scratch and memory.unit_dim]
        if nest.scanned is None and (nest.anchored or not nest.is_stage or not sources):
            return self._shape(nest.space, extents, self.width, _PIECES_IN_FLIGHT)
        widest = max(sources, key=lambda memory: len(memory.dims), default=nest.memories[0])
        if nest.scanned is not None:
            return self._shape(
                nest.space, extents, self.width, 1, widest.unit_dim or nest.scanned, nest.scanned
            )
        width = self.target.vector_bytes // widest.buffer.dtype.itemsize
        return self._shape(nest.space, extents, width, _PIECES_OF_A_COPY, widest.unit_dim)

    def scratch_length(self, dim: Dim, capacity: int, is_row: bool) -> int:
        if dim in self.resident:
            return self.held_sizes[dim]
        return int(round_up(capacity, self.fixed.extent(dim)))

    def row_padding(self, length: int, type: Type) -> int:
        """One vector more keeps rows aligned, and puts consecutive ones in different banks."""
        return (
            max(1, self.target.vector_bytes // type.dtype.itemsize)
            if length * type.dtype.itemsize % 32 == 0
            else 0
        )

    def matrix_use(self, op: Op) -> MatrixUse | None:
        instruction = matrix_instruction(self.target, op)
        axes = self.result_axes(op) if isinstance(op, Mma) and instruction else None
        if not isinstance(op, Mma) or instruction is None or axes is None:
            return None
        k = max(op.contracted, key=self.shapes.sizes.__getitem__)
        return MatrixUse(instruction, axes["m"], axes["n"], k)

    def result_axes(self, op: Mma) -> dict[str, Dim] | None:
        """The product's "m" and "n", if one is each operand's own and both have their fixed digits."""
        placed = self._claim_fixed(Claims(self.bits), op.dims)
        found = [
            next((dim for dim in own_dims(op, x) if dim in self.roles and dim in placed), None)
            for x in op.operands[:2]
        ]
        axes = {self.roles[dim]: dim for dim in found if dim is not None}
        return axes if len(axes) == 2 else None

    def tunable(self) -> dict[tuple[str, Dim], int]:
        tables = {"workgroups": self.waves, "steps": self.steps}
        return {(table, dim): tile for table, tiles in tables.items() for dim, tile in tiles.items()}

    def describe(self) -> list[str]:
        waves = self.threads // self.target.threads_per_wave
        return [f"{waves} wave(s) of {self.target.threads_per_wave} lanes", f"layout: {self.fixed}"]

    def _decide_residence(self, op: Op) -> bool:
        if isinstance(op, Stage | Scan) or not self.holds(op.dims):
            return False
        if (
            self.is_uniform(op)
            or isinstance(op, Contraction | Argument | GetResult)
            or op.reads in self.written
        ):
            return True
        return any(self.is_resident(x) and not self.is_uniform(x) for x in op.operands)

    def _claim_fixed(self, claims: Claims, dims: Iterable[Dim]) -> list[Dim]:
        candidates = (dim for dim in dims if dim in self.resident or self.fixed.along(dim))
        return [dim for dim in candidates if claims.claim(dim, self.fixed.along(dim))]

    def _shape(
        self,
        space: Sequence[Dim],
        extents: Mapping[Dim, int],
        width: int,
        pieces: int,
        lead: Dim | None = None,
        in_one_wave: Dim | None = None,
    ) -> TileShape:
        """Dimensions take their fixed digits, unless there is a `lead`; the rest share what is left."""
        claims = Claims(self.bits)
        placed = self._claim_fixed(
            claims, [dim for dim in space if lead is None or self.held_sizes.get(dim) == 1]
        )
        rank = {dim: i for i, dim in enumerate(self.vector_dims)}
        rest = sorted(without(space, placed), key=lambda dim: (dim != lead, rank.get(dim, len(rank))))
        for dim in rest:
            waves = [] if dim == in_one_wave else [Owner.WAVE]
            if dim in self.scalar_dims:
                claims.cover(dim, extents[dim], waves)
                continue
            if dim == rest[0] and claims.free:
                claims.vectorize(dim, extents[dim], width)
            claims.cover(dim, extents[dim], [Owner.LANE, *waves])
        held = frozenset(dim for dim in placed if dim in self.resident)
        sizes = {dim: self.held_sizes[dim] for dim in held}
        # Copies along the held dimensions are in flight too.
        pieces //= math.prod(sizes[dim] // claims.extent(dim) for dim in held)
        for dim in (*without(placed, tuple(held)), *rest):
            copies = max(1, min(pieces, ceil_div(extents[dim], claims.extent(dim))))
            copies = 1 << copies.bit_length() - 1
            sizes[dim], pieces = claims.extent(dim) * copies, pieces // copies
        return TileShape(claims.layout(), sizes, held)


def matrix_instruction(target: GpuTarget, op: Op) -> MatrixInstruction | None:
    if not isinstance(op, Mma):
        return None
    a, b = op.operands[:2]
    suits = a.dtype == b.dtype and op.dtype == accumulator_dtype(a.dtype)
    return next((ins for ins in target.matrix_instructions if suits and ins.dtype == a.dtype), None)
