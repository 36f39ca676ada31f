"""Reads and writes with `at=`."""

import math

import pytest
import torch
import torch.nn.functional as F

import wave_dsl as wave
from wave_dsl import Memory, index, read, write

B, C, M, N, V, W, T = wave.symbols("B C M N V W T")
FAR = [2**32 + 1, -(2**32) + 1, 2**63 - 1, -(2**63)]


def picked(table, ids, fill):
    valid = (ids >= 0) & (ids < len(table))
    return torch.where(valid.view(*ids.shape, 1), table[torch.where(valid, ids, 0)], fill)


@pytest.mark.parametrize("transposed", [False, True])
def test_rows_and_elements_are_gathered_and_the_rest_filled(transposed, assert_same):
    @wave.kernel
    def lookup(table: Memory[V, N], ids: Memory[M], columns: Memory[M, T]):
        rows = read(table, at={V: read(ids)}, fill=math.nan)
        return rows, read(table, at={V: read(ids), N: read(columns)}, mask=index(T) != 2, fill=-1)

    table = torch.randn(37, 11).T if transposed else torch.randn(11, 37)
    ids, columns = torch.tensor([3, 10, 11, -1, 0, *FAR, 3] * 3), torch.randint(-3, 40, (30, 13)).short()
    rows, elements = lookup(table, ids, columns)
    assert_same(rows, picked(table, ids, math.nan))
    padded = F.pad(picked(table, ids, -1), (3, 3), value=-1)
    assert_same(elements, padded.gather(1, columns.long() + 3).index_fill(1, torch.tensor(2), -1))


@pytest.mark.parametrize("dynamic", [[], [M, N]], ids=["static", "dynamic"])
def test_affine_positions(dynamic, assert_same):
    @wave.kernel(dynamic=dynamic)
    def moves(x: Memory[M, N], flat: Memory[V], mirrored: Memory[M, N], by: int):
        write(read(x), mirrored, at={N: N - 1 - index(N), M: index(M) + 1})
        return (
            read(x, at={N: N - 1 - index(N)}),
            read(x, at={M: index(M) - by, N: index(N) + by}, fill=7),
            read(flat, at={V: index(M) * N + index(N)}),
            read(x, at={N: -(index(N) * -2)}),
            read(x, at={N: index(M)}),
            read(x, at={M: 2}),
        )

    x, mirrored = torch.randint(100, (19, 45)).half(), torch.zeros(19, 45).half()
    shifted, halved = F.pad(x, (-3, 3, 3, -3), value=7), F.pad(x[:, ::2], (0, 22))
    assert_same(moves(x, x.flatten(), mirrored, 3), (x.flip(1), shifted, x, halved, x.diagonal(), x[2]))
    assert_same(mirrored, F.pad(x.flip(1), (0, 0, 1, -1)))


def test_a_window_feeds_a_product_and_a_maximum(assert_near):
    @wave.kernel
    def convolve(x: Memory[B, C, N], w: Memory[M, C, W]):
        at = {N: index(N) + index(W) * 2 - 2}
        pooled = wave.max(read(x, at=at, fill=-math.inf), dim=W)
        return wave.permute(wave.mma(read(x, at=at), read(w), dim=(C, W)), (B, M, N)), pooled

    x, w = torch.randn(2, 5, 41), torch.randn(18, 5, 3)
    product, pooled = convolve(x, w)
    assert_near(product, F.conv1d(x.double(), w.double(), padding=2, dilation=2))
    assert_near(pooled, F.max_pool1d(F.pad(x.double(), (2, 2), value=-math.inf), 3, 1, dilation=2))


def test_a_scatter_drops_what_is_masked_or_out_of_range(assert_same):
    @wave.kernel
    def scatter(x: Memory[M, N], rows: Memory[M], columns: Memory[N], a: Memory[V, N], b: Memory[M, W]):
        write(read(x), a, at={V: read(rows)})
        write(read(x), b, at={W: read(columns)}, mask=read(x) > 0)

    x, rows, columns = torch.randn(9, 21), torch.tensor([4, -1, 0, 6, 2, *FAR]), torch.randperm(30)[:21] - 2
    a, b = torch.zeros(8, 21), torch.zeros(9, 29)
    scatter(x, rows, columns, a[1:7], b[:, 2:27])
    assert_same(a, torch.zeros(8, 21).index_copy(0, torch.tensor([5, 1, 3]), x[[0, 2, 4]]))
    want = torch.zeros(9, 32).index_copy(1, columns + 2, x.relu())[:, 2:27]
    assert_same(b, F.pad(want, (2, 2)))


def test_a_gather_in_place_sees_the_memory_as_it_was(assert_same):
    @wave.kernel
    def rotate(x: Memory[M, N]):
        write(read(x, at={N: (index(N) + 5) % N}), x)
        return read(x, at={N: 0})

    x = torch.randn(6, 1500)
    want = x.roll(-5, 1)
    assert_same((rotate(x), x), (want[:, 0], want))


def test_later_steps_overwrite_earlier_ones_and_bounds_hold(assert_same):
    @wave.kernel
    def last_seen(ids: Memory[M, T], lengths: Memory[M], out: Memory[M, V]):
        @wave.reduction(T, stop=read(lengths), step=1)
        def _():
            write(index(T), out, at={V: read(ids)})

    ids, lengths, out = torch.randint(5, (3, 12)), [12, 0, 7], torch.full((3, 5), -1)
    last_seen(ids, torch.tensor(lengths), out)
    seen = [{id: t for t, id in enumerate(row[:length])} for row, length in zip(ids.tolist(), lengths)]
    assert_same(out, torch.tensor([[row.get(id, -1) for id in range(5)] for row in seen]))


def test_an_empty_memory_has_nothing_in_range(assert_same):
    @wave.kernel
    def lookup(table: Memory[V, N], ids: Memory[M], out: Memory[V, N]):
        write(1, out, at={V: read(ids)})
        return read(table, at={V: read(ids)}, fill=5)

    assert_same(lookup(torch.empty(0, 9), torch.tensor([0, 1]), torch.empty(0, 9)), torch.full((2, 9), 5.0))


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)], ids=["channels first", "channels last"])
def test_windows_slide_over_each_channel_alone(order, assert_same):
    channel, high, wide, down, across = wave.symbols("channel high wide down across")

    @wave.kernel
    def depthwise(x: Memory[channel, high, wide], weight: Memory[channel, down, across]):
        rows, columns = wave.dim("rows", high), wave.dim("columns", (wide + 1) // 2)
        at = {
            high: wave.index(rows) + wave.index(down) - 2,
            wide: 2 * wave.index(columns) + wave.index(across) - 1,
        }
        window = wave.read(x, at=at)
        return wave.mma(window, wave.read(weight), dim=(down, across)), wave.max(window, dim=(down, across))

    x, weight = torch.randint(-3, 4, (35, 61, 67)).float(), torch.randint(-3, 4, (35, 5, 3)).float()
    x = torch.empty_permuted(x.shape, order).copy_(x)
    padded = torch.nn.functional.pad(x, (1, 1, 2, 2))
    sums = torch.conv2d(padded, weight[:, None], stride=(1, 2), groups=35)
    assert_same(depthwise(x, weight), (sums, torch.max_pool2d(padded, (5, 3), (1, 2))))
