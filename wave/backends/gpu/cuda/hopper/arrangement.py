"""Chooses the tile of a kernel whose products are made by warpgroups."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from .....analysis.patterns import match_pattern
from .....ir.core import Op, postorder, without
from .....ir.launch import ceil_div, round_up
from .....ir.layout import Digit, Dim, Layout, Owner
from .....ops.elementwise import pointwise_cost, unbroadcast
from .....ops.mma import Mma
from ...schedule.arrangement import Arrangement, Problem
from ...schedule.plan import matrix_instruction
from ...schedule.threads import thread_bits
from .plan import LANES, LIGHT_WORKING_REGISTERS, REGISTERS, RESERVED_BYTES, ROWS, WARPGROUP

_WORKING_REGISTERS = 48  # for addresses, and for a row's statistics
_HEIGHTS, _WIDTHS, _LOOP_WIDTHS = (128, 64), (256, 224, 192, 128, 64), (128, 64, 32)
_LIGHT_ARITHMETIC = 24  # instructions for each score: a softmax and a mask
_COST_OF_A_FACTOR = 64  # fetching one element, in multiply-adds


def arrange_warpgroups(problem: Problem, usual: Arrangement) -> Arrangement:
    """The tile that finishes soonest, of those with 64 rows for each warpgroup. `usual` if none fits."""
    if problem.wave_counts or not usual.instructions:
        return usual
    fitting = [x for x in _candidates(problem, usual) if _fits(problem, x)]
    return min(fitting, key=lambda x: _time(problem, x), default=usual)


def _candidates(problem: Problem, usual: Arrangement) -> Iterator[Arrangement]:
    roles, fragment, held = usual.roles, usual.instructions[0].c, problem.workload.held_dims()
    rows = [dim for dim in roles if roles[dim] == "m"]
    tallest = max(map(problem.extent, rows))
    if tallest <= ROWS // 2:  # mostly padding, and memory limits such a product anyway
        return
    # A loop takes its held dimensions whole, unless workgroups divide them.
    columns = [dim for dim in roles if roles[dim] == "n" and (dim in problem.spread or dim not in held)]
    choices = [_WIDTHS if dim in problem.spread else _LOOP_WIDTHS for dim in columns]
    asked = {problem.tiles[dim] for dim in rows if dim in problem.tiles}
    heights = (*_HEIGHTS, *[3 * ROWS] * _suits_three_warpgroups(problem))
    for height, *widths in itertools.product(asked or heights, *choices):
        groups = (1 if height % (2 * ROWS) else 2) if asked else height // ROWS
        threads = groups * WARPGROUP
        if height % ROWS or height >= 2 * max(tallest, ROWS):
            continue
        waves = Digit(Owner.WAVE, threads // LANES, LANES)
        digits = {dim: [*[waves] * (role == "m"), *fragment.along(role)] for dim, role in roles.items()}
        tiles = usual.tiles | dict.fromkeys(rows, height) | dict(zip(columns, widths)) | dict(problem.tiles)
        yield usual._replace(bits=thread_bits(LANES, [waves.radix]), fixed=Layout.of(digits), tiles=tiles)


def _suits_three_warpgroups(problem: Problem) -> bool:
    """A third fills the gaps that arithmetic between two products leaves. Each then has few registers."""
    workload = problem.workload
    if len(workload.mmas) != 2 or len(workload.loops) != 1:
        return False
    ops = workload.loops[0].body.ops
    products = [op for op in ops if isinstance(op, Mma)]
    if len(products) != 2 or any(x.dtype.itemsize != 2 for op in products for x in op.operands):
        return False
    between = [op for op in ops if set(op.dims) == set(products[0].dims)]
    reads = [op for op in ops if op.reads and not any(op in x.operands for x in products)]
    return not reads and sum(map(pointwise_cost, between)) <= _LIGHT_ARITHMETIC


def _lengths(problem: Problem, arrangement: Arrangement, dims: Sequence[Dim]) -> list[int]:
    tiles, sizes = arrangement.tiles, problem.shapes.sizes
    lengths = (min(sizes[dim], tiles.get(dim, 1 if dim in problem.spread else sizes[dim])) for dim in dims)
    return [round_up(n, arrangement.fixed.extent(dim)) for dim, n in zip(dims, lengths)]


def _fits(problem: Problem, arrangement: Arrangement) -> bool:
    """Whether the sums fit the registers, and two iterations' factors shared memory."""
    workload, threads = problem.workload, math.prod(bit.radix for bit in arrangement.bits)

    def size(value: Op) -> int:
        return math.prod(_lengths(problem, arrangement, value.dims)) * value.dtype.itemsize

    def adds_in_place(op: Op) -> bool:
        instruction = matrix_instruction(arrangement.instructions, op)
        return isinstance(op, Mma) and not (instruction and instruction.longest_sum)

    def takes_one_step(op: Op) -> bool:
        """If not, it gets a loop of its own, with sums of its own."""
        dims = without(op.contracted, workload.looped) if isinstance(op, Mma) else ()
        return adds_in_place(op) and all(problem.shapes.largest(x) <= arrangement.tiles[x] for x in dims)

    # Where a warpgroup has more than 64 rows, the factor that has them goes through registers.
    rows = (dim for dim, role in arrangement.roles.items() if role == "m")
    by_registers = [dim for dim in rows if arrangement.tiles[dim] > arrangement.fixed.extent(dim)]
    sums = shared = 0
    for loop in (loop for loop in workload.loops if any(isinstance(op, Mma) for op in loop.body.ops)):
        sums += sum(
            size(x)
            for x in loop.body.yields
            if not match_pattern(unbroadcast(x), ("add", Op, takes_one_step))
        )
    for site in (site for site in workload.sites if isinstance(site.op, Mma)):
        # Outside a loop, a product that is summed in parts has its total beside it.
        sums += size(site.op) * (1 if site.loops or adds_in_place(site.op) else 2)
        for factor in site.op.operands:
            if any(isinstance(x, Mma) for x in postorder([factor], lambda _: False)):
                sums += size(factor)
                continue
            shared += size(factor) * (1 if site.looped and site.looped[-1] not in factor.dims else 2)
            sums += size(factor) * any(dim in factor.dims for dim in by_registers)
    room = problem.target.shared_bytes * min(threads, 2 * WARPGROUP) // (2 * WARPGROUP) - RESERVED_BYTES
    working = LIGHT_WORKING_REGISTERS if threads > 2 * WARPGROUP else _WORKING_REGISTERS
    return sums / 4 / threads + working <= REGISTERS[threads] and shared <= room


def _time(problem: Problem, arrangement: Arrangement) -> float:
    """A rough one, in which a processor takes its workgroups one after another."""
    sizes, tiles, spread = problem.shapes.sizes, arrangement.tiles, problem.spread
    total = 0
    for op in problem.workload.mmas:
        elements = [math.prod(_lengths(problem, arrangement, x)) for x in (op.space, op.a.dims, op.b.dims)]
        steps = math.prod(
            ceil_div(sizes[d], tiles.get(d) or sizes[d] or 1) for d in op.space if d not in spread
        )
        total += steps * (elements[0] + _COST_OF_A_FACTOR * sum(elements[1:]))
    return float(total * ceil_div(problem.workgroups(tiles), problem.target.processors))
