"""Turns a program on whole tiles into one wave's loops over register tiles.

Only what fits in registers reaches expansion, so op count and compile time stay flat as tiles grow.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ..ir.builder import Builder
from ..ir.core import NO_VALUE, Block, Op, Program, Type, uses, without
from ..ir.dtypes import i64
from ..ir.launch import Spread, ceil_div
from ..ir.layout import Dim
from ..ops.elementwise import elementwise
from ..ops.indexed import Gather, Scatter, atomic_of, indexing_of
from ..ops.integers import Int, as_int, as_op, greatest, least
from ..ops.leaves import Constant, Parameter, WorkgroupId, parameter
from ..ops.loop import GetResult, Reduction, add_loop, add_results
from ..ops.memory import Stage, Write
from ..ops.scan import Scan
from ..ops.threads import Barrier
from ..ops.words import Words
from ..schedule.plan import Plan
from .indexing import Located, locate
from .nest import Nest
from .scan import ScanNest
from .slots import scratch_slots
from .storage import Memories, Storage
from .sweep import Tile, counted_loop
from .wave import Wave


def tile(program: Program, plan: Plan) -> tuple[Program, Memories]:
    tiler = _Tiler(program, plan)
    return Program(program.name, tiler.run()), tiler.wave.memories


class _Tiler:
    def __init__(self, program: Program, plan: Plan) -> None:
        self.program, self.plan = program, plan
        self.builder = Builder(program.written(), program.location)
        memories = Memories(self.builder, plan)
        sizes = {dim: memories.size(dim) for dim in plan.shapes.sizes}
        tiles = {dim: Tile(0, size, memories.multiples.of(size)) for dim, size in sizes.items()}
        indexed = {op.buffer for op in program.body.walk() if isinstance(op, Gather | Scatter)}
        in_order = [buffer for buffer in program.buffers() if buffer not in indexed]
        self.wave = Wave(self.builder, plan, memories, tiles, plan.prefetched(in_order), uses(program.body))
        self.results: dict[Op, dict[int, Op | Storage]] = {}

    def run(self) -> Block:
        builder, grid = self.builder, self.plan.grid
        sizes = {spread.dim: self.wave.memories.size(spread.dim) for spread in grid}
        lengths = {s.dim: s.workgroup or as_int(builder, builder.add(parameter("tile", s.dim))) for s in grid}
        workgroup = as_int(builder, builder.add(WorkgroupId(Type((), i64), ())))
        counts = {dim: ceil_div(sizes[dim], length) for dim, length in lengths.items()}
        ranges: dict[Dim, tuple[Int, Int]] = {}
        for dim, number in self.plan.order.tiles(workgroup, counts).items():
            begin = number * lengths[dim]
            ranges[dim] = begin, least(begin + lengths[dim], sizes[dim])
        self._waves(self.plan.grid, ranges)
        return self.builder.finish()

    def _waves(self, grid: Sequence[Spread], ranges: dict[Dim, tuple[Int, Int]]) -> None:
        """On a CPU a workgroup's waves run one after another. On a GPU they share one tile."""
        if not grid:
            tiles = self.wave.tiles
            for window in self.plan.windows:
                origin = sum(tiles[dim].origin * slope for dim, slope in window.slopes.items())
                extent = window.span(lambda dim: tiles[dim].extent)
                tiles[window.name] = Tile(origin, extent, extent if isinstance(extent, int) else 1)
            self._block(self.program.body)
            return
        (dim, wave, granule, workgroup), (begin, end) = grid[0], ranges[grid[0].dim]
        whole = self.wave.tiles[dim]
        multiple = math.gcd(wave, workgroup or granule, whole.multiple)

        def body(origin: Int, _: Sequence[Op]) -> Sequence[Op]:
            extent = wave if multiple == wave else least(end - origin, wave)
            self.wave.tiles[dim] = Tile(origin, extent, multiple)
            self._waves(grid[1:], ranges)
            return ()

        if isinstance(whole.extent, int) and whole.extent <= min(wave, workgroup or granule):
            begin, end = 0, whole.extent
        if workgroup == wave:
            body(begin, ())
        else:
            counted_loop(self.builder, begin, end, wave, (), body)

    def _block(self, block: Block) -> None:
        wave = self.wave
        for op in block.ops:
            self.builder.location = op.location
            if isinstance(op, Reduction):
                self._loop(op)
            elif isinstance(op, GetResult):
                self._keep(op, self.results[op.operands[0]][op.res_idx])
            elif isinstance(op, Write):
                self._write(op)
            elif isinstance(op, Parameter) and op.source.kind == "size":
                wave.registers[op] = as_op(self.builder, wave.memories.size(op.source.name))
            elif isinstance(op, Constant | Parameter):
                wave.registers[op] = self.builder.add(op)
            elif self.plan.is_resident(op):
                wave.registers[op] = self._in_registers(op)
            elif isinstance(op, Stage):
                self._stage(op)

    def _stage(self, op: Stage) -> None:
        wave, (value,), along = self.wave, op.operands, op.along or self.plan.vector_dim(op.dims)
        word = value.word if isinstance(value, Words) else None
        storage = wave.memories.allocate(op.type, wave.steps, along, op.panel, word)
        if op.deferred:
            wave.deferred[op] = storage
        elif op.zeroed is not None and not isinstance(value, Scan):
            nest = Nest(wave, [value], value.dims, storage)
            if op.zeroed in nest.shape.held and nest.shape.sizes[op.zeroed] >= storage.room[op.zeroed]:
                storage = replace(storage, zeroed=op.zeroed)
            nest.store(Located(storage))
            wave.stored[op] = storage
        else:
            self._store(value, storage, op.panel)
            wave.stored[op] = storage

    def _in_registers(self, value: Op) -> Op:
        return self.wave.registers.get(value) or Nest(self.wave, [value], value.dims).compute()

    def _keep(self, value: Op, home: Op | Storage) -> None:
        if isinstance(home, Storage):
            self.wave.stored[value] = home
        else:
            self.wave.registers[value] = home

    def _store(self, value: Op, storage: Storage, panel: int | None = None) -> None:
        if isinstance(value, Scan):
            ScanNest(self.wave, value, storage).run()
        else:
            Nest(self.wave, [value], value.dims, storage, panel).store(Located(storage))

    def _write(self, op: Write) -> None:
        """Along a spread dimension that the write lacks, every wave has the value. The first writes it."""
        wave, atomic = self.wave, atomic_of(op)
        if isinstance(op, Scatter):
            target = locate(wave, op)
        else:
            target = Located(wave.memories.tensor(op.buffer).moved(wave.tiles))
        origins = sum(wave.tiles[dim].origin for dim in without(list(self.plan.waves), op.space))
        first = self.builder.add(elementwise("lt", as_op(self.builder, origins), as_op(self.builder, 1)))
        Nest(wave, [*op.operands[:2], *target.positions], op.space, target.storage).store(
            target, first, atomic
        )
        if self.plan.threads > 1 and not atomic and without(list(wave.steps), indexing_of(op).own):
            # The next trip may write these elements again, from other threads.
            self.builder.add(Barrier(NO_VALUE, (), orders_global=True))

    def _loop(self, loop: Reduction) -> None:
        wave, dim, step = self.wave, loop.body.dim, loop.step
        assert dim is not None and step is not None
        homes: dict[int, Storage] = {}
        for slot in scratch_slots(self.plan, loop):
            init = loop.init_args[slot]
            homes[slot] = wave.memories.allocate(init.type, wave.steps, self.plan.vector_dim(init.dims))
            self._store(init, homes[slot])
        carried = [slot for slot in range(len(loop.init_args)) if slot not in homes]
        start, stop = (as_int(self.builder, wave.registers[bound]) for bound in loop.bounds)
        whole, outer_steps = wave.tiles[dim], wave.steps
        multiples = wave.memories.multiples
        multiple = math.gcd(step, multiples.of(start), multiples.of(stop))
        is_aligned = multiples.divides(step, start)

        def body(position: Op, *iter_args: Op) -> list[Op]:
            at = as_int(self.builder, position)
            multiples.enter(position, bounds[0], step)
            origin = at if is_aligned else greatest(at, start)
            extent = step if multiple == step else least(at + step, stop) - origin
            if self.plan.shapes.largest(dim) == 1:
                origin, extent = 0, 1
            wave.tiles[dim] = Tile(origin, extent, multiple)
            wave.steps = outer_steps | {dim: step}
            wave.registers[loop.body.arguments[0]] = position
            for slot, home in (homes | dict(zip(carried, iter_args))).items():
                self._keep(loop.iter_args[slot], home)
            self._block(loop.body)
            carried_on = [self._in_registers(loop.body.yields[slot]) for slot in carried]
            for slot, home in homes.items():
                self._store(loop.body.yields[slot], home)
            wave.tiles[dim], wave.steps = whole, outer_steps
            return carried_on

        bounds = as_op(self.builder, start if is_aligned else start // step * step), as_op(self.builder, stop)
        inits = [self._in_registers(loop.init_args[slot]) for slot in carried]
        with wave.memories.loop_body():
            new = add_loop(self.builder, bounds, step, inits, body, is_edge=loop.is_edge)
        self.results[loop] = homes | dict(zip(carried, add_results(self.builder, new)))
