"""`...`, optional tensors, `dim`, `split` and `merge`."""

import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, index, read, write

K, M, N, T = wave.symbols("K M N T")


def test_leading_dimensions_and_an_optional_tensor(assert_near):
    @wave.kernel
    def totals(x: Memory[..., K], scale: Memory[...] | None = None):
        @wave.reduction(K, init_args=[Register[..., f32](0)])
        def rows(total):
            return wave.sum(read(x), total, dim=K)

        return rows if scale is None else rows * read(scale), wave.sum(read(x), dim=...)

    x, scale = torch.randn(4, 3, 2, 19).transpose(0, 2), torch.randn(2, 3, 4)
    rows, columns = totals(x, scale)
    assert_near(rows, x.double().sum(-1) * scale)
    assert_near(columns, x.double().sum((0, 1, 2)))
    rows, columns = totals(x[0, 0, 0])
    assert_near(rows, x[0, 0, 0].double().sum())
    assert_near(columns, x[0, 0, 0].double())


def test_a_dimension_follows_sizes_and_int_arguments(assert_same):
    @wave.kernel
    def windows(x: Memory[N], width: int):
        inner, outer = wave.dim("inner", width), wave.dim("outer", N - width + 1)
        return read(x, at={N: index(outer) + index(inner)}) * inner

    x = torch.randn(90)
    for width in (20, 33, 20):
        assert_same(windows(x, width), x.unfold(0, width, 1) * width)


def test_memories_are_read_and_written_through_factors(assert_same):
    @wave.kernel
    def swap_pairs(x: Memory[M, N], out: Memory[M, N]):
        pair, side = wave.dim("pair", N // 2), wave.dim("side", 2)
        group, member = wave.dim("group", 3), wave.dim("member", pair // 3)
        pairs = wave.split(x, N, (pair, side))
        write(read(pairs, at={side: 1 - index(side)}), wave.split(out, N, (pair, side)))
        return read(wave.split(pairs, pair, (group, member)), at={member: index(member) + 1})

    x, out = torch.randn(42, 5).T, torch.empty(5, 42)
    got = swap_pairs(x, out)
    assert_same(out, x.view(5, 21, 2).flip(2).flatten(1))
    assert_same(got, torch.nn.functional.pad(x.view(5, 3, 7, 2), (0, 0, -1, 1)))


def test_a_register_is_split_and_merged_through_a_loop_and_a_product(assert_near):
    @wave.kernel
    def normalised_heads(x: Memory[M, K], w: Memory[N, K], bias: Memory[N]):
        head, width = wave.dim("head", 3), wave.dim("width", N // 3)

        @wave.reduction(K, init_args=[Register[M, N, f32](0)])
        def product(acc):
            return wave.mma(read(x), read(w), acc)

        heads = wave.split(product + index(N), N, (head, width))
        merged = wave.merge(heads - wave.max(heads, dim=width), (head, width), N) + read(bias)
        return merged, wave.sum(merged, dim=N)

    x, w, bias = torch.randn(7, 9), torch.randn(30, 9), torch.randn(30)
    heads = (x.double() @ w.double().T + torch.arange(30)).view(7, 3, 10)
    want = (heads - heads.amax(2, keepdim=True)).flatten(1) + bias
    merged, totals = normalised_heads(x, w, bias)
    assert_near(merged, want)
    assert_near(totals, want.sum(1))


def test_a_value_factored_in_two_ways_or_scanned_whole(assert_same):
    @wave.kernel
    def regroup(x: Memory[M, N], y: Memory[K, T]):
        a, b = wave.dim("a", 4), wave.dim("b", N // 4)
        shuffled = wave.merge(wave.split(read(x) + 1, N, (a, b)), (b, a), N) - read(x)
        return shuffled, wave.cumsum(wave.merge(read(y), (K, T), N), dim=N)

    x, y = torch.randint(99, (5, 60)), torch.randint(99, (10, 6))
    assert_same(regroup(x, y), ((x + 1).view(5, 4, 15).mT.flatten(1) - x, y.flatten().cumsum(0)))
