"""Turns a program on whole tiles into one wave's loops over register tiles.

Only what fits in registers reaches expansion, so op count and compile time stay flat as tiles grow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

from ..ir.core import Block, Op, Program, RegionOp, Type, uses, without
from ..ir.dtypes import i64
from ..ir.launch import Spread, ceil_div, round_up
from ..ir.layout import Digit, Dim, Owner
from ..ops.elementwise import elementwise
from ..ops.indexed import Previous, Scatter
from ..ops.integers import Int, as_int, as_op, greatest, least
from ..ops.leaves import Constant, Parameter, WorkgroupId, parameter
from ..ops.loop import GetResult, Reduction, While, add_results
from ..ops.memory import Sorted, Stage, Write
from ..ops.scan import Scan
from .indexing import Located, locate
from .iter_args import carried_in_scratch
from .nest import Nest, Update
from .scan import ScanLoops, write_in_step
from .sort import SortLoops
from .state import TilingState
from .storage import Extras, Memories, Storage
from .sweep import Tile, View, counted_loop, row_major_tiles


class Tiler:
    """A back end's subclass gives it its own Memories and Nest."""

    has_fast_f64: ClassVar[bool] = False

    def __init__(self, program: Program, memories: Memories, nest: Callable[..., Nest]) -> None:
        """`nest` takes what `Nest` does."""
        self.program, self.plan, self.builder = program, memories.plan, memories.builder
        sizes = {dim: memories.size(dim) for dim in self.plan.shapes.sizes}
        tiles = {dim: Tile(0, size, memories.multiples.of(size)) for dim, size in sizes.items()}
        self.state = TilingState(self.builder, self.plan, memories, tiles, uses(program.body))
        self.nest = partial(nest, self.state)
        self.results: dict[Op, dict[int, Op | Storage]] = {}
        """For each region, where its results are."""
        self.previous = {op.update: op for op in program.body.walk() if isinstance(op, Previous)}
        """For each atomic whose result is used, that result."""

    def run(self) -> Program:
        builder, grid = self.builder, self.plan.grid
        sizes = {spread.dim: self.state.memories.size(spread.dim) for spread in grid}
        lengths = {s.dim: s.workgroup or as_int(builder, builder.add(parameter("tile", s.dim))) for s in grid}
        workgroup = as_int(builder, builder.add(WorkgroupId(Type((), i64), ())))
        counts = {dim: ceil_div(sizes[dim], length) for dim, length in lengths.items()}
        ranges: dict[Dim, tuple[Int, Int]] = {}
        for dim, number in self.tile_numbers(workgroup, counts).items():
            begin = number * lengths[dim]
            ranges[dim] = begin, least(begin + lengths[dim], sizes[dim])
        self.workgroup_body(ranges)
        return Program(self.program.name, builder.finish())

    def tile_numbers(self, workgroup: Int, counts: Mapping[Dim, Int]) -> dict[Dim, Int]:
        return row_major_tiles(workgroup, counts)

    def sorting_digits(self) -> tuple[list[Digit], list[Digit]]:
        """Those of the waves that sort side by side, and those of the keys that one instruction compares."""
        return [], [Digit(Owner.ELEMENT, self.plan.target.vector_bytes // i64.itemsize)]

    def workgroup_body(self, ranges: dict[Dim, tuple[Int, Int]]) -> None:
        """Adds the work on the workgroup's tile. It may be added several times, each in a loop of its own."""
        state = self.state
        tiles = state.tiles.copy()
        self._wave_tiles(self.plan.grid, ranges)
        state.tiles, state.registers, state.stored = tiles, {}, {}

    def kernel_body(self) -> None:
        """Adds the work on the current wave tile."""
        self._block(self.program.body)

    def is_cheap_to_stage(self, scan: Stage) -> bool:
        """Whether a scan is best kept in scratch, even if it is only written."""
        return False

    def peels_edge(self, dim: Dim) -> bool:
        """Whether the last wave tile along `dim` gets its own body, so that the others need no masks."""
        return False

    def _wave_tiles(self, grid: Sequence[Spread], ranges: dict[Dim, tuple[Int, Int]]) -> None:
        """Loops over the wave tiles within the workgroup's tile, where those differ."""
        if not grid:
            self.kernel_body()
            return
        (dim, wave, granule, workgroup), (begin, end) = grid[0], ranges[grid[0].dim]
        whole = self.state.tiles[dim]
        multiple = math.gcd(wave, workgroup or granule, whole.multiple)

        def body(origin: Int, _: Sequence[Op], multiple: int = multiple) -> Sequence[Op]:
            extent = wave if multiple == wave else least(end - origin, wave)
            self.state.tiles[dim] = Tile(origin, extent, multiple)
            self._wave_tiles(grid[1:], ranges)
            return ()

        if isinstance(whole.extent, int) and whole.extent <= min(wave, workgroup or granule):
            begin, end = 0, whole.extent
        if workgroup == wave:
            body(begin, ())
        elif multiple != wave and self.peels_edge(dim):
            edge = end - (end - begin) % wave
            with self.state.memories.scope():
                counted_loop(self.builder, begin, edge, wave, (), partial(body, multiple=wave))
            self.state.registers.clear()
            self.state.stored.clear()
            counted_loop(self.builder, edge, end, wave, (), body)
        else:
            counted_loop(self.builder, begin, end, wave, (), body)

    def _block(self, block: Block) -> None:
        state, scans = self.state, dict[Op, Stage]()
        for op in block.ops:
            self.builder.location = op.location
            if isinstance(op, RegionOp):
                self.region(op)
            elif isinstance(op, GetResult):
                self._keep(op, self.results[op.source][op.res_idx])
            elif isinstance(op, Write):
                self.write(op, scans.get(op))
            elif isinstance(op, While):
                self.builder.add(op.replace(unfinished=state.registers[op.unfinished]))
            elif isinstance(op, Parameter) and op.source.kind == "size":
                state.registers[op] = as_op(self.builder, state.memories.size(op.source.name))
            elif isinstance(op, Constant | Parameter):
                state.registers[op] = self.builder.add(op)
            elif self.plan.is_resident(op):
                state.registers[op] = self.in_registers(op)
            elif isinstance(op, Sorted):
                loops = SortLoops(state, op, *self.sorting_digits())
                state.stored[op] = loops.run(partial(self.store, op.source))
            elif isinstance(op, Stage):
                may_skip = isinstance(op.source, Scan) and not self.is_cheap_to_stage(op)
                if write := may_skip and write_in_step(op, block, state.uses, self.plan):
                    scans[write] = op
                else:
                    self.stage(op)

    def stage(self, op: Stage) -> None:
        state, storage = self.state, self.state.memories.allocate_stage(op, self.state.steps)
        if op.deferred:
            state.deferred[op] = storage
        else:
            state.stored[op] = self.store(op.source, storage, op.zeroed)

    def in_registers(self, value: Op) -> Op:
        return self.state.registers.get(value) or self.nest([value], value.dims).compute()

    def _keep(self, value: Op, home: Op | Storage) -> None:
        if isinstance(home, Storage):
            self.state.stored[value] = home
        else:
            self.state.registers[value] = home

    def store(self, value: Op, storage: Storage, zeroed: Dim | None = None) -> Storage:
        """The storage that it gives says whether it could be filled up with zeros along `zeroed`."""
        if isinstance(value, Scan):
            nest = self.nest(value.operands, value.dims, storage, value.dim)
            ScanLoops(nest, value, partial(self.state.memories.store, storage), self.has_fast_f64).run()
            return storage
        nest = self.nest([value], value.dims, storage)
        # In the workspace, a register tile that is longer than the room is cut at the value's own end.
        is_shared = storage.buffer.address_space == "shared"
        if is_shared and zeroed in nest.shape.held and nest.shape.sizes[zeroed] >= storage.room[zeroed]:
            storage = replace(storage, zeroed=zeroed)
        nest.store(Located(storage))
        return storage

    def write(self, op: Write, scan: Stage | None = None) -> None:
        """`scan` is one that is to be computed on the way."""
        if scan:
            return self._write_scan(op, scan)
        state = self.state
        if isinstance(op, Scatter):
            target = locate(state, op)
        else:
            target = Located(state.memories.tensor(op.buffer).moved(state.tiles))
        values, update = [op.value, op.mask, *target.positions], None
        if isinstance(op, Scatter) and op.atomic:
            update = Update(op.atomic, op.expected, self._room_for_result(op))
            values += filter(None, [op.expected])
        return self.nest(values, op.space, target.storage).store(target, self._is_first(op), update)

    def _is_first(self, op: Write) -> Op:
        """Along a spread dimension that the write lacks, every wave has the value. The first writes it."""
        origins = sum(self.state.tiles[dim].origin for dim in without(list(self.plan.waves), op.space))
        return self.builder.add(elementwise("lt", as_op(self.builder, origins), as_op(self.builder, 1)))

    def _write_scan(self, op: Write, stage: Stage) -> None:
        state, scan, first = self.state, stage.source, self._is_first(op)
        assert isinstance(scan, Scan)
        target = state.memories.tensor(op.buffer).moved(state.tiles)

        def keep(tile: Op, view: View) -> None:
            state.registers[stage] = tile
            value, mask = nest.evaluate(op.operands, view)
            state.memories.store(
                target, value, view, Extras(self.builder.add(elementwise("and", mask, first)))
            )

        state.registers[stage] = scan  # so that the nest takes it as given
        nest = self.nest([*scan.operands, *op.operands], scan.dims, target, scan.dim)
        ScanLoops(nest, scan, keep, self.has_fast_f64).run()
        del state.registers[stage]

    def _room_for_result(self, atomic: Scatter) -> Storage | None:
        """Where several threads hold an element, one updates it. The others hear back through scratch."""
        if (result := self.previous.get(atomic)) is None:
            return None
        state, along = self.state, self.plan.vector_dim(result.dims)
        state.stored[result] = state.memories.allocate(result.type, state.steps, along)
        return state.stored[result]

    def region(self, op: RegionOp) -> None:
        """Resident iter_args stay iter_args, of register tiles. The others are updated in scratch."""
        state, homes = self.state, dict[int, Storage]()
        for res_idx in carried_in_scratch(self.plan, op):
            init = op.init_args[res_idx]
            storage = state.memories.allocate(init.type, state.steps, self.plan.vector_dim(init.dims))
            homes[res_idx] = self.store(init, storage)
        resident = [res_idx for res_idx in range(len(op.init_args)) if res_idx not in homes]
        controls, enter = [state.registers[x] for x in op.controls], None
        if isinstance(op, Reduction):
            controls, enter = self.loop_over_tiles(op, *controls)
        changes = {"reverse": False} if enter else {}

        def body(*arguments: Op) -> list[Op]:
            outer_tiles, outer_steps = state.tiles.copy(), state.steps
            state.registers.update(zip(op.counters, arguments))
            if enter:
                enter(*arguments[: len(op.counters)])
            for res_idx, home in (homes | dict(zip(resident, arguments[len(op.counters) :]))).items():
                self._keep(op.iter_args[res_idx], home)
            self._block(op.body)
            yields = [self.in_registers(op.body.yields[res_idx]) for res_idx in resident]
            for res_idx, storage in homes.items():
                self.store(op.body.yields[res_idx], storage)
            state.tiles, state.steps = outer_tiles, outer_steps
            return yields

        inits = [self.in_registers(op.init_args[res_idx]) for res_idx in resident]
        with state.memories.scope():
            block = self.builder.block([x.type for x in (*op.counters, *inits)], body)
        new = self.builder.add(op.replace(operands=(*controls, *inits), body=block, **changes))
        self.results[op] = homes | dict(zip(resident, add_results(self.builder, new)))

    def loop_over_tiles(self, loop: Reduction, *bounds: Op) -> tuple[list[Op], Callable[..., None]]:
        """The bounds of the new loop, and a function that makes the tile at a position the current one."""
        state, builder, dim, step = self.state, self.builder, loop.body.dim, loop.step
        assert dim is not None and step is not None
        (start, stop), multiples = (as_int(builder, bound) for bound in bounds), state.memories.multiples
        multiple = math.gcd(step, multiples.of(start), multiples.of(stop))
        is_aligned = loop.is_one_tile or multiples.divides(step, start)
        first = as_op(builder, start if is_aligned else start // step * step)

        def enter(position: Op) -> None:
            at = as_int(builder, position)
            multiples.enter_loop(position, first, step)
            if loop.reverse:
                at = as_int(builder, first) + round_up(stop, step) - step - at
                state.registers[loop.position] = as_op(builder, at)
            origin = at if is_aligned else greatest(at, start)
            extent = step if multiple == step else least(at + step, stop) - origin
            if self.plan.shapes.largest(dim) == 1:
                origin, extent = 0, 1
            state.tiles[dim], state.steps = Tile(origin, extent, multiple), state.steps | {dim: step}

        return [first, as_op(builder, stop)], enter
