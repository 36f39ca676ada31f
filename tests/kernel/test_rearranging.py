"""`take`, `unbind`, `stack`, and scans in reverse."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, f32, index, read

K, M, N = wave.symbols("K M N")


def test_pairs_are_turned_and_differences_taken(assert_same):
    @wave.kernel
    def turn(x: Memory[M, N]):
        pair, half = wave.dim("pair", 2), wave.dim("half", N // 2)
        even, odd = wave.unbind(wave.split(read(x) * 2, N, (half, pair)), pair)
        turned = wave.merge(wave.stack([-odd, even], pair), (half, pair), N)
        return turned - wave.take(turned, at={N: index(N) - 1}), wave.stack([1, 2.5], pair)

    x = torch.randn(5, 26)
    turned = torch.stack([-2 * x[:, 1::2], 2 * x[:, ::2]], 2).flatten(1)
    assert_same(turn(x), (turned.diff(prepend=torch.zeros(5, 1)), torch.tensor([1, 2.5])))


def test_take_fills_what_is_out_of_range(assert_same):
    @wave.kernel
    def picks(x: Memory[M, N], places: Memory[M, K]):
        sums = wave.cumsum(read(x), dim=N)
        shifted = wave.take(read(x) + index(N), at={N: index(N) + 2, M: 3 - index(M)}, fill=-2)
        return wave.take(sums, at={N: read(places)}, fill=-1), shifted

    x, places = torch.randint(9, (5, 37)), torch.randint(-3, 40, (5, 11))
    picked = x.cumsum(1).gather(1, places.clamp(0, 36)).where((places >= 0) & (places < 37), -1)
    shifted = torch.full_like(x, -2)
    shifted[:4, :35] = (x + torch.arange(37))[:4, 2:].flip(0)
    assert_same(picks(x, places), (picked, shifted))


@pytest.mark.cpu_suffices
def test_a_reverse_scan_is_the_scan_of_the_reversed_row(assert_same):
    @wave.kernel
    def suffixes(x: Memory[M, N]):
        latest = wave.scan(
            lambda left, right: wave.where(right != 0, right, left), read(x), dim=N, reverse=True
        )
        return wave.cumsum(read(x), dim=N, reverse=True), latest

    x = torch.randint(3, (3, 301)).float()
    latest = x.clone()
    for i in reversed(range(300)):
        latest[:, i] = x[:, i].where(x[:, i] != 0, latest[:, i + 1])
    assert_same(suffixes(x), (x.flip(1).cumsum(1).flip(1), latest))


@pytest.mark.cpu_suffices
def test_in_a_loop_a_reverse_scan_starts_where_the_tile_or_the_row_stops():
    @wave.kernel
    def in_tiles(x: Memory[M, N], first: Memory[M], end: Memory[M]):
        out = wave.zeros((M, N), f32)

        @wave.reduction(N, start=read(first), stop=read(end), step=4)
        def _():
            wave.write(wave.cumsum(read(x), dim=N, reverse=True), out)

        return out

    got = in_tiles(torch.ones(3, 7), torch.tensor([0, 1, 3]), torch.tensor([9, 6, 3]))
    assert got.tolist() == [[4, 3, 2, 1, 3, 2, 1], [0, 3, 2, 1, 2, 1, 0], [0] * 7]


def test_a_renamed_register_is_not_read_past_its_end(assert_same):
    @wave.kernel
    def far(x: Memory[M, N]):
        return wave.take(wave.rename(read(x), {M: N, N: M}), at={N: index(N) + 2**40, M: index(M)}, fill=7)

    assert_same(far(torch.ones(9, 9)), torch.full((9, 9), 7.0))
