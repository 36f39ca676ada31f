"""Chooses the grid and the steps, given what lies along the vectors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ....analysis.footprint import footprint
from ....analysis.windows import folded_windows, sliding_windows
from ....analysis.workload import Workload
from ....ir.core import union, without
from ....ir.launch import Spread, ceil_div, round_up
from ....ir.layout import Dim
from ....ir.limits import LARGEST_TILE
from ....ops.memory import Read, Stage, Write
from ....ops.mma import Mma, own_dims
from ....ops.reduce import Contraction
from ....schedule.constraints import Requests, tiles_of
from ....schedule.powers import power_of_two_above
from .plan import FEW_ROWS, CpuPlan
from .register_tiles import MOST_VECTORS, panel_rows, panel_vectors, row_dims, sharing_dims, sliding_window

_ROW_GRANULE = 24  # a multiple of the usual row counts of a register tile
_LEAST_DEPTH = 16  # of a product's step: in a shallower one, loading the accumulators would dominate
_MOST_RESIDENT_ROWS, _MOST_RESIDENT_PIECES = 4, 8  # more would leave too few registers for the arithmetic
_MOST_RESIDENT_VECTORS = 4  # along one dimension, in a kernel with no product
_TRANSPOSED_TILE = 64  # a square of this side fills whole cache lines both ways, and fits L1
_PAIRED_ROWS = 256  # that meet the same vectors of another value, which repays transposing those
_REUSED_DEPTH = 128  # the step of a reduction whose operands are used again, and should stay in L1
_WORTH_SHARING, _SHARING_ROWS = 8, 16  # instructions for each element, and the rows that then share them
_SEGMENT_STEP = 1024  # it cuts few segments in two, and keeps a long sum's parts few
_SHORT_ROW = 16  # vectors: the reduction of such a row mostly waits for its last steps
_L2_BYTES_PER_ROW_GRANULE = 23 << 10  # gives a little over 512 rows for an L2 of 512 KiB
_MOST_ROW_GRANULES = 44  # a little over 1024 rows, past which packing is already repaid
_REGISTER_TILES_IN_A_STEP = 24  # where a product's result feeds the next op from L1
_LEAST_SHRUNK_ROWS = 8  # fewer would not fill a register tile
_FEWEST_PANELS = 4  # that meet the same rows: with fewer, fetching the rows would take as long
_SLIDING_VECTORS, _SLIDING_ROWS = 16, 56  # a tile's margins are then a small part, and it fits L2
_TURNED_DEPTH, _TURNED_HEIGHT = 256, 22 * _ROW_GRANULE  # the tile of a factor that is copied into rows
_AMPLE_TILES = 256  # for any number of threads
_STREAMS = 16  # rows read side by side that a hardware prefetcher still follows


def with_tiles(draft: CpuPlan, workload: Workload, requests: Requests, spread: Sequence[Dim]) -> CpuPlan:
    """Completes a plan of which only the vector dimensions are decided."""
    draft = replace(draft, streamed_along=_streamed_along(draft, workload, requests, spread))
    preferred = _PreferredTiles(draft, workload, spread)
    steps = {dim: preferred.step(dim) for dim in union(workload.looped, workload.contracted)}
    steps |= tiles_of(requests.steps)
    workgroups, asked = tiles_of(requests.workgroups), tiles_of(requests.waves)
    waves = {dim: min(preferred.wave(dim), workgroups.get(dim, LARGEST_TILE)) for dim in spread}
    waves = {dim: asked.get(dim, wave) for dim, wave in waves.items()}
    _shrink_to_cache(draft, workload, waves, steps, [dim for dim in spread if dim not in asked])
    # Where there are tiles enough, a dimension that one covers is never cut, so that its edge is known.
    is_ample = math.prod(ceil_div(workload.sizes[dim], waves[dim]) for dim in spread) >= _AMPLE_TILES
    whole = {dim: n for dim, n in waves.items() if is_ample and n == draft.shapes.static_size(dim)}
    grid = tuple(
        Spread(dim, n, whole.get(dim) or preferred.granule(dim, n), workgroups.get(dim))
        for dim, n in waves.items()
    )
    return _with_residents(replace(draft, grid=grid, steps=steps), workload)


def _streamed_along(
    draft: CpuPlan, workload: Workload, requests: Requests, spread: Sequence[Dim]
) -> Dim | None:
    """With longer tiles each write has its own nest, and an old or shared value goes through scratch."""
    dim = spread[-1] if spread else None
    if workload.serial or draft.vector_dims[:1] != (dim,) or requests.waves or requests.workgroups:
        return None
    is_update = {x.op.reads for x in workload.sites} & {x.op.writes for x in workload.sites} - {None}
    writes = [x.op for x in workload.sites if type(x.op) is Write and dim in x.op.space]
    is_contiguous = all(x.unit_dim == dim for x in workload.footprints(draft.shapes) if dim in x.dims)
    return dim if (is_update or len(writes) > 1) and is_contiguous else None


class _PreferredTiles:
    """The best tile for each dimension alone, judged by its part in the largest product that has it."""

    def __init__(self, draft: CpuPlan, workload: Workload, spread: Sequence[Dim]) -> None:
        self.draft, self.workload, self.spread = draft, workload, spread
        self.target, self.footprints = draft.target, workload.footprints(draft.shapes)
        self.element_bytes = self.target.vector_bytes // draft.width
        self.panel = panel_vectors(self.target) * draft.width
        self.rows = panel_rows(self.target, panel_vectors(self.target))
        self.depth = min(self.target.l1_bytes // 8, self.target.l2_bytes // 256) // self.element_bytes
        """A register tile's rows of this depth stay in L1 while the panels stream past them."""
        self.height = (
            min(self.target.l2_bytes // _L2_BYTES_PER_ROW_GRANULE, _MOST_ROW_GRANULES) * _ROW_GRANULE
        )
        """The rows that share a packed panel."""
        if self._has_deep_columns():
            # They are copied into rows, which only a wide tile repays. Shallow panels leave L2 room for that.
            self.depth, self.height = min(self.depth, _TURNED_DEPTH), _TURNED_HEIGHT

    def wave(self, dim: Dim) -> int:
        if dim in self.draft.segmented:
            return 1
        product = self._product_with(dim)
        if (tile := self._sliding_wave(dim)) is None:
            tile = self._pointwise_wave(dim) if product is None else self._product_wave(dim, product)
        if self.draft.segmented and product is None and self.draft.vector_dims[:1] == (dim,):
            tile = min(tile, MOST_VECTORS * self.draft.width)  # so that a segment's sums stay in registers
        return self._evened(dim, tile, self.granule(dim, tile))

    def step(self, dim: Dim) -> int:
        results = [op for op in self.workload.mmas if dim in op.dims]
        product = results[0] if results else self._product_with(dim)
        along_vectors = dim == (
            self.draft.vector_dim_of(product) if product else self.draft.vector_dim([dim])
        )
        if product is None:
            leads = all(
                self.draft.vector_dim_of(op) == dim
                for op in self.workload.contractions
                if dim in op.contracted
            )
            if along_vectors and leads:
                return self.target.l1_bytes // 4 // self.element_bytes
            if self.draft.segmented:
                return _SEGMENT_STEP
            # As in a product, what is read may be used again and again, and is then no stream.
            spaces = [set(op.space) for op in self.workload.contractions if dim in op.contracted]
            is_reused = spaces and all(set(x.dims) < space for x in self.footprints for space in spaces)
            return _REUSED_DEPTH if is_reused else _STREAMS
        if results:
            is_only_serial = set(product.dims) - set(self.spread) == {dim}
            if is_only_serial and not along_vectors and dim not in self.workload.contracted:
                return self.height  # the steps are independent, and each packs the panel again
            # The product's tile is an input of what follows, so it should still be in L1 then.
            return (
                min(self.depth, self._columns_in_l2(product))
                if along_vectors
                else _REGISTER_TILES_IN_A_STEP * self.rows
            )
        dot = self.draft.dot(product)
        terms = dot[1].terms if dot and dim in product.contracted else 1
        if along_vectors:
            return terms * self.target.l1_bytes // self.element_bytes
        if dim in product.contracted and self._is_streamed(product):
            return _STREAMS // 2 * terms
        # Only one of several contracted dimensions is blocked, and the short ones are taken whole.
        sizes = self.workload.sizes
        others = math.prod(sizes[other] for other in product.contracted if sizes[other] < sizes[dim])
        depth = round_up(max(terms * self.depth // max(others, 1), _LEAST_DEPTH), self.draft.width)
        return self._evened(dim, depth if dim in product.contracted else self.depth, self.draft.width)

    def granule(self, dim: Dim, wave: int) -> int:
        along_vectors = self.draft.vector_dims[:1] == (dim,)
        if not along_vectors and dim in self.draft.shapes.dynamic and len(self.workload.mmas) == 1:
            return 1  # a product's edge suits any number of rows
        return math.gcd(wave, MOST_VECTORS * self.draft.width if along_vectors else _ROW_GRANULE)

    def _has_deep_columns(self) -> bool:
        """Whether the product broadcasts a factor that is stored across its depth, as a gradient's does."""
        if len(self.workload.mmas) != 1 or self.draft.dot(product := self.workload.mmas[0]):
            return False
        vector_dim = self.draft.vector_dim_of(product)
        rows = (x for x in product.inputs if type(x) is Read and vector_dim not in x.dims)
        is_turned = any(footprint(x, self.draft.shapes).unit_dim in product.dims for x in rows)
        return is_turned and self.workload.points(product.contracted) > 2 * _TURNED_DEPTH

    def _sliding_wave(self, dim: Dim) -> int | None:
        """Where windows slide, each tile copies its margins too, and the copy should stay in the cache."""
        op = max(self.workload.contractions, key=lambda x: self.workload.points(x.space), default=None)
        if op is None or not (window := sliding_window(self.draft, op)):
            return None
        coarse, vector_dim = (
            [x.coarse for x in sliding_windows(op, self.draft.shapes)],
            self.draft.vector_dim_of(op),
        )

        if dim == vector_dim:
            return (_SLIDING_VECTORS if dim in coarse else 2) * self.draft.width
        return _SLIDING_ROWS if dim == window.coarse else _SLIDING_ROWS // 2 if dim in coarse else 1

    def _columns_in_l2(self, product: Mma) -> int:
        """How many a packed factor may have, with all of their depth."""
        column = max(self.workload.points(product.contracted), 1) * self.element_bytes
        return max(self.target.l2_bytes // 2 // column // self.panel, _FEWEST_PANELS) * self.panel

    def _product_with(self, dim: Dim) -> Mma | None:
        return next((op for op in self.workload.mmas if dim in op.space), None)

    def _is_streamed(self, product: Mma) -> bool:
        """Whether a few rows meet an operand that is not worth packing, and is best read in long runs."""
        vector_dim, sizes = self.draft.vector_dim_of(product), self.workload.sizes
        rows = math.prod(sizes[dim] for dim in row_dims(product, vector_dim))
        holders = [
            x for x in self.footprints if vector_dim in x.dims and set(product.contracted) <= set(x.dims)
        ]
        is_wide = vector_dim in self.spread and sizes[vector_dim or ""] > MOST_VECTORS * self.draft.width
        return rows <= FEW_ROWS and is_wide and all(x.unit_dim == vector_dim for x in holders)

    def _product_wave(self, dim: Dim, product: Mma) -> int:
        vector_dim = self.draft.vector_dim_of(product)
        if vector_dim in product.contracted:
            groups = (own_dims(product, operand) for operand in product.operands)
            return next((self._share(dim, group, 2 * _ROW_GRANULE) for group in groups if dim in group), 1)
        rows = row_dims(product, vector_dim)
        if dim == vector_dim:
            if any(row in self.workload.serial for row in rows):
                # Every row of a tile goes as far as the one with the widest bounds.
                is_bounded = any(dim in loop.bound_dims for loop in self.workload.loops)
                if is_bounded:
                    return min(self.panel, 2 * self.draft.width)
                # Long rows come from memory for each tile, which must then be wide enough to repay that.
                is_deep = (
                    self.workload.points(product.contracted) > self.depth and len(self.workload.mmas) == 1
                )
                return self._columns_in_l2(product) if is_deep else self.panel
            if self._is_streamed(product):
                # The sums stay in L1 from step to step.
                column = self.element_bytes * max(self.workload.points((*rows,)), 1)
                columns = self.target.l1_bytes // 2 // column
                return int(round_up(columns, MOST_VECTORS * self.draft.width))
            # Shallower panels leave room for more columns, so the rows are fetched fewer times.
            depth = math.prod(map(self.draft.shapes.largest, product.contracted))
            depth = min(self.depth, power_of_two_above(max(depth, _TURNED_DEPTH)))
            return self.target.l2_bytes // 2 // depth // self.element_bytes
        return self._share(dim, rows, self.height) if dim in rows else 1

    def _share(self, dim: Dim, group: Sequence[Dim], budget: int) -> int:
        """Dimensions that play one part divide its tile: the longest first, and the last among equals."""
        sizes, dynamic = self.workload.sizes, self.draft.shapes.dynamic
        # Any one of several that come with the call may turn out short.
        unsure = [other for other in group if other in dynamic and sizes[other] > budget]
        if len(unsure) > 1:
            rest = budget // _ROW_GRANULE if dim == unsure[-2] else 1
            return 2 * _ROW_GRANULE if dim == unsure[-1] else max(rest // 2, 1)
        # Neighbouring windows share what they read.
        coarse = {x.coarse for op in self.workload.mmas for x in folded_windows(op, self.draft.shapes)}
        for other in sorted(group, key=lambda x: (x in coarse, sizes[x]))[::-1]:
            if other == dim:
                break
            budget //= max(sizes[other], 1)
        return max(budget, 1)

    def _pointwise_wave(self, dim: Dim) -> int:
        leading = self.draft.vector_dims[:1]
        transposed = [
            memory.unit_dim
            for memory in self.footprints
            if leading and leading[0] in memory.dims and memory.unit_dim not in (None, *leading)
        ]
        if tile := self._recurrence_wave(dim):
            return tile
        if dim == self.draft.streamed_along:
            return _MOST_RESIDENT_VECTORS * self.draft.width
        if (dim,) == leading:
            is_paired = any(sharing_dims(self.draft, op) for op in self.workload.contractions)
            return self.panel if is_paired else self.target.l1_bytes // 8 // self.element_bytes
        if any(dim in sharing_dims(self.draft, op) for op in self.workload.contractions):
            return _PAIRED_ROWS
        if dim in transposed:
            return _TRANSPOSED_TILE
        # What is costly and the same for every row is computed once for a tile of them.
        sites = (x for x in self.workload.sites if dim not in x.space and {*leading} & {*x.space})
        if sum(x.instructions for x in sites) > _WORTH_SHARING and not self.workload.serial:
            return _SHARING_ROWS
        # Other rows' work can fill the waits of a short row's reductions.
        is_short = leading and self.draft.shapes.largest(*leading) <= _SHORT_ROW * self.draft.width
        reduces = set(leading) <= set(self.workload.contracted) and not self.workload.mmas
        return _MOST_RESIDENT_ROWS if is_short and reduces and dim == self.spread[-1] else 1

    def _recurrence_wave(self, dim: Dim) -> int | None:
        """The tile of a dimension that a loop over positions carries, unless the usual one suits it."""
        draft, workload = self.draft, self.workload
        loops = [x for x in workload.loops if x.step == 1 and any(dim in init.dims for init in x.init_args)]
        inside = [op for loop in loops for op in loop.body.walk()]
        if not loops or any(loop.body.dim in op.space for loop in loops for op in inside):
            return None
        if (dim,) != draft.vector_dims[:1]:
            # Each trip waits for the last, so a short body needs other rows to fill that time.
            is_small = all(workload.points(without(op.space, self.spread)) <= draft.width for op in inside)
            is_alone = set(draft.vector_dims[:1]).isdisjoint(self.spread) and dim == self.spread[-1]
            return _MOST_RESIDENT_ROWS if is_small and is_alone else None
        accesses = (footprint(op, draft.shapes) for op in inside if isinstance(op, Read | Write))
        memories = [memory for memory in accesses if dim in memory.dims]
        if any(memory.unit_dim is None for memory in memories):
            return draft.width  # each row takes a cache line of its own, which the next trips need again
        # With nothing to stream, the state is best in registers. Fewer rows also finish sooner.
        is_held = not memories or any(loop.early_exit for loop in loops)
        return _MOST_RESIDENT_VECTORS * draft.width if is_held else None

    def _evened(self, dim: Dim, tile: int, multiple: int) -> int:
        """As many tiles as `tile` would take, with no sliver at the end."""
        size = self.draft.shapes.largest(dim)
        if size <= tile:
            return max(size, 1)
        if dim in self.draft.shapes.dynamic:
            return tile
        return int(round_up(ceil_div(size, ceil_div(size, tile)), multiple))


def _shrink_to_cache(
    draft: CpuPlan, workload: Workload, waves: dict[Dim, int], steps: Mapping[Dim, int], free: Sequence[Dim]
) -> None:
    """Halves wave tiles until what must be kept between loop nests is no more than a few L2s."""
    kept = [site.op.dims for site in workload.sites if isinstance(site.op, Contraction | Stage)]
    kept += [init.dims for loop in workload.loops for init in loop.init_args]
    looped = {dim: steps[dim] for dim in workload.looped}
    for dims in kept:
        while True:
            tiles = looped | waves
            elements = math.prod(min(workload.sizes[dim], tiles.get(dim, math.inf)) for dim in dims)
            smallest = {
                dim: 2 * draft.width if dim in draft.vector_dims[:1] else _LEAST_SHRUNK_ROWS
                for dim in dims
                if dim in free
            }
            shrinkable = [dim for dim, least in smallest.items() if waves[dim] >= 2 * least]
            if elements <= draft.target.l2_bytes or not shrinkable:
                break
            dim = max(shrinkable, key=waves.__getitem__)
            waves[dim] = waves[dim] // 2 // smallest[dim] * smallest[dim]


def _with_residents(plan: CpuPlan, workload: Workload) -> CpuPlan:
    """A resident dimension lies along the vectors everywhere or nowhere, so registers never regroup."""
    waves = plan.waves
    resident = {dim for dim in plan.shapes.sizes if plan.shapes.largest(dim) == 1 or waves.get(dim) == 1}
    vector_dims = [dim for dim in plan.vector_dims if dim not in resident]
    most_vectors = panel_vectors(plan.target) if workload.mmas else _MOST_RESIDENT_VECTORS
    if plan.segmented:
        most_vectors = MOST_VECTORS  # a segment is often short, and would spend its time on sums in scratch
    if any(sliding_window(plan, op) for op in workload.contractions):
        most_vectors = 1
    # A convolution's register tile takes neighbouring pixels, and has no room for a few images beside them.
    pixels = [x.coarse for op in workload.mmas for x in folded_windows(op, plan.shapes)]
    is_wide = any(waves.get(dim, 0) > _MOST_RESIDENT_ROWS for dim in pixels)
    outer_rows = without([*waves], pixels) if is_wide else ()
    pieces = rows = 1
    for dim in sorted(waves.keys() - resident, key=lambda dim: (dim not in vector_dims[:1], waves[dim], dim)):
        if dim in vector_dims[:1]:
            if waves[dim] <= most_vectors * plan.width:
                pieces = ceil_div(waves[dim], plan.width)
                resident.add(dim)
        elif dim not in outer_rows and rows * waves[dim] <= min(
            _MOST_RESIDENT_ROWS, _MOST_RESIDENT_PIECES // pieces
        ):
            rows *= waves[dim]
            resident.add(dim)
            vector_dims = [other for other in vector_dims if other != dim]
    grid = tuple(s._replace(granule=s.wave) if s.dim in resident else s for s in plan.grid)
    return replace(plan, grid=grid, resident=frozenset(resident), vector_dims=tuple(vector_dims))
