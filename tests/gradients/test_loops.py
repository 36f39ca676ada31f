"""Gradients through loops, and through the memories that a kernel makes."""

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, Register, constexpr, f64, index, read, write

B, H, K, T = wave.symbols("B H K T")
LENGTHS = torch.tensor([0, 7, 3])


@wave.kernel
def bounded(x: Memory[B, T], w: Memory[T, H], lengths: Memory[B], step: constexpr, reverse: constexpr):
    out = wave.zeros((B, T), f64)
    start = [Register[B, H, f64](0), wave.sum(read(x), dim=T)]

    @wave.reduction(T, init_args=start, start=1, stop=read(lengths), step=step, reverse=reverse)
    def both(acc, peak):
        write(wave.sin(read(x)) * wave.cumsum(read(x), dim=T), out)
        return wave.mma(read(x), read(w), acc if step is None else wave.tanh(acc)), wave.max(
            read(x), peak, dim=T
        )

    return both[0] * both[1], out


@pytest.mark.parametrize("step,reverse", [(None, False), (1, True), (3, False), (3, True)])
def test_a_loop_over_tiles_with_bounds(check, step, reverse):
    check(bounded, (3, 7), (7, 2), LENGTHS, step, reverse, twice=step is None)


@pytest.mark.parametrize("step", [None, 2])
def test_positions_outside_the_bounds_may_hold_nan(gradients, step):
    def first(x, w):
        return wave_bounded(x, w, LENGTHS.clamp(max=5), step)

    @wave.kernel
    def wave_bounded(x: Memory[B, T], w: Memory[T, H], lengths: Memory[B], step: constexpr):
        @wave.reduction(T, init_args=[Register[B, H, f64](0)], stop=wave.minimum(read(lengths), 5), step=step)
        def total(acc):
            return wave.mma(wave.exp(read(x)), read(w), acc)

        return total

    x, w = torch.randn(3, 7, dtype=f64), torch.randn(7, 2, dtype=f64)
    want = gradients(first, x, w)
    w[5:] = torch.nan
    assert_close(gradients(first, x.masked_fill(torch.arange(7) >= LENGTHS[:, None], torch.nan), w), want)


@wave.kernel
def rnn(
    x: Memory[B, T, H],
    w: Memory[H, K],
    first: Memory[H],
    lengths: Memory[B] = None,
    reverse: constexpr = False,
):
    out, stop = wave.zeros((B, T, H), x.dtype), None if lengths is None else read(lengths)

    @wave.loop(T, init_args=[read(first) + Register[B, H, x.dtype](0)], stop=stop, reverse=reverse)
    def last(state):
        state = wave.tanh(wave.mma(wave.rename(state, {H: K}), read(w), dim=K) + read(x))
        write(state, out)
        return state

    return out, last


@pytest.mark.parametrize("lengths,reverse", [(None, False), (LENGTHS, True)])
def test_an_rnn(check, lengths, reverse):
    check(rnn, (3, 4, 2), (2, 2), (2,), lengths, reverse, twice=reverse)


@wave.kernel
def outer_products(a: Memory[B, T, H], b: Memory[B, T, K], decay: Memory[H], start: int, reverse: constexpr):
    out = wave.zeros((B, T, K), a.dtype)

    @wave.loop(T, init_args=[Register[B, H, K, a.dtype](0)], start=start, reverse=reverse)
    def _(state):
        state = state * wave.sigmoid(read(decay)) + read(a) * read(b)
        write(wave.sum(state * state, dim=H), out)
        return state

    return out


@pytest.mark.parametrize("length,start,reverse", [(0, 0, False), (1, 0, True), (10, 0, False), (11, 3, True)])
def test_a_state_larger_than_the_arguments(check, length, start, reverse):
    check(outer_products, (2, length, 2), (2, length, 3), (2,), start, reverse, twice=length == 1)


def test_it_keeps_checkpoints_and_not_every_state(leaves):
    grad, *arguments = (x.detach() for x in leaves((2, 400, 8), (2, 400, 8), (2, 400, 8), (8,)))
    backward = outer_products.with_options(target="cpu").backward.compile(grad, *arguments, 0, False)
    launch = backward._jit.launches[-1]
    sizes = [[launch.shapes.sizes[dim] for dim in x.dims] for x in backward._jit.compilation.partials]
    assert [x for x in sizes if len(x) == 4] == [[20, 2, 8, 8]] * 2


@wave.kernel
def roots(x: Memory[B]):
    def is_close(guess, _):
        return wave.abs(guess * guess - read(x)) < 1e-13

    @wave.loop(10**4, init_args=[read(x) + 1, Register[B, f64](1)], until=is_close)
    def newton(guess, unused):
        return (guess + read(x) / guess) / 2, wave.sqrt(0 * guess * unused)

    return newton[0]


def test_until_and_an_iter_arg_that_leads_nowhere(same):
    same(roots, torch.sqrt, torch.tensor([1, 2, 1e4], dtype=f64))


def test_nested_loops(check):
    @wave.kernel
    def nested(x: Memory[B, T, H], gain: Memory[()]):
        @wave.loop(T, init_args=[Register[B, f64](1)])
        def outer(state):
            @wave.loop(3, init_args=[state])
            def inner(value):
                @wave.reduction(H, init_args=[value * read(gain)])
                def total(acc):
                    return wave.sum(wave.sin(read(x) * value), acc, dim=H)

                return wave.tanh(total)

            return inner

        return outer

    check(nested, (2, 3, 2), (), twice=False)


def overwritten(x, places, out):
    write(read(x), out)
    write(read(out) * read(x), out, mask=index(T) > 1)
    write(0, out, at={T: 4})


def scattered(x, places, out):
    wave.atomic_add(read(x) ** 2, out, at={T: read(places)})
    wave.atomic_add(read(x), out, at={T: 0})


def scattered_and_read(x, places, out):
    scattered(x, places, out)
    return read(out, at={T: read(places)}) * read(out)


def scattered_extremes(x, places, out):
    write(read(x), out)
    wave.atomic_max(2 * read(x) + 0.1, out, at={T: read(places)})

    @wave.loop(T)
    def _():
        wave.atomic_min(wave.sin(read(x)), out, at={B: 0, T: read(places)})


def from_its_own_past(x, places, out):
    @wave.loop(T)
    def _():
        write(wave.sin(read(out, at={T: index(T) - 1}, fill=1)) * read(x), out)
        write(read(out) * read(out, at={T: 0}), out, at={T: 0})


def written_each_trip(x, places, out):
    @wave.loop(T)
    def _():
        write(read(x) * read(x, at={T: read(places)}), out, at={T: read(places)})


def gathered(x, places, out):
    window = read(x, at={T: index(T) + index(wave.dim("W", 3)) - 1}, fill=read(x))
    return wave.sum(window * window, dim=wave.dim("W", 3)) * read(x, at={T: read(places)})


def gathered_by_tiles(x, places, out):
    @wave.reduction(T, step=2)
    def _():
        write(read(x, at={T: read(places)}) * wave.cumsum(read(x), dim=T, reverse=True), out)


@wave.kernel
def through_memory(x: Memory[B, T], places: Memory[T], function: constexpr):
    out = wave.zeros((B, T), x.dtype)
    returned = function(x, places, out)
    return out if returned is None else returned


MEMORIES = [
    overwritten,
    scattered,
    scattered_and_read,
    scattered_extremes,
    from_its_own_past,
    written_each_trip,
    gathered,
    gathered_by_tiles,
]
PLACES = torch.tensor([3, 3, -1, 0, 3])


@pytest.mark.parametrize("function", MEMORIES)
def test_through_memory(check, function):
    check(through_memory, (2, 5), PLACES, function)


def test_equal_values_share_an_atomic_maximum(same):
    def ours(x, places, out):
        wave.atomic_max(read(x), out, at={T: read(places)})

    def theirs(x):
        return torch.zeros_like(x).scatter_reduce(1, PLACES.abs().expand(2, 5), x, "amax")

    x = torch.tensor([[2.0, 2, 0, -1, 1], [0, 0, 3, 0, -1]])
    same(lambda x: through_memory(x, PLACES.abs(), ours), theirs, x)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("function", [gathered, gathered_by_tiles])
def test_the_ordered_way_has_no_atomics(check, stages, find, deterministic, function):
    check(through_memory, (2, 5), PLACES, function, twice=False)
    x, backward = torch.ones(2, 5), through_memory.with_options(target="cpu").backward
    scatters = find(stages(backward, x, x, PLACES, function)["trace"], wave.ops.indexed.Scatter)
    assert scatters and not any(x.atomic for x in scatters)


def test_an_argument_that_is_overwritten_counts_as_it_was(same):
    @wave.kernel
    def swap(x: Memory[B], store: Memory[B], out: Memory[B]):
        old = read(store)
        write(read(x), out)
        return old * read(x)

    def ours(x):
        return swap(x, store := torch.arange(3.0), store)

    same(ours, lambda x: x * torch.arange(3.0), torch.randn(3))


@wave.kernel
def through_an_argument(x: Memory[B], out: Memory[B], again: Memory[B] = None):
    write(read(x) * 2, out)
    return read(out if again is None else again) * read(x)


@wave.kernel
def at_free_places(x: Memory[B]):
    out = wave.zeros(B, x.dtype)
    write(read(x), out, at={B: wave.atomic_add(Register[B, wave.i32](1), wave.zeros((), wave.i32))})
    return out


@pytest.mark.parametrize(
    "call,message",
    [
        (lambda x, out: through_an_argument(x, out), "`out` is written and read again"),
        (lambda x, out: through_an_argument(x, out.detach(), out), "reads `again` after a write"),
        (lambda x, out: at_free_places(x), "depends on an atomic's result"),
    ],
)
def test_what_has_no_gradient_is_an_error(call, message):
    result = call(torch.ones(3, requires_grad=True), torch.zeros(3))
    with pytest.raises(wave.WaveError, match=message):
        result.sum().backward()
