"""Products: their shared memory, their launches, and the schedules that the tuner may try."""

import math

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, read

M, N, K, J = wave.symbols("M N K J")
TILES = [wave.WorkgroupConstraint(M, 128), wave.WorkgroupConstraint(N, 128), wave.TilingConstraint(K, 64)]


@wave.kernel
def product(a: Memory[M, K], b: Memory[K, N]):
    return wave.mma(read(a), read(b), dim=K)


def whole_numbers(rows, columns, transposed=False):
    return whole_numbers(columns, rows).T if transposed else torch.randint(-3, 4, (rows, columns)).half()


@pytest.mark.parametrize("a_transposed", [False, True])
@pytest.mark.parametrize("b_transposed", [False, True])
def test_every_order_is_read_in_whole_vectors_and_meets_no_bank_twice(a_transposed, b_transposed):
    a, b = whole_numbers(128, 192, a_transposed), whole_numbers(192, 128, b_transposed)
    counts = product.with_options(constraints=TILES).simulate(a, b)
    assert torch.equal(counts.result, a.float() @ b.float())
    assert ([*counts.loads.widths], counts.loads.efficiency) == ([128], 1)
    assert counts.shared_reads.instructions and not (counts.shared_reads + counts.shared_writes).conflicts


def test_loops_that_follow_each_other_share_their_memory():
    @wave.kernel
    def gated(a: Memory[M, K], b: Memory[K, N], c: Memory[M, J], d: Memory[J, N]):
        return wave.mma(read(a), read(b), dim=K) * wave.mma(read(c), read(d), dim=J)

    def shared_bytes(version):
        return max(place.stop for place in version._jit.launches[0].interface.shared.values())

    tiles = [wave.WorkgroupConstraint(M, 64), wave.WorkgroupConstraint(N, 64)]
    a, b, c, d = (whole_numbers(*shape) for shape in [(64, 320), (320, 64)] * 2)
    one, two = product.with_options(constraints=tiles), gated.with_options(constraints=tiles)
    assert shared_bytes(two.compile(a, b, c, d)) == shared_bytes(one.compile(a, b))
    assert torch.equal(two.simulate(a, b, c, d).result, (a.float() @ b.float()) * (c.float() @ d.float()))


@pytest.mark.parametrize("transposed", [False, True])
def test_odd_rows_are_copied_to_aligned_ones_whose_padding_stays_out(transposed):
    a, b = whole_numbers(41, 150, transposed)[:, 1:], whole_numbers(149, 35, transposed)
    a[0, 0] = b[0, 0] = math.nan
    counts = product.with_options(dynamic=[M, N, K]).simulate(a, b)
    assert_close(counts.result, a.float() @ b.float(), rtol=0, atol=0, equal_nan=True)
    assert [[*counts.tensors[f"aligned copy of {name}"].loads.widths] for name in "ab"] == [[128], [128]]


def test_a_small_product_is_not_worth_the_copies():
    assert len(product.compile(whole_numbers(41, 149), whole_numbers(149, 35))._jit.launches) == 1


def test_a_skinny_product_is_split_along_its_depth():
    a, b = whole_numbers(16, 4096), whole_numbers(4096, 128, transposed=True)
    counts = product.simulate(a, b)
    assert torch.equal(counts.result, a.float() @ b.float())
    assert counts.launches == 2 and counts.workgroups >= 32


def test_the_tuners_other_ways_to_share_a_tile_are_right():
    a, b = whole_numbers(64, 256), whole_numbers(256, 64)
    default = product.compile(a, b)._jit.with_choices({("workgroups", "M"): 64, ("workgroups", "N"): 64})
    variations = [
        x for x in default.launches[0].stages["schedule"].tuning_space().variations if ("waves", "M") in x
    ]
    versions = [wave.CompiledKernel(default.with_choices(choices), {}) for choices in variations[1::2]]
    assert len({version.mlir for version in versions}) == len(versions) >= 3
    for version in versions:
        assert torch.equal(version(a, b), a.float() @ b.float())
