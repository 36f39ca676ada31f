"""Atomic sums, maxima and minima. Floats are whole numbers, so that they add exactly in any order."""

import math

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, bf16, f16, f32, f64, i8, i16, i32, i64, u8, u32

M, N, V, R = wave.symbols("M N V R")
ATOMICS = {"sum": wave.atomic_add, "amax": wave.atomic_max, "amin": wave.atomic_min}


def test_a_histogram_counts_repeats_and_drops_what_is_masked_or_out_of_range(set_threads, assert_same):
    @wave.kernel([wave.WorkgroupConstraint(M, 256)])
    def histogram(ids: Memory[M], weights: Memory[M], counts: Memory[V], totals: Memory[V]):
        at, weight = {V: wave.read(ids)}, wave.read(weights)
        wave.atomic_add(1, counts, at=at)
        wave.atomic_add(weight, totals, at=at, mask=weight < 8)

    set_threads(4)
    ids, weights = torch.randint(-1, 8, (5001,), dtype=i32), torch.randint(-9, 10, (5001,)).float()
    counts, totals = torch.full((7,), 100, dtype=i32), torch.zeros(7)
    histogram(ids, weights, counts, totals)
    hits = ids[:, None] == torch.arange(7)
    assert_same(counts, hits.sum(0).int() + 100)
    assert_same(totals, weights.where(weights < 8, 0) @ hits.float())


@pytest.mark.parametrize(
    "dtypes", [(i8, u8, i16, i32, u32), (f16, bf16, f32, f64, i64)], ids=["ints", "rest"]
)
def test_every_function_of_every_dtype(dtypes, target, assert_same):
    def can(name, dtype):
        return target != "vulkan" or dtype.itemsize < 8 or (name, dtype) == ("sum", i64)

    @wave.kernel
    def scatter(
        ids: Memory[M],
        whole: Memory[M],
        real: Memory[M],
        a: Memory[R, V],
        b: Memory[R, V],
        c: Memory[R, V],
        d: Memory[R, V],
        e: Memory[R, V],
    ):
        for bins in (a, b, c, d, e):
            value = wave.read(real if bins.dtype.is_floating_point else whole)
            for row, (name, atomic) in enumerate(ATOMICS.items()):
                if can(name, bins.dtype):
                    atomic(value, bins, at={R: row, V: wave.read(ids)})

    # Integers wrap, carry and differ in sign. One bin is sent a NaN, and two hold one.
    ids, whole = torch.randint(7, (150,)), torch.randint(-(2**63), 2**63 - 1, (150,))
    real = torch.randint(-9, 10, (150,)).float()
    real[40] = math.nan
    memories, want = [torch.randint(-3, 4, (3, 7)).to(dtype) for dtype in dtypes], []
    for bins in memories:
        values, wide = (real, f64) if bins.is_floating_point() else (whole, i64)
        if bins.is_floating_point():
            bins[:, ids[40] - 1], bins[:, ids[40] - 2] = math.nan, -math.nan
        rows = [
            row.scatter_reduce(0, ids, values.to(bins.dtype).to(wide), name) if can(name, bins.dtype) else row
            for name, row in zip(ATOMICS, bins.to(wide))
        ]
        want.append(torch.stack(rows).to(bins.dtype))
    scatter(ids, whole, real, *memories)
    assert_same(memories, want)


def test_a_view_of_a_narrow_dtype_leaves_its_neighbours_alone(assert_same):
    @wave.kernel
    def fold(x: Memory[M, N], columns: Memory[N], rows: Memory[M]):
        wave.atomic_add(wave.read(x), columns)
        wave.atomic_min(wave.read(x), rows)

    x = torch.randint(-128, 128, (9, 37), dtype=i8)
    bytes_, halves = torch.full((41,), 77, dtype=i8), torch.full((20,), -100, dtype=f16)
    want = bytes_.clone(), halves.clone()
    want[0][1:38] += x.sum(0).to(i8)
    want[1][1:19:2] = x.amin(1).clamp(max=-100)
    fold(x, bytes_[1:38], halves[1:19:2])
    assert_same((bytes_, halves), want)


def test_atomics_keep_program_order_with_reads_and_writes(assert_same):
    @wave.kernel
    def mixed(x: Memory[M, N], half: Memory[M, N], single: Memory[M, N]):
        seen = []
        for memory in (half, single):
            wave.write(wave.read(memory) * 2, memory)
            wave.atomic_add(wave.read(x), memory)
            seen.append(wave.read(memory))
            wave.atomic_max(0, memory)
        return seen

    x, start = torch.randint(-9, 10, (2, 5, 37)).float()
    half, single, sums = start.half(), start.clone(), 2 * start + x
    assert_same(mixed(x, half, single), (sums.half(), sums))
    assert_same((half, single), (sums.relu().half(), sums.relu()))
