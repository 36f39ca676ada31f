"""Atomic sums, maxima and minima. Floats are whole numbers, so that they add exactly in any order."""

import math

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, bf16, f16, f32, f64, i8, i16, i32, i64, read, u8, u32

M, N, V, R = wave.symbols("M N V R")
ATOMICS = {"sum": wave.atomic_add, "amax": wave.atomic_max, "amin": wave.atomic_min}


def test_a_histogram_counts_repeats_and_drops_what_is_masked_or_out_of_range(
    target, set_threads, assert_same
):
    @wave.kernel([wave.WorkgroupConstraint(M, 256)])
    def histogram(ids: Memory[M], weights: Memory[M], counts: Memory[V], totals: Memory[V]):
        at, weight = {V: wave.read(ids)}, wave.read(weights)
        wave.atomic_add(1, counts, at=at)
        wave.atomic_add(weight, totals, at=at, mask=weight < 8)

    set_threads(4)
    count = 500_001 if target == "cpu" else 5001  # enough for the threads to meet
    ids, weights = torch.randint(-1, 8, (count,), dtype=i32), torch.randint(-9, 10, (count,)).float()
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


def test_tokens_draw_tickets_from_their_experts(target, set_threads):
    @wave.kernel
    def tickets(experts: Memory[N], counts: Memory[V, i32]):
        return wave.atomic_add(1, counts, at={V: wave.read(experts)})

    set_threads(4)
    experts = torch.randint(-1, 5, (200_001 if target == "cpu" else 701,))
    drawn = tickets(experts, counts := torch.zeros(5, dtype=i32))
    assert counts.tolist() == (experts + 1).bincount().tolist()[1:] and not drawn[experts < 0].any()
    for expert, count in enumerate(counts.tolist()):
        assert sorted(drawn[experts == expert].tolist()) == list(range(count))


@pytest.mark.parametrize(
    "dtype", [f16, i32, u8, *(pytest.param(x, marks=pytest.mark.slow) for x in (f32, i64))], ids=str
)
def test_each_atomic_gives_what_the_one_before_it_left(dtype, target, assert_same):
    steps = [
        (wave.atomic_add, torch.add),
        (wave.atomic_exchange, lambda _, x: x),
        (wave.atomic_min, torch.minimum),
    ]
    if not dtype.is_floating_point:
        steps += [
            (getattr(wave, f"atomic_{x}"), getattr(torch, f"bitwise_{x}")) for x in ("or", "xor", "and")
        ]

    @wave.kernel
    def chain(x: Memory[R, N], m: Memory[N]):
        sent = [wave.read(x, at={R: i}) for i in range(len(steps) + 1)]
        found = [atomic(value, m, mask=value != 3) for (atomic, _), value in zip(steps, sent)]
        return *found, wave.atomic_compare_exchange(sent[-1], 9, m)

    x, m = torch.randint(5, (7, 37)).to(dtype), torch.randint(5, (37,)).to(dtype)
    if target == "vulkan" and dtype == i64:
        with pytest.raises(wave.WaveError, match=r"no 64-bit atomics.* if its result is used"):
            chain(x, m)
        return
    held, want = m.clone(), []
    for (_, function), value in zip(steps, x):
        want.append(held.where(value != 3, 0))
        held = function(held, value).where(value != 3, held)
    assert_same((chain(x, m), m), ((*want, held), held.where(held != x[len(steps)], 9)))


def test_of_all_that_claim_a_slot_one_wins():
    @wave.kernel
    def claim(slots: Memory[N], owners: Memory[V, i32], other: Memory[M]):
        won = wave.atomic_compare_exchange(-1, wave.index(N), owners, at={V: wave.read(slots)}) == -1
        return won & (wave.read(other) > 0)

    slots, owners = torch.randint(7, (300,)), torch.full((7,), -1, dtype=i32)
    won = claim(slots, owners, torch.ones(600))
    assert (won == torch.isin(torch.arange(300), owners)[:, None]).all()
    assert slots[owners].tolist() == list(range(7))


@pytest.mark.parametrize("dtype", [f32, i32, bf16], ids=str)
def test_crowds_of_values_reach_few_elements_and_change_no_other(dtype, target, set_threads, assert_same):
    @wave.kernel
    def crowd(ids: Memory[M], x: Memory[M, N], sums: Memory[V, N], most: Memory[V], least: Memory[()]):
        wave.atomic_add(read(x), sums, at={V: read(ids)})
        wave.atomic_max(read(x), most, at={V: read(ids)})
        wave.atomic_min(read(x), least)

    set_threads(3)
    # The later sizes share a version, in which the last has too many elements to gain from bins.
    for rows, bins in [(7000, 5), (6000, 9), (300, 2000)][: 3 if target == "cpu" else 1]:
        ids, x = torch.randint(-1, bins - 1, (rows,)), torch.randint(-2, 3, (rows, 20)).to(dtype)
        sums, most = torch.full((20, bins), -0.0).to(dtype).T, torch.full((bins,), -9, dtype=dtype)
        kept, least = ids >= 0, torch.tensor(-1, dtype=dtype)
        want = (
            sums.index_add(0, ids[kept], x[kept]),
            most.scatter_reduce(0, ids[kept], x[kept].amax(1), "amax"),
        )
        crowd(ids, x, sums, most, least)
        assert_same((sums, most, least), (*want, x.min()))
        if target != "vulkan":
            assert_same(sums[-1].signbit(), want[0][-1].signbit())


@pytest.mark.parametrize("dtype", [i32, u8], ids=str)
def test_crowds_of_bits_are_joined(dtype, assert_same):
    @wave.kernel
    def crowd(ids: Memory[M], bits: Memory[M], every: Memory[V], some: Memory[V], odd: Memory[V]):
        at, x = {V: read(ids)}, read(bits)
        wave.atomic_and(~x, every, at=at), wave.atomic_or(x, some, at=at), wave.atomic_xor(x, odd, at=at)

    ids = torch.arange(4503) % 3
    bits, results = (1 << ids).to(dtype), torch.tensor([[127] * 4, [64] * 4, [65] * 4], dtype=dtype)
    crowd(ids, bits, *results)
    assert_same(
        results, torch.tensor([[126, 125, 123, 127], [65, 66, 68, 64], [64, 67, 69, 65]], dtype=dtype)
    )


@pytest.mark.parametrize("dtype", [f32, bf16], ids=str)
def test_rows_and_columns_are_added_into_a_new_memory(dtype, target, set_threads, assert_same):
    @wave.kernel
    def rows(ids: Memory[M], x: Memory[M, N], count: int):
        sums = wave.zeros((wave.dim("V", count), N), x.dtype)
        wave.atomic_add(read(x), sums, at={V: read(ids)})
        return sums

    set_threads(3)
    for shape in [(3000, 700), (4000, 30)] if target == "cpu" else [(50, 70)]:
        ids, x = torch.randint(400, shape[:1]), torch.randint(-2, 3, shape).to(dtype)
        for laid_out in x, x.T.contiguous().T:
            assert_same(rows(ids, laid_out, 400), x.new_zeros(400, shape[1]).index_add(0, ids, x))
