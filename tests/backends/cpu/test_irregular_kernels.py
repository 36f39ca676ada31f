"""What a CPU makes of segments, crowded atomics, edges, short tables, sliding windows and long scans."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, i32, i64, index, read
from wave_dsl.backends.cpu.ops import Lookup
from wave_dsl.ops.loop import Reduction
from wave_dsl.ops.pieces import LoadPiece, StorePiece

D, K, M, N, S, T = wave.symbols("D K M N S T")
on_avx512 = wave.kernel(target="cpu:x86-64-v4")


def gathers(program, find):
    return [op for op in find(program, LoadPiece) if op.stride.dims]


@pytest.mark.parametrize(
    ("start", "is_apart"), [(read, True), (lambda _: 20 * index(S), True), (lambda _: index(S) - 20, False)]
)
def test_rows_share_a_tile_only_if_their_ranges_overlap(start, is_apart, stages):
    @on_avx512
    def sums(x: Memory[T, D], starts: Memory[S]):
        @wave.reduction(T, init_args=[Register[S, D, f32](0)], start=start(starts), stop=start(starts) + 20)
        def total(so_far):
            return wave.sum(read(x), so_far, dim=T)

        return total[0]

    plan = stages(sums, torch.empty(80000, 128), torch.empty(4000, dtype=i64))["schedule"]
    assert (plan.waves["S"] == 1 and "S" not in plan.vector_dims) == is_apart


@pytest.mark.parametrize(("count", "bins", "has_bins"), [(100_000, 256, True), (100_000, 50_000, False)])
def test_crowded_atomics_go_to_bins_of_the_workgroup(count, bins, has_bins, stages, find):
    @on_avx512
    def histogram(ids: Memory[N], counts: Memory[K]):
        wave.atomic_add(1, counts, at={K: read(ids)})

    program = stages(histogram, torch.empty(count, dtype=i64), torch.empty(bins, dtype=i32))["sink"]
    assert any(op.buffer.is_scratch for op in find(program, StorePiece) if op.atomic) == has_bins


@pytest.mark.parametrize("edge", [lambda at: wave.clamp(at, 0, N - 1), lambda at: at % N, wave.abs])
@pytest.mark.parametrize("dynamic", [[], [N]], ids=["exact", "any size"])
def test_an_edge_takes_no_gather_and_the_interior_no_mask(edge, dynamic, stages, find):
    @wave.kernel(target="cpu:x86-64-v4", dynamic=dynamic)
    def blur(x: Memory[N]):
        return sum(read(x, at={N: edge(index(N) + step)}) for step in (-1, 1))

    program = stages(blur, torch.empty(3000))["sink"]
    assert not gathers(program, find)
    loads = (find(loop, LoadPiece) for loop in find(program, Reduction) if not find(loop, Reduction))
    assert any(len(x) == 8 and not any(op.mask.dims for op in x) for x in loads)


@pytest.mark.parametrize(("entries", "is_held"), [(16, True), (64, True), (65, False)])
def test_a_short_table_stays_in_registers(entries, is_held, stages, find):
    @on_avx512
    def decode(codes: Memory[M, N], levels: Memory[M, S]):
        return read(levels, at={S: read(codes)})

    program = stages(decode, torch.empty(9, 500, dtype=torch.uint8), torch.empty(9, entries))["sink"]
    assert (bool(find(program, Lookup)), bool(gathers(program, find))) == (is_held, not is_held)


def test_rows_of_a_depthwise_convolution_share_a_register_tile(stages, find):
    @on_avx512
    def depthwise(x: Memory[D, M, N], weight: Memory[D, S, T]):
        rows, columns = wave.dim("rows", M - 6), wave.dim("columns", N - 6)
        window = read(x, at={M: index(rows) + index(S), N: index(columns) + index(T)})
        return wave.mma(window, read(weight), dim=(S, T))

    program = stages(depthwise, torch.empty(96, 62, 70), torch.empty(96, 7, 7))["sink"]
    assert {len(x.init_args) for x in find(program, Reduction)} == {0, 13, 14}


def test_a_long_scan_that_is_only_written_takes_no_scratch():
    @on_avx512
    def running(x: Memory[N]):
        return 2 * wave.cumsum(read(x), dim=N)

    assert not running.compile(torch.empty(1 << 22))._jit.launches[-1].interface.workspace


def test_only_a_kernels_own_memory_is_updated_without_locks():
    @on_avx512
    def scatter(ids: Memory[N], x: Memory[N, D], given: Memory[K, D] | None = None):
        sums = wave.zeros((wave.dim("K", 30000), D), f32) if given is None else given
        wave.atomic_add(read(x), sums, at={K: read(ids)})
        return sums if given is None else None

    ids, x = torch.empty(4096, dtype=i64), torch.empty(1, 1 << 15).expand(4096, -1)
    assert "atomicrmw ignore_denormal_mode fadd" not in scatter.compile(ids, x).mlir
    assert (
        "atomicrmw ignore_denormal_mode fadd" in scatter.compile(ids, x[:, :64], torch.empty(30000, 64)).mlir
    )


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("dynamic", [[], [N, K]], ids=str)
def test_threads_each_own_some_of_the_rows_that_are_sent_to(dynamic, threads, set_threads):
    @wave.kernel(target="cpu", dynamic=dynamic)
    def scatter(ids: Memory[M, N], x: Memory[M, N, D], like: Memory[K]):
        sums = wave.zeros((K, D), f32)
        wave.atomic_add(read(x), sums, at={K: read(ids)})
        return sums

    set_threads(threads)
    for count in 9001, 17:
        ids, x = torch.randint(-2, count + 2, (2, 2000)), torch.randint(9, (2, 2000, 50)).float()
        ids[0, :2] = torch.tensor([-(2**63), 2**63 - 1])
        is_inside = (ids >= 0) & (ids < count)
        want = torch.zeros(count, 50).index_add(0, ids[is_inside], x[is_inside])
        assert torch.equal(scatter(ids, x, torch.empty(count)), want)
    assert scatter.compile(ids, x, torch.empty(9001))._jit.launches[-1].plan.owned == "K"


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("dynamic", [[], [N, D, K]], ids=str)
def test_owners_of_rows_also_divide_a_batch_and_long_rows(dynamic, threads, set_threads, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 8)

    @wave.kernel(target="cpu", dynamic=dynamic)
    def scatter(ids: Memory[M, N], x: Memory[M, N, D], like: Memory[K]):
        sums = wave.zeros((M, K, D), f32)
        wave.atomic_add(read(x), sums, at={K: read(ids)})
        return sums

    set_threads(threads)
    ids, x, like = torch.randint(301, (3, 200)), torch.randint(9, (3, 200, 3333)).float(), torch.empty(301)
    want = torch.zeros(3, 301, 3333).scatter_add(1, ids[..., None].expand_as(x), x)
    assert torch.equal(scatter(ids, x, like), want)
    assert scatter.compile(ids, x, like)._jit.launches[-1].plan.owned == "K"


@pytest.mark.parametrize("cores", [2, 16])
def test_many_rows_sent_to_few_meet_in_bins(cores, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: cores)

    @on_avx512
    def scatter(ids: Memory[N], x: Memory[N, D], like: Memory[K]):
        sums = wave.zeros((K, D), f32)
        wave.atomic_add(read(x), sums, at={K: read(ids)})
        return sums

    ids, x = torch.empty(100_000, dtype=i64), torch.empty(100_000, 64)
    for count in 20, 1000:
        assert scatter.compile(ids, x, torch.empty(count))._jit.launches[-1].interface.has_bins


def test_short_rows_of_any_size_have_a_ceiling():
    @on_avx512
    def sums(x: Memory[M, N]):
        return wave.sum(read(x), dim=N)

    def most(*shape):
        return sums.compile(torch.empty(shape))._jit.launches[0].shapes.largest("N")

    assert [most(2000, 40), most(2000, 41), most(2000, 100), most(2000, 129), most(20, 41)] == [
        40,
        64,
        128,
        65536,
        65536,
    ]


@pytest.mark.parametrize("step", [None, 16])
def test_a_short_segment_is_one_tile_unless_the_step_is_given(step, stages, find):
    @wave.kernel(target="cpu")
    def sums(x: Memory[T, D], starts: Memory[S], stops: Memory[S]):
        empty = [Register[S, D, f32](0)]

        @wave.reduction(T, init_args=empty, start=read(starts), stop=read(stops), step=step)
        def total(so_far):
            return wave.sum(read(x), so_far, dim=T)

        return total[0]

    x, starts = torch.randint(9, (3000, 20)).float(), torch.tensor([-5, 0, 1000, 1023, 2990]).repeat(60)
    stops = starts + torch.arange(-2, 58).repeat_interleave(5)
    want = [x[max(a, 0) : max(b, 0)].sum(0) for a, b in zip(starts, stops)]
    assert torch.equal(sums(x, starts, stops), torch.stack(want))
    loops = find(stages(sums, x, starts, stops)["bounds"], Reduction)
    assert any(loop.is_one_tile for loop in loops) == (step is None)


@pytest.mark.parametrize("width", [49, 128, 300])
@pytest.mark.parametrize("dynamic", [[], [T, D, S]], ids=str)
def test_a_segments_rows_are_prefetched_and_summed_in_registers(dynamic, width):
    @wave.kernel(target="cpu", dynamic=dynamic)
    def sums(x: Memory[T, D], starts: Memory[S]):
        @wave.reduction(T, init_args=[Register[S, D, f32](0)], start=read(starts), stop=read(starts) + 20)
        def total(so_far):
            return wave.sum(read(x), so_far, dim=T)

        return total[0]

    x, starts = torch.randint(9, (40_000, width)).float(), torch.arange(0, 40_000, 20)
    assert torch.equal(sums(x, starts), x.view(-1, 20, width).sum(1))
    compiled = sums.compile(x, starts)
    assert "llvm.intr.prefetch" in compiled.mlir
    assert "D" in compiled._jit.launches[0].plan.resident
