"""What becomes of positions, factors and divisions on the way to machine code."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, index, read
from wave_dsl.ir.core import NO_VALUE
from wave_dsl.ops.elementwise import Elementwise
from wave_dsl.ops.indexed import Take
from wave_dsl.ops.leaves import constant_value
from wave_dsl.ops.pieces import LoadPiece, StorePiece

M, N, V, W = wave.symbols("M N V W")
TABLE, IDS = torch.empty(100, 1024), torch.zeros(64, dtype=torch.int32)

POSITIONS = {
    "rows": lambda ids: {V: read(ids)},
    "shifted": lambda ids: {N: index(N) + 4},
    "shifted for each row": lambda ids: {V: 0, N: index(N) + read(ids)},
    "reversed": lambda ids: {N: N - 1 - index(N)},
    "sizes as coefficients": lambda ids: {V: 0, N: index(M) * M + index(wave.dim("inner", 512))},
}


@pytest.mark.parametrize("target", ["cpu", "rocm:gfx942"])
@pytest.mark.parametrize("dynamic", [[], [M, N, V]], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", POSITIONS)
def test_such_positions_give_contiguous_vectors(name, dynamic, target, stages, find):
    @wave.kernel(target=target, dynamic=dynamic)
    def lookup(table: Memory[V, N], ids: Memory[M]):
        return read(table, at=POSITIONS[name](ids))

    loads = [op for op in find(stages(lookup, TABLE, IDS)["sink"], LoadPiece) if op.buffer.name == "table"]
    assert {(op.type.layout.width > 1, constant_value(op.operands[1])) for op in loads} == {(True, 1)}


@pytest.mark.parametrize("name", ["rows", "reversed"])
def test_a_vector_known_to_be_in_range_has_no_mask(name, stages, find):
    @wave.kernel
    def lookup(table: Memory[V, N], ids: Memory[M]):
        return read(table, at=POSITIONS[name](ids))

    assert {op.operands[2].dims for op in find(stages(lookup, TABLE, IDS)["sink"], LoadPiece)} == {()}


@pytest.mark.parametrize("order,copies", [(1, 0), (-1, 2)], ids=["undone", "transposed"])
def test_a_split_goes_through_scratch_only_if_it_must(order, copies, stages, find):
    @wave.kernel
    def regroup(x: Memory[V, N]):
        factors = wave.dim("a", 4), wave.dim("b", N // 4)
        return wave.merge(wave.split(wave.exp(read(x)), N, factors) * 2, factors[::order], N) + read(x)

    assert len(find(stages(regroup, TABLE)["reshapes"], Take)) == copies


def test_a_slot_stays_whole_through_a_loop_over_a_factor(stages, find):
    @wave.kernel
    def swap(x: Memory[V, N]):
        factors = wave.dim("a", 4), wave.dim("b", N // 4)

        @wave.reduction(factors[0], init_args=[read(x), -read(x)], step=1)
        def swapped(first, second):
            return second, first

        return wave.split(swapped[0], N, factors)

    assert len(find(stages(swap, TABLE)["reshapes"], Take)) == 1


@pytest.mark.parametrize("allowed,divisions", [(False, 2), (True, 1)])
def test_only_a_repeated_divisor_becomes_a_reciprocal(allowed, divisions, stages, find):
    @wave.kernel(reciprocal_division=allowed)
    def divide(x: Memory[V, N], by: float):
        return read(x) / by / wave.exp(read(x))

    functions = [op.function for op in find(stages(divide, TABLE, 3.0)["narrow"], Elementwise)]
    assert functions.count("div") == divisions


def test_an_atomics_result_costs_nothing_unless_it_is_used(stages, find):
    @wave.kernel
    def count(ids: wave.Memory[M], counts: wave.Memory[N], keeps: wave.constexpr):
        before = wave.atomic_add(1, counts, at={N: wave.read(ids)})
        return before if keeps else None

    for keeps in (False, True):
        pieces = stages(count, torch.zeros(99).long(), torch.zeros(5), keeps)["sink"]
        assert {op.type != NO_VALUE for op in find(pieces, StorePiece) if op.atomic} == {keeps}
        assert any(buffer.is_scratch for buffer in pieces.buffers()) == keeps


def test_a_vector_is_loaded_only_in_the_loop_that_knows_a_row_to_be_that_long(stages, find):
    """Of the eight rows in a tile, the last three do not exist."""

    @wave.kernel(dynamic=[M, N], target="cpu:x86-64-v4")
    def correlate(x: Memory[V, N], taps: Memory[M, N]):
        windows = read(x, at={V: index(wave.dim("five", 5)) - index(M) - 2})
        return wave.mma(windows, read(taps), dim=(M, N))

    program = stages(
        correlate, torch.empty(1, 3, dtype=torch.float64), torch.empty(3, 3, dtype=torch.float64)
    )["sink"]
    whole = [op for op in find(program, LoadPiece) if op.buffer.name == "x" and op.dims and not op.mask.dims]
    assert whole
    assert set(whole).isdisjoint(program.body.ops)
