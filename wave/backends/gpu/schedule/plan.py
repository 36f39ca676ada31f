"""A GPU's plan: which threads hold what, in each loop nest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ....analysis.footprint import Footprint
from ....analysis.windows import sliding_windows
from ....ir.core import Argument, Buffer, Op, Type, without
from ....ir.dtypes import HALVES, STORAGE_ONLY
from ....ir.launch import ceil_div, round_up
from ....ir.layout import Digit, Dim, Layout, Owner
from ....ops.loop import GetResult, Reduction
from ....ops.memory import Stage
from ....ops.mma import Mma, is_reproducible, own_dims
from ....ops.reduce import Contraction
from ....ops.scan import Scan
from ....ops.summation import LONGEST_PRODUCT_CHAIN, LONGEST_SUM_CHAIN
from ....schedule.constraints import Choices
from ....schedule.plan import Plan, PointwiseNest, TileShape, TuningSpace
from ....schedule.powers import power_of_two_below
from ....targets.gpu import GpuTarget
from ....targets.matrix import MatrixInstruction
from ..ops import MatrixUse
from .order import Order
from .threads import ThreadAllocation

_PIECES_IN_FLIGHT = 4  # loads that a thread has under way, to hide memory's latency
_PIECES_OF_A_COPY = 8  # a copy to shared memory needs no other registers, so it can have more
PIECES_OF_AN_OPERAND = 16  # the most that a thread's registers can hold for the next iteration
_LINE_BYTES = 128
_UNROLLED_PART = 64  # of a product that is too deep to unroll whole
_UNROLLED_TERMS = 16  # of a product with no matrix instruction
_UNROLLED_TAPS = 8  # along one side of a window
_CONFLICTING_ROW_BYTES = 32  # rows of a multiple of this would start in few different banks
_LONGEST_TRANSPOSED_RUN = 8  # rows that one thread takes in a transposing copy: more would spill
# Up to here a matrix instruction's additions lose less than its 16-bit factors already have.
_DEEPEST_NARROW_PRODUCT = 1 << 20
# In the time that one processor takes to fetch an element of a factor, as on an H100:
_COST_OF_A_LAUNCH, _COST_OF_A_PARTIAL_RESULT = 90_000, 0.08
DEEPEST_UNROLLED = 256  # attention's widest usual head
LONGEST_SIDE = 128  # of a product's tile: a longer one saves little, and idles more at edges and diagonals


class _Run(NamedTuple):
    """Neighbours along `dim` that one thread holds. Lanes first cover a `line` of the source."""

    dim: Dim = ""
    length: int = 1
    line: int = 1


_NO_RUN = _Run()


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

    instructions: tuple[MatrixInstruction, ...]

    order: Order
    pipeline_depth: int | None
    """How many tiles a pipelined loop has under way. None is as many as leave room for a second workgroup."""

    _in_registers: dict[Op, bool] = field(default_factory=dict, init=False, compare=False)

    @property
    def threads(self) -> int:
        return math.prod(bit.radix for bit in self.bits)

    def occupancy(self) -> tuple[int, int]:
        """A product's tiles count as large: shrinking them to fill the chip has each read more."""
        tiles = {dim: max(tile, LONGEST_SIDE * (dim in self.roles)) for dim, tile in self.waves.items()}
        workgroups = math.prod(ceil_div(self.shapes.sizes[dim], tile) for dim, tile in tiles.items())
        return workgroups, self.target.processors

    def parts_for_products(self, dim: Dim, terms: int, results: int) -> int | None:
        """With asynchronous copies, one workgroup keeps a processor busy, and more only take turns."""
        if not (self.instructions and self.target.copies_asynchronously):
            return None
        workgroups, processors = self.occupancy()
        sides = [x for x in self.waves if x in self.roles]
        fetched = terms * sum(min(max(self.waves[x], LONGEST_SIDE), self.shapes.sizes[x]) for x in sides)

        def time(parts: int) -> float:
            merging = _COST_OF_A_LAUNCH + _COST_OF_A_PARTIAL_RESULT * parts * results
            return math.ceil(workgroups * parts / processors) * fetched / parts + merging * (parts > 1)

        steps = ceil_div(self.shapes.sizes[dim], self.steps.get(dim, 1))
        return min(range(1, min(steps, processors) + 1), key=time, default=1)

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
        """Whether a workgroup has just one element of the value, which all its threads then hold."""
        return all(self.held_sizes.get(dim) == 1 for dim in op.dims)

    def holds(self, dims: Sequence[Dim]) -> bool:
        threads = ThreadAllocation(self.bits)
        return all(dim in self.resident and threads.assign(dim, self.fixed.along(dim)) for dim in dims)

    def gains_from_blocking(self, op: Contraction) -> bool:
        """A product's operands go through shared memory, which takes only a slice of them."""
        return (
            isinstance(op, Mma)
            and self.result_axes(op) is not None
            and not self.resident & set(op.contracted)
        )

    def longest_product_sum(self, product: Mma, loop: Reduction, is_rescaled: bool) -> float:
        use, depth = self.matrix_use(product), self.shapes.largest(loop.body.dim or "")
        is_narrow = product.a.dtype in (*HALVES, *STORAGE_ONLY)
        if use and is_narrow and depth <= _DEEPEST_NARROW_PRODUCT:
            return math.inf
        if is_rescaled or (is_narrow and use is None):
            return super().longest_product_sum(product, loop, is_rescaled)
        # Each matrix instruction, or else each term, is a link of the chain.
        links = ceil_div(loop.step or 1, use.instruction.shape[2] if use else 1)
        return max(LONGEST_PRODUCT_CHAIN // links, LONGEST_SUM_CHAIN)

    def contraction_shape(self, op: Contraction, extents: Mapping[Dim, int]) -> TileShape:
        use = self.matrix_use(op)
        shape = self._shape(op.dims if use else op.space, extents, self.width, _PIECES_IN_FLIGHT)
        if use is None:
            if is_reproducible(op) and any(shape.unit.extent(dim) > 1 for dim in op.contracted):
                shape = self._shape(op.dims, extents, self.width, _PIECES_IN_FLIGHT)
                return shape._replace(sizes=shape.sizes | dict.fromkeys(op.contracted, 1))
            return self._with_terms_unrolled(op, self._with_taps_unrolled(op, shape, extents), extents)
        k, most = use.k, self._most_seen(use.k, extents)
        is_chained = any(self.is_chained(op, x) for x in op.inputs)
        depth = max(use.instruction.a.extent("k"), math.prod(digit.radix for digit in use.depth))
        length = round_up(max(1, most if most <= DEEPEST_UNROLLED else _UNROLLED_PART), depth)
        length = min(length, use.instruction.longest_sum or length)
        sizes = dict.fromkeys(op.contracted, 1) | {k: self.held_sizes[k] if is_chained else length}
        held = {dim for dim in op.contracted if 0 < self._most_seen(dim, extents) <= sizes[dim]}
        return shape._replace(
            sizes=shape.sizes | sizes, held=shape.held | held | ({k} if is_chained else set())
        )

    def pointwise_shape(
        self, nest: PointwiseNest, extents: Mapping[Dim, int], uses_registers: bool
    ) -> TileShape:
        """A copy into scratch is laid out for its source, so that neighbouring lanes read neighbours."""
        sources = [memory for memory in nest.memories if not memory.buffer.is_scratch and memory.unit_dim]
        if nest.scanned is None and (uses_registers or not nest.is_stage or not sources):
            return self._shape(nest.space, extents, self.width, _PIECES_IN_FLIGHT)
        widest = max(sources, key=lambda memory: len(memory.dims), default=nest.memories[0])
        if nest.scanned is not None:
            return self._shape(
                nest.space,
                extents,
                self.width,
                _PIECES_IN_FLIGHT,
                widest.unit_dim or nest.scanned,
                nest.scanned,
            )
        # A panel's swizzle moves each 16 bytes apart, so what is widened on its way is taken in shorter runs.
        ends = (widest, nest.memories[0]) if nest.memories[0].buffer.panels else (widest,)
        width = self.target.vector_bytes // max(x.buffer.dtype.itemsize for x in ends)
        run = self._transposed_run(nest.memories[0], widest, extents, width)
        shape = self._shape(nest.space, extents, width, _PIECES_OF_A_COPY, widest.unit_dim, run=run)
        # An operand that is one register tile takes no loop, and so can be fetched ahead.
        whole = {dim: round_up(self._most_seen(dim, extents), shape.unit.extent(dim)) for dim in nest.space}
        pieces = math.prod(whole.values()) // (shape.unit.threads * shape.unit.width)
        if self.roles and 0 < pieces <= PIECES_OF_AN_OPERAND:
            return TileShape(shape.unit, whole, frozenset(whole))
        return shape

    def scratch_length(self, dim: Dim, capacity: int, is_row: bool) -> int:
        if dim in self.resident:
            return self.held_sizes[dim]
        is_depth = self.instructions and is_row and dim in self.steps
        depth = self.instructions[0].a.extent("k") if is_depth else 1
        return int(round_up(capacity, math.lcm(depth, self.fixed.extent(dim))))

    def row_padding(self, length: int, type: Type) -> int:
        """One vector more keeps rows aligned, and puts consecutive ones in different banks.

        Where the length is a power of two, a swizzle does as much and takes no room.
        """
        if length * type.dtype.itemsize % _CONFLICTING_ROW_BYTES or (
            self.target.banks and length.bit_count() == 1
        ):
            return 0
        return max(1, self.target.vector_bytes // type.dtype.itemsize)

    def matrix_use(self, op: Contraction) -> MatrixUse | None:
        use = self._plain_use(op)
        if use is None or is_reproducible(op):
            return use
        if any(self.is_chained(op, x) for x in op.inputs):
            return use._replace(depth=self.fixed.along(use.k))
        # Where an instruction takes less than a vector from each lane, one load serves several.
        *lanes, elements = use.depth
        width = self.target.vector_bytes // use.instruction.dtype.itemsize
        deeper = (*lanes, Digit(Owner.ELEMENT, max(width, elements.radix)))
        depth = min(self.shapes.sizes[use.k], self.steps.get(use.k, 0))
        is_filled = depth % math.prod(digit.radix for digit in deeper) == 0
        return use._replace(depth=deeper) if is_filled and not self.target.loads_fragments else use

    def is_chained(self, op: Op, operand: Op) -> bool:
        """Whether an operand that is in registers lies there as the matrix instruction can take it."""
        use = self._plain_use(op)
        if use is None or operand.dtype.itemsize != 2 or not self.is_resident(operand) or is_reproducible(op):
            return False
        a, b, c = use.fragments
        fragment, own = (a, use.m) if use.m in operand.dims else (b, use.n)
        threads = [[x for x in digits if x.is_thread] for digits in (self.fixed.along(use.k), use.depth)]
        return (
            fragment.along(own) == c.along(own)
            and threads[0] == threads[1]
            and self.held_sizes[use.k] % fragment.extent(use.k) == 0
        )

    def result_axes(self, op: Mma) -> dict[str, Dim] | None:
        """The product's "m" and "n", if one is each operand's own and both have their fixed digits."""
        placed = self._assign_fixed(ThreadAllocation(self.bits), op.dims)
        found = [
            next((dim for dim in own_dims(op, x) if dim in self.roles and dim in placed), None)
            for x in op.inputs
        ]
        axes = {self.roles[dim]: dim for dim in found if dim is not None}
        return axes if len(axes) == 2 else None

    def tuning_space(self) -> TuningSpace:
        tables = {"workgroups": self.waves, "steps": self.steps}
        tiles = {(table, dim): tile for table, tiles in tables.items() for dim, tile in tiles.items()}
        return TuningSpace(tiles, variations=self._variations())

    def _variations(self) -> list[Choices]:
        """Other depths of pipelining, and other ways for four or eight waves to share a product's result."""
        if not self.roles:
            return []
        looped = max(self.steps, key=self.shapes.sizes.__getitem__)
        found: list[Choices] = [{("stages", looped): n} for n in (2, 3, 4) if n != self.pipeline_depth]
        sides = {dim: tile for dim, tile in self.waves.items() if dim in self.roles}
        for counts in itertools.product((1, 2, 4, 8), repeat=len(sides)):
            if math.prod(counts) in (4, 8) and all(
                n % count == 0 for n, count in zip(sides.values(), counts)
            ):
                waves = {("waves", dim): sides[dim] // count for dim, count in zip(sides, counts)}
                found.append(waves | {("workgroups", dim): tile for dim, tile in sides.items()})
        return found

    def describe(self) -> list[str]:
        waves = self.threads // self.target.threads_per_wave
        return [f"{waves} wave(s) of {self.target.threads_per_wave} lanes", f"layout: {self.fixed}"]

    def _plain_use(self, op: Op) -> MatrixUse | None:
        instruction = matrix_instruction(self.instructions, op)
        axes = self.result_axes(op) if isinstance(op, Mma) and instruction else None
        if not isinstance(op, Mma) or instruction is None or axes is None:
            return None
        # The longest dimension, among those whose step fills the instruction.
        depth = instruction.shape[2]
        k = max(op.contracted, key=lambda dim: (self._fills(dim, depth), self.shapes.sizes[dim]))
        return MatrixUse(instruction, axes["m"], axes["n"], k, instruction.a.along("k"))

    def _with_taps_unrolled(self, op: Contraction, shape: TileShape, extents: Mapping[Dim, int]) -> TileShape:
        """A thread that folds a window by itself has the loads of one of its rows under way together."""
        taps = [x.fine for x in sliding_windows(op, self.shapes)]
        is_short = [shape.unit.extent(x) == 1 and self.shapes.largest(x) <= _UNROLLED_TAPS for x in taps]
        if not (taps and all(is_short)) or self.roles or is_reproducible(op) or shape.held & {*taps}:
            return shape
        return shape._replace(
            sizes=shape.sizes | dict.fromkeys(taps, 1) | {taps[-1]: max(extents[taps[-1]], 1)}
        )

    def _with_terms_unrolled(
        self, op: Contraction, shape: TileShape, extents: Mapping[Dim, int]
    ) -> TileShape:
        """A product by multiply-adds then reads its next factors while it multiplies, at fixed offsets."""
        if not (isinstance(op, Mma) and self.result_axes(op)) or is_reproducible(op):
            return shape
        if self.target.family == "vulkan":  # there the loop may yet become one of cooperative matrices
            return shape
        k = max(op.contracted, key=extents.__getitem__)
        if k in shape.held or shape.unit.extent(k) > 1 or extents[k] % _UNROLLED_TERMS:
            return shape
        return shape._replace(sizes=shape.sizes | {k: max(shape.sizes[k], _UNROLLED_TERMS)})

    def _fills(self, dim: Dim, depth: int) -> bool:
        return min(self.shapes.sizes[dim], self.steps.get(dim, depth)) >= depth

    def _most_seen(self, dim: Dim, extents: Mapping[Dim, int]) -> int:
        """The most of `dim` that any call's body sees. `extents` are a typical call's."""
        return extents[dim] if extents[dim] < self.shapes.sizes[dim] else self.shapes.largest(dim)

    def _transposed_run(
        self, target: Footprint, source: Footprint, extents: Mapping[Dim, int], width: int
    ) -> _Run:
        """Where a copy transposes, a thread takes vectors from neighbouring rows, and stores columns."""
        dim, lead = target.unit_dim, source.unit_dim
        if dim is None or dim == lead or dim in self.scalar_dims or width < 2:
            return _NO_RUN
        vectors = math.prod(extents[x] for x in target.dims) // (self.threads * width)
        most = min(
            vectors,
            extents[dim],
            self.target.vector_bytes // target.buffer.dtype.itemsize,
            _LONGEST_TRANSPOSED_RUN,
        )
        if most < 2:
            return _NO_RUN
        return _Run(dim, power_of_two_below(most), _LINE_BYTES // source.buffer.dtype.itemsize)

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

    def _assign_fixed(self, threads: ThreadAllocation, dims: Iterable[Dim]) -> list[Dim]:
        candidates = (dim for dim in dims if dim in self.resident or self.fixed.along(dim))
        return [dim for dim in candidates if threads.assign(dim, self.fixed.along(dim))]

    def _shape(
        self,
        space: Sequence[Dim],
        extents: Mapping[Dim, int],
        width: int,
        pieces: int,
        lead: Dim | None = None,
        in_one_wave: Dim | None = None,
        run: _Run = _NO_RUN,
    ) -> TileShape:
        """Dimensions take their fixed digits, unless there is a `lead`; the rest share what is left."""
        threads = ThreadAllocation(self.bits)
        placed = self._assign_fixed(
            threads, [dim for dim in space if lead is None or self.held_sizes.get(dim) == 1]
        )
        rank = {dim: i for i, dim in enumerate(self.vector_dims)}
        rest = sorted(without(space, placed), key=lambda dim: (dim != lead, rank.get(dim, len(rank))))
        for dim in rest:
            waves = [] if dim == in_one_wave else [Owner.WAVE]
            if dim in self.scalar_dims:
                threads.cover(dim, extents[dim], waves)
                continue
            if dim == rest[0] and threads.free:
                threads.vectorize(dim, extents[dim], width)
                if run.dim in rest[1:]:
                    threads.assign(run.dim, [Digit(Owner.COPY, run.length)])
                    threads.cover(dim, min(extents[dim], run.line), [Owner.LANE])
                    threads.cover(run.dim, extents[run.dim], [Owner.LANE])
                    pieces //= run.length
            threads.cover(dim, extents[dim], [Owner.LANE, *waves])
        held = frozenset(dim for dim in placed if dim in self.resident)
        sizes = {dim: self.held_sizes[dim] for dim in held}
        # Copies along the held dimensions are in flight too.
        pieces //= math.prod(sizes[dim] // threads.extent(dim) for dim in held)
        for dim in (*without(placed, tuple(held)), *rest):
            copies = power_of_two_below(min(pieces, ceil_div(extents[dim], threads.extent(dim))))
            sizes[dim], pieces = threads.extent(dim) * copies, pieces // copies
        return TileShape(threads.layout(), sizes, held)


def matrix_instruction(instructions: Iterable[MatrixInstruction], op: Op) -> MatrixInstruction | None:
    if not isinstance(op, Mma):
        return None
    found = next((x for x in instructions if x.takes(op.a.dtype, op.b.dtype, op.dtype)), None)
    return found._replace(longest_sum=None) if found and op.fast_accumulation else found
