"""The register tiles of products and their like: at every edge, in order, and with what they stage."""

import platform

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read
from wave_dsl.backends.cpu.ops import IsNew, Pinned, Prefetch
from wave_dsl.ops.loop import Reduction

B, K, M, N = wave.symbols("B K M N")


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-8, 8, shape).float()


def carried(program, find):
    return {len(loop.init_args) for loop in find(program, Reduction)}


@wave.kernel(target="cpu")
def product(a: Memory[M, K], b: Memory[N, K]):
    return wave.mma(read(a), read(b), dim=K)


@wave.kernel(target="cpu")
def distances(a: Memory[M, K], b: Memory[N, K]):
    return wave.sum(abs(read(a) - read(b)), dim=K)


def test_any_number_of_rows_is_added_to_once():
    @wave.kernel(target="cpu", dynamic=[M])
    def add_product(a: Memory[M, K], b: Memory[K, N], out: Memory[M, N]):
        wave.write(read(out) + wave.mma(read(a), read(b), dim=K), out)

    b = whole_numbers(20, 70)
    for rows in range(2, 70):
        a, room = whole_numbers(rows, 20), torch.ones(rows + 8, 70)
        add_product(a, b, room[:rows])
        assert torch.equal(room, torch.cat([1 + a @ b, torch.ones(8, 70)]))


def test_an_edge_of_any_length_takes_tiles_that_are_one_row_shorter(stages, find):
    any_rows = product.with_options(target="cpu:x86-64-v4", dynamic=[M])
    assert carried(stages(any_rows, torch.empty(300, 64), torch.empty(256, 64))["sink"], find) == {0, 20, 24}


@pytest.mark.parametrize("rows", [5, 7, 11, 13, 23, 47, 95])
def test_few_rows_meet_a_large_factor(rows):
    a, b = whole_numbers(rows, 700), whole_numbers(650, 700)
    assert torch.equal(product.with_options(static=[])(a, b), a @ b.T)


@pytest.mark.parametrize(("target", "rows"), [("v4", 6), ("v4", 8), ("v4", 48), ("v3", 4), ("v3", 6)])
def test_a_crowded_inner_loop_spills_nothing(target, rows):
    kernel = product.with_options(target=f"cpu:x86-64-{target}", static=[])
    assembly = kernel.compile(torch.empty(rows, 768), torch.empty(3072, 768)).asm
    loops = [x for x in assembly.split("\n.LBB") if x.count("vfmadd") >= 8 and "vmaskmov" not in x]
    assert loops
    for loop in loops:
        body = loop[: loop.rindex("vfmadd")]
        assert not [x for x in body.splitlines() if "mm" in x and "(%rsp)" in x]


def test_only_x86_has_its_order_fixed(stages, find):
    for target, is_pinned in ("cpu:x86-64-v3", True), ("cpu:neoverse-n1", False):
        program = stages(product.with_options(target=target), *torch.empty(2, 96, 96))["pin"]
        assert bool(find(program, Pinned)) == is_pinned


@pytest.mark.parametrize("sizes", [(130, 70, 33), (3, 5, 300), (300, 2, 7)])
def test_distances_between_all_pairs(sizes):
    a, b = (whole_numbers(n, sizes[2]) for n in sizes[:2])
    assert torch.equal(distances(a, b), torch.cdist(a, b, 1))


def test_distances_share_their_loads_as_a_product_does(stages, find):
    program = stages(distances.with_options(target="cpu:x86-64-v4"), *torch.empty(2, 512, 128))["sink"]
    assert max(carried(program, find)) == 16


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_packed_factor_serves_the_next_tile_but_no_other_call(threads, set_threads, stages, find):
    @wave.kernel([wave.WaveConstraint(M, 48), wave.WaveConstraint(N, 64)], target="cpu")
    def batched(a: Memory[B, M, K], b: Memory[B, N, K]):
        return wave.mma(read(a), read(b), dim=K)

    set_threads(threads)
    for columns in 64, 64, 150:
        a, b = whole_numbers(3, 200, 40), whole_numbers(3, columns, 40)
        assert find(stages(batched, a, b)["tile"], IsNew)
        assert torch.equal(batched(a, b), a @ b.mT)
    a, b = [whole_numbers(1, 200, 40) for _ in "abc"], [whole_numbers(1, 64, 40) for _ in "abc"]
    for x, y, got in zip(a, b, batched.foreach(a, b)):
        assert torch.equal(got, x @ y.mT)


@pytest.mark.parametrize(("depth", "is_in_loop"), [(64, True), (512, False)])
def test_a_shallow_product_fetches_its_residual_a_line_at_each_step(depth, is_in_loop, stages, find):
    @wave.kernel(target="cpu:x86-64-v4")
    def residual(a: Memory[M, K], b: Memory[N, K], c: Memory[M, N]):
        return wave.mma(read(a), read(b), dim=K) + read(c)

    program = stages(residual, torch.empty(9600, depth), torch.empty(256, depth), torch.empty(9600, 256))[
        "sink"
    ]
    inner = [loop for loop in find(program, Reduction) if len(loop.init_args) == 24]
    fetched = {op.buffer.name for loop in inner for op in find(loop, Prefetch)}
    assert ("c" in fetched) == is_in_loop
    assert "c" in {op.buffer.name for op in find(program, Prefetch)}


def test_many_accumulators_of_bools():
    @wave.kernel(target="cpu:x86-64-v2" if platform.machine() == "x86_64" else "cpu")
    def any_of(a: Memory[M, N]):
        return wave.max(read(a), dim=M)

    a = torch.arange(5 * 128).view(5, 128) % 7 == 0
    assert torch.equal(any_of(a), a.any(0))
