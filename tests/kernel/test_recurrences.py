"""`wave.loop`, `until`, `reverse`, `wave.zeros` and `wave.rename`."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, i32, i64, index, read, write

B, H, K, M, N, T = wave.symbols("B H K M N T")
ENDLESS = 10**15


@wave.kernel
def rnn(x: Memory[B, T, H], w: Memory[H, K]):
    states = wave.zeros((B, T, H), f32)

    @wave.loop(T, init_args=[Register[B, H, f32](0)])
    def last(h):
        h = wave.tanh(read(x) + wave.mma(wave.rename(h, {H: K}), read(w), dim=K))
        write(h, states)
        return h

    return states, last[0]


@pytest.mark.parametrize("steps", [11, pytest.param(0, marks=pytest.mark.slow)])
def test_an_rnn_returns_every_state(steps, assert_near):
    x, w = torch.randn(3, steps, 20), torch.randn(20, 20) / 5
    want = [torch.zeros(3, 20).double()]
    for step in x.unbind(1):
        want.append((step + want[-1] @ w.T.double()).tanh())
    states, last = rnn(x, w)
    assert_near(states, torch.stack(want, 1)[:, 1:])
    assert_near(last, want[-1])


def test_a_reverse_loop_keeps_to_each_rows_bounds_and_reaches_other_positions():
    @wave.kernel
    def returns(rewards: Memory[B, T], lengths: Memory[B]):
        out = wave.zeros((B, T), f32)

        @wave.loop(T, init_args=[Register[B, f32](0)], stop=read(lengths), reverse=True)
        def first(later):
            write(now := read(rewards, at={T: index(T) - 1}, fill=8) + later / 2, out)
            return now

        return out, first

    out, first = returns(torch.ones(3, 4), torch.tensor([9, 0, 2]))
    assert out.tolist() == [[8.875, 1.75, 1.5, 1], [0, 0, 0, 0], [8.5, 1, 0, 0]]
    assert first.tolist() == [8.875, 0, 8.5]


@pytest.mark.parametrize("most,want", [(ENDLESS, [0, 8, 111, 16]), (10, [0, 8, 10, 10]), (-1, [0] * 4)])
def test_each_row_stops_when_it_is_done_and_writes_no_more(most, want):
    @wave.kernel
    def collatz(first: Memory[N], most: int, trips: Memory[()]):
        @wave.loop(most, init_args=[read(first), Register[N, i64](0)], until=lambda n, _: n == 1)
        def walk(n, steps):
            wave.atomic_add(1, trips)
            return wave.where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1

        return walk[1]

    trips = torch.zeros((), dtype=i32)
    assert collatz(torch.tensor([1, 6, 27, 7]), most, trips).tolist() == want
    assert trips == sum(want)


def test_rows_that_a_bound_or_an_outer_loop_has_dropped_keep_no_loop_going():
    """0 never doubles up to 100, so a loop that waited for its row would make every one of its trips."""

    @wave.kernel
    def doublings(x: Memory[N], rounds: Memory[N]):
        @wave.loop(2, init_args=[read(x)], stop=read(rounds))
        def outer(value):
            return wave.loop(ENDLESS, [value], until=lambda v: v > 100)(lambda v: v * 2) // 8

        stop = wave.where(read(x) == 0, 3, ENDLESS)
        return outer, wave.loop(ENDLESS, [read(x)], stop=stop, until=lambda v: v > 100)(lambda v: v * 2)

    outer, alone = doublings(torch.tensor([0, 3, 5]), torch.tensor([0, 1, 2]))
    assert (outer.tolist(), alone.tolist()) == ([0, 24, 20], [0, 192, 160])


@pytest.mark.cpu_suffices
def test_a_row_stays_finished_when_the_condition_no_longer_holds():
    @wave.kernel
    def before_the_first_zero(x: Memory[B, T]):
        return wave.loop(T, [Register[B, f32](0)], until=lambda _: read(x) == 0)(
            lambda total: total + read(x)
        )

    x = torch.tensor([[1.0, 2, 0, 4], [0, 1, 1, 1], [1, 2, 3, 4]])
    assert before_the_first_zero(x).tolist() == [3, 0, 10]


def test_a_reduction_takes_its_tiles_backwards_until_it_has_enough():
    @wave.kernel
    def last_tiles(x: Memory[M, N], first: Memory[M], enough: Memory[M]):
        inits = [Register[M, f32](0), Register[M, f32](0)]

        @wave.reduction(N, inits, read(first), step=8, until=lambda _, n: n >= read(enough), reverse=True)
        def tiles(total, count):
            return wave.sum(read(x), total, dim=N), count + 1

        return tiles[0]

    x, first = torch.randint(9, (3, 1003)).float(), torch.tensor([0, 990, 5])
    want = [x[0, 992:].sum(), x[1, 990:].sum(), x[2, 208:].sum()]
    assert last_tiles(x, first, torch.tensor([2, 50, 100])).tolist() == want


@pytest.mark.cpu_suffices
def test_zeros_are_written_read_and_returned(assert_same):
    @wave.kernel
    def histogram(ids: Memory[N], like: Memory[M]):
        counts, seen = wave.zeros(M, i32), wave.zeros(M, i32)
        wave.atomic_add(1, counts, at={M: read(ids)})
        write(7, seen, at={M: read(ids)})
        return counts, counts, read(seen) + 1

    ids = torch.randint(20, (300,)) * 2
    want = ids.bincount(minlength=41).int()
    for _ in range(2):  # the second call may be given the first one's memory
        counts, again, seen = histogram(ids, torch.empty(41))
        assert_same((counts, again, seen), (want, want, (want > 0).int() * 7 + 1))
        assert counts.data_ptr() != again.data_ptr()


@pytest.mark.cpu_suffices
def test_memories_and_registers_are_renamed(assert_near):
    @wave.kernel
    def gram(x: Memory[M, K]):
        other = wave.dim("other", M)
        square = wave.mma(read(x), read(wave.rename(x, {M: other})), dim=K) + index(M)
        doubled = wave.sum(wave.rename(read(x) * 2 + index(M), {M: other}), dim=K)
        return square - wave.rename(square, {M: other, other: M}) * doubled

    x, rows = torch.randn(37, 19), torch.arange(37)[:, None]
    square = x.double() @ x.double().T + rows
    assert_near(gram(x) / 1000, (square - square.T * (x.double() * 2 + rows).sum(1)) / 1000)


@pytest.mark.cpu_suffices
def test_a_matrix_is_transposed_in_place(assert_same):
    @wave.kernel
    def transpose(x: Memory[M, N]):
        write(read(wave.rename(x, {M: N, N: M})), x)

    x = torch.randn(70, 70)
    want = x.T.clone()
    transpose(x)
    assert_same(x, want)
    with pytest.raises(
        wave.WaveError, match="M has size 70, so it cannot be renamed to N, which has size 69"
    ):
        transpose(x[:, 1:])
