"""The arrangement of a kernel with matrix products: the largest tile that leaves a processor room for two."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ....analysis.windows import folded_windows
from ....ir.core import postorder, union, without
from ....ir.launch import ceil_div, round_up
from ....ir.layout import Digit, Dim, Layout, Owner
from ....ops.mma import Mma, is_reproducible, own_dims
from ....ops.reduce import Contraction
from ....schedule.powers import power_of_two_above, power_of_two_below
from ....targets.matrix import MatrixInstruction
from .arrangement import SERIAL_STEP, Arrangement, Problem, wave_digits
from .plan import DEEPEST_UNROLLED, LONGEST_SIDE, PIECES_OF_AN_OPERAND, matrix_instruction
from .threads import thread_bits

_STEP_BYTES = 128  # a cache line of each row
_BUSY_ENOUGH = 0.8  # of the processors: a tile does not grow if that leaves more of them idle
_WIDE_BUSY_ENOUGH = 1.25  # the same where tiles have few rows, and so wait more for memory than they compute
_SCALAR_STEP, _DEEPEST_SCALAR_STEP = 16, 64  # without matrix instructions: deeper ones fill shared memory
_MOST_SCALAR_SUMS = 64  # in one thread: a square of 8 by 8, past which its operands no longer fit
_SCALAR_SUMS_PER_ELEMENT = 16  # of a vector, so that wide dtypes take smaller squares
_TALL_ENOUGH = 64  # rows, to fill four waves whose threads each take four
_MOST_CROWDED_THREADS = 512  # for a user's large tile: with more, each thread has too few registers
_PLAIN_REDUCTION_STEP = 16 * SERIAL_STEP  # beside a product: lanes meet once in each step, so it is long
_WIDEST_SHARED = 1024  # of a row that waves share
_WIDE_ROW_PER_LANE = 4  # elements of such a row: a matrix instruction's 16 rows then take 64 registers
_WORKING_REGISTERS = 64  # for addresses, and for operands on their way from shared memory


def arrange_products(problem: Problem) -> Arrangement | None:
    """None if no product has two sides."""
    tilings = [tiling for tiling in _smallest_tilings(problem) if tiling.roles]
    if not tilings:
        return None
    tiling = next((tiling for tiling in tilings if tiling.fits), tilings[-1])
    enough = (_WIDE_BUSY_ENOUGH if tiling.is_wide else _BUSY_ENOUGH) * problem.target.processors
    while (larger := tiling.grown()) and larger.fits and larger.workgroups >= enough:
        tiling = larger
    # With processors to spare, their shared memory goes to deeper steps.
    while tiling.workgroups < enough and (deeper := tiling.deepened()) and deeper.fits:
        tiling = deeper
    return tiling.arrangement()


@dataclass(frozen=True)
class _Tiling:
    problem: Problem
    instructions: tuple[MatrixInstruction, ...]
    fragment: Layout
    """What one wave computes at once, along "m" and "n"."""
    roles: dict[Dim, str]
    waves: dict[str, int]
    """By role, or by dimension where the user sets them."""
    sides: dict[str, int]
    shallowness: int = 1
    """What the usual steps are divided by."""
    scalar_step: int = _SCALAR_STEP
    """The most terms that a product with no matrix instruction adds up in one iteration."""
    is_wide: bool = False
    """Whether waves share the rows of an accumulator that one wave could not hold."""
    deepest_whole: int = DEEPEST_UNROLLED
    """The longest dimension that a product in a loop contracts without an inner loop."""

    @property
    def threads(self) -> int:
        return self.problem.target.threads_per_wave * math.prod(self.waves.values())

    @property
    def extents(self) -> dict[str, int]:
        """By role, the extents of the dimensions that waves divide."""
        problem, roles = self.problem, self.roles
        owners = [dim for dim in roles if dim in problem.spread] or list(roles)
        return {
            role: max((problem.extent(d) for d in owners if roles[d] == role), default=0) for role in "mn"
        }

    @property
    def tiles(self) -> dict[Dim, int]:
        problem, workload = self.problem, self.problem.workload
        tiles = {dim: self.sides[role] for dim, role in self.roles.items() if dim in problem.spread}
        tiles |= {
            dim: self._step(dim) for dim in without(workload.contracted + workload.looped, problem.spread)
        }
        return tiles | dict(problem.tiles)

    @property
    def workgroups(self) -> int:
        return self.problem.workgroups(self.tiles)

    @property
    def sums(self) -> float:
        """The registers that the products' results take in each thread."""
        results = (self._elements(op.dims) * op.dtype.itemsize for op in self.problem.workload.mmas)
        return sum(results) / 4 / self.threads

    @property
    def fits(self) -> bool:
        target, staged, kept, once, largest = self.problem.target, 0, 0, 0, 0
        replicas = max((instruction.replicas for instruction in self.instructions), default=1)
        for site in (site for site in self.problem.workload.sites if isinstance(site.op, Mma)):
            for x in site.op.operands:
                size = self._elements(x.dims) * x.dtype.itemsize
                is_steady = site.looped and site.looped[-1] not in x.dims
                if is_steady and self.is_wide:
                    once += size
                elif is_steady:
                    kept += size * replicas
                elif not any(isinstance(value, Contraction) for value in postorder([x], lambda _: False)):
                    staged, largest = staged + size, max(largest, size)
        can_fetch_ahead = largest <= PIECES_OF_AN_OPERAND * target.vector_bytes * self.threads
        if target.copies_asynchronously and self.instructions and not (can_fetch_ahead or self.is_wide):
            return False
        # The next tile waits in a second slot, or else in registers.
        shared, kept = (2 * staged, kept) if target.copies_asynchronously else (staged, kept + staged)
        return (
            self.sums + kept / 4 / self.threads + _WORKING_REGISTERS * replicas < target.registers
            and (shared + once if self.is_wide else 2 * shared) <= target.shared_bytes
            and (
                bool(self.instructions)
                or self.sums <= min(_MOST_SCALAR_SUMS, _SCALAR_SUMS_PER_ELEMENT * self.problem.width)
            )
        )

    def grown(self, by_waves: bool = False) -> _Tiling | None:
        """The shorter side is doubled, since square tiles reuse the most."""
        sides, extents = self.sides, self.extents
        short = (
            role for role in "mn" if sides[role] < min(extents[role], math.inf if by_waves else LONGEST_SIDE)
        )
        role = min(short, key=sides.__getitem__, default=None)
        if role is None:
            return None
        waves = self.waves | {role: 2 * self.waves[role]} if by_waves else self.waves
        return replace(self, sides=sides | {role: 2 * sides[role]}, waves=waves)

    def deepened(self) -> _Tiling | None:
        return (
            replace(self, scalar_step=2 * self.scalar_step)
            if self.scalar_step < _DEEPEST_SCALAR_STEP
            else None
        )

    def arrangement(self) -> Arrangement:
        lanes, roles = self.problem.target.threads_per_wave, self.roles
        waves = wave_digits(self.waves, lanes)
        if not self.problem.wave_counts:
            waves = {dim: waves[role] for dim, role in roles.items()}
        digits = {
            dim: [*waves.get(dim, ()), *(self.fragment.along(roles[dim]) if dim in roles else ())]
            for dim in (*roles, *waves)
        }
        bits = thread_bits(lanes, self.waves.values())
        return Arrangement(bits, Layout.of(digits), roles, self.tiles, self.instructions)

    def _elements(self, dims: tuple[Dim, ...]) -> int:
        tiles, sizes, spread = self.tiles, self.problem.shapes.sizes, self.problem.spread
        lengths = {dim: min(sizes[dim], tiles.get(dim, 1 if dim in spread else sizes[dim])) for dim in dims}
        return math.prod(
            round_up(n, self.fragment.extent(self.roles.get(dim, ""))) for dim, n in lengths.items()
        )

    def _step(self, dim: Dim) -> int:
        workload, largest = self.problem.workload, self.problem.shapes.largest(dim)
        if dim in workload.held_dims() and 0 < largest <= self.deepest_whole:
            return largest
        if dim in self.roles:
            return SERIAL_STEP // (self.shallowness if self.instructions else 2)
        products = [op for op in workload.mmas if dim in op.contracted]
        if not products:
            return _PLAIN_REDUCTION_STEP
        instruction = matrix_instruction(self.instructions, products[0])
        if self._is_tap(products[0], dim, instruction.shape[2] if instruction else _SCALAR_STEP):
            return 1
        if instruction:
            terms = _STEP_BYTES // instruction.dtype.itemsize // self.shallowness
            # In a loop over groups that each fill the instruction, a step is only a few groups.
            group = [self.problem.shapes.sizes[x] for x in without(products[0].contracted, workload.looped)]
            is_grouped = dim in workload.looped and max(group, default=0) >= instruction.shape[2]
            return power_of_two_below(max(terms // math.prod(group), 1)) if is_grouped else terms
        # Each step's sum is added to the total. Rounding is least with as many steps as terms in each.
        balanced = power_of_two_below(math.isqrt(self.problem.shapes.sizes[dim]))
        return max(_SCALAR_STEP, min(self.scalar_step, balanced))

    def _is_tap(self, product: Mma, dim: Dim, depth: int) -> bool:
        """Whether it is a further dimension to contract, as a convolution's window is beside channels."""
        sizes, workload = self.problem.shapes.sizes, self.problem.workload
        is_window = any(dim == x.fine for x in folded_windows(product, self.problem.shapes))
        whole = product.contracted if is_window else without(product.contracted, workload.looped)
        if dim not in whole or len(workload.mmas) > 1 or workload.points(whole) <= DEEPEST_UNROLLED:
            return False
        deepest = max(whole, key=sizes.__getitem__)
        return dim != deepest and sizes[deepest] >= depth


def _smallest_tilings(problem: Problem) -> Iterator[_Tiling]:
    """One instruction for each wave. The most wanted comes first, and the most modest last."""
    usable = [x for x in problem.target.matrix_instructions if _is_used(problem, x)]
    fragments = list(dict.fromkeys(instruction.c for instruction in usable)) or [_scalar_fragment(problem)]
    if problem.workload.summed_in_order:
        fragments = fragments[-1:]  # instructions of different shapes round differently
    fragments = [x for x in fragments if (x.extent("m"), x.extent("n")) in problem.matrix_shapes] or fragments
    for fragment in fragments:
        instructions, roles = tuple(x for x in usable if x.c == fragment), _roles(problem, fragment)
        sides = {role: fragment.extent(role) for role in "mn"}
        single = _Tiling(problem, instructions, fragment, roles, dict.fromkeys("mn", 1), sides)
        tiling = _with_waves(_across_wide_rows(single))
        # A large instruction would be mostly padding in a thin tile, or leave too few waves.
        shares = {dim: problem.extent(dim) // problem.wave_counts.get(dim, 1) for dim in roles}
        is_filled = all(share >= sides[roles[dim]] for dim, share in shares.items())
        has_waves = problem.wave_counts or math.prod(tiling.waves.values()) >= problem.usual_waves
        if fragment is fragments[-1] or (is_filled and has_waves):
            for deepest in (_WIDEST_SHARED,) * tiling.is_wide + (DEEPEST_UNROLLED,):
                yield from (replace(tiling, deepest_whole=deepest, shallowness=n) for n in (1, 2))


def _is_used(problem: Problem, instruction: MatrixInstruction) -> bool:
    return any(matrix_instruction([instruction], op) for op in problem.workload.mmas)


def _across_wide_rows(tiling: _Tiling) -> _Tiling:
    """A loop's accumulator with long rows stays in registers only if several waves share each row."""
    problem = tiling.problem
    carried = union(*(init.dims for loop in problem.workload.loops for init in loop.init_args))
    whole = [dim for dim in without(carried, problem.spread) if dim in tiling.roles]
    dim = max(whole, key=problem.shapes.largest, default=None)
    if (
        dim is None
        or problem.wave_counts
        or not DEEPEST_UNROLLED < problem.shapes.largest(dim) <= _WIDEST_SHARED
    ):
        return tiling
    role, per_wave = tiling.roles[dim], _WIDE_ROW_PER_LANE * problem.target.threads_per_wave
    count = power_of_two_above(ceil_div(problem.shapes.largest(dim), per_wave))
    count = min(count, problem.target.most_threads // problem.target.threads_per_wave)
    waves, sides = tiling.waves | {role: count}, tiling.sides | {role: count * tiling.sides[role]}
    return replace(tiling, waves=waves, sides=sides, is_wide=True)


def _with_waves(tiling: _Tiling) -> _Tiling:
    """The usual number, or more where the user's tiles would not fit their registers."""
    problem, target = tiling.problem, tiling.problem.target
    if problem.wave_counts:
        counts = {
            role: [n for d, n in problem.wave_counts.items() if tiling.roles.get(d) == role] for role in "mn"
        }
        sides = {role: side * max(counts[role], default=1) for role, side in tiling.sides.items()}
        return replace(tiling, waves=dict(problem.wave_counts), sides=sides)

    def wants_more(tiling: _Tiling) -> bool:
        is_crowded = bool(problem.tiles.keys() & tiling.roles) and 2 * tiling.sums > target.registers + 1
        most = (
            min(target.most_threads, _MOST_CROWDED_THREADS)
            if is_crowded
            else problem.usual_waves * target.threads_per_wave
        )
        return tiling.threads < most

    while wants_more(tiling) and (larger := tiling.grown(by_waves=True)):
        tiling = larger
    return tiling


def _scalar_fragment(problem: Problem) -> Layout:
    """Without a matrix instruction, a wave is a near-square grid of lanes doing an outer product."""
    lanes = problem.target.threads_per_wave
    columns = 1 << lanes.bit_length() // 2
    n = [Digit(Owner.LANE, columns), Digit(Owner.ELEMENT, min(problem.width, 4))]
    m = [Digit(Owner.LANE, lanes // columns, columns)]
    # Where there are rows enough, a thread takes neighbouring ones too, and reads both factors by vectors.
    sides = (_longest_own(problem, op, operand) for op in problem.workload.mmas for operand in range(2))
    is_tall = all(dim and problem.extent(dim) >= _TALL_ENOUGH for dim in sides)
    if is_tall and problem.target.family != "vulkan":  # whose cooperative matrices need the room
        m.append(Digit(Owner.COPY, n[-1].radix))
    return Layout.of({"m": m, "n": n})


def _roles(problem: Problem, fragment: Layout) -> dict[Dim, str]:
    """The dimension that is reduced next, or else the contiguous one, lies along a lane's elements."""
    inner = fragment.vector_dim or "n"
    other = {"m": "n", "n": "m"}
    roles: dict[Dim, str] = {}
    for op in problem.workload.mmas:
        pair = [_longest_own(problem, op, operand) for operand in range(2)]
        dims = sorted(
            filter(None, pair), key=lambda d: (d not in roles, d in problem.spread, problem.order.index(d))
        )
        if len(dims) == 2:
            roles.setdefault(dims[1], other[roles.setdefault(dims[0], inner)])
    return roles


def _longest_own(problem: Problem, op: Mma, operand: int) -> Dim | None:
    owned = own_dims(op, op.operands[operand])
    # A reproducible product takes the same instructions however thin it is.
    dims = [dim for dim in owned if problem.extent(dim) > 1] or (owned[-1:] if is_reproducible(op) else [])
    return max(without(dims, tuple(problem.scalar_dims)), key=problem.extent, default=None)
