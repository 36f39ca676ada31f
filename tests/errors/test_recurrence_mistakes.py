"""Mistakes with loops over positions, new memories and rearranged registers."""

import pytest

import wave_dsl as wave
from wave_dsl import Register, f32, read

M, N = wave.symbols("M N")


def rows():
    return [Register[M, f32](0)]


def twin():
    return wave.dim("twin", M)


def row():
    return Register[twin(), f32](0)


def from_outside(x, out):
    whole = read(x)

    @wave.loop(N, rows())
    def _(total):
        return total + whole  # here


def flips_for_each_tile(x, out):
    bits = wave.zeros(M, wave.i32)

    @wave.reduction(N)
    def _():
        wave.atomic_xor(1, bits)  # here


MISTAKES = {
    "not over a range": lambda x, out: wave.loop(range(3)),
    "count must be an integer": lambda x, out: wave.loop(2.5),
    "known before the kernel runs": lambda x, out: wave.loop(wave.sum(read(out) > 0, dim=M)),
    "no register has dimension M": lambda x, out: wave.loop(M)(lambda: wave.merge(row(), [twin()], M)),
    "the current slice": from_outside,
    "nested in another loop over N": lambda x, out: wave.loop(N)(lambda: wave.reduction(N)),
    "which the loop runs over": lambda x, out: wave.loop(N, [read(x)]),
    "reverse= must be True or False": lambda x, out: wave.loop(N, reverse=read(out) > 0),
    "until= must be a function": lambda x, out: wave.loop(N, rows(), until=read(out) > 0),
    "a parameter for each of the 1 init_args": lambda x, out: wave.loop(N, rows(), until=lambda: True),
    "the result of until= must be i1": lambda x, out: wave.loop(N, rows(), until=lambda a: a),
    "until= varies along M, but init_arg 0": lambda x, out: wave.loop(
        N, [0.0], until=lambda a: read(out) > a
    ),
    "until= writes": lambda x, out: wave.loop(N, until=lambda: wave.write(1, out) or True),
    "Give the loop a step=": lambda x, out: wave.reduction(N, rows(), until=lambda a: a > 0),
    "until= varies along N": lambda x, out: wave.reduction(N, step=2, until=lambda: read(x) > 0)(
        lambda: None
    ),
    "wave.zeros is used inside a loop": lambda x, out: wave.loop(N)(lambda: wave.zeros(M, f32)),
    "Use wave.read(memory)": lambda x, out: wave.zeros(M, f32) + 1,
    "3 is not a dimension": lambda x, out: wave.zeros((3,), f32),
    "wave.rename takes a dict": lambda x, out: wave.rename(x, (M, N)),
    "there is no dimension N in [M]": lambda x, out: wave.rename(out, {N: M}),
    "would have dimension N twice": lambda x, out: wave.rename(read(x), {M: N}),
    "M has size 3, so it cannot be renamed to N": lambda x, out: wave.rename(read(out), {M: N}),
    "cannot rename M inside": lambda x, out: wave.reduction(M)(lambda: wave.rename(read(out), {M: twin()})),
    "atomic_or is not defined on f32": lambda x, out: wave.atomic_or(1, out),
    "(expected, value, memory)": lambda x, out: wave.atomic_compare_exchange(0, out, 1),
    "once for each tile": flips_for_each_tile,
    "cannot sort along N:": lambda x, out: wave.sort(read(out), dim=N),
    "cannot sort along N inside": lambda x, out: wave.reduction(N)(lambda: wave.sort(read(x), dim=N)),
    "descending= must be": lambda x, out: wave.sort(read(x), dim=N, descending="yes"),
    "Read it first": lambda x, out: wave.take(x, at={N: 0}),
    "which the register [M] lacks": lambda x, out: wave.take(read(out), at={N: 0}),
    "positions along M must be integers": lambda x, out: wave.take(read(out), at={M: read(out)}),
    "cannot take along M inside": lambda x, out: wave.reduction(M)(lambda: wave.take(read(out), {M: 0})),
    "cannot unbind N": lambda x, out: wave.unbind(read(out), N),
    "the size of M is not known": lambda x, out: wave.unbind(read(out), M),
    "each of the 2 positions": lambda x, out: wave.stack([1, 2, 3], wave.dim("pair", 2)),
    "already have dimension M": lambda x, out: wave.stack([read(out)] * 3, wave.dim("M", 3)),
}


@pytest.mark.parametrize("message,mistake", MISTAKES.items(), ids=MISTAKES)
def test_it_is_refused(message, mistake, refused_in_a_kernel):
    refused_in_a_kernel(mistake, message)


ALONG_N = {
    "sum": lambda x, out: wave.loop(N)(lambda: wave.sum(read(x), dim=N)),
    "mma": lambda x, out: wave.loop(N)(lambda: wave.mma(read(x), read(x), dim=N)),
    "argmax": lambda x, out: wave.loop(N)(lambda: wave.argmax(read(x), dim=N)),
    "topk": lambda x, out: wave.loop(N)(lambda: wave.topk(read(x), dim=N, into=twin())),
    "sort": lambda x, out: wave.loop(N)(lambda: wave.sort(read(x), dim=N)),
    "cumsum": lambda x, out: wave.loop(N)(lambda: wave.cumsum(read(x), dim=N)),
    "reverse cumsum": lambda x, out: wave.loop(N)(lambda: wave.cumsum(read(x), dim=N, reverse=True)),
}


@pytest.mark.parametrize("mistake", ALONG_N.values(), ids=ALONG_N)
def test_the_loop_that_took_a_dimension_is_named(mistake, refused_in_a_kernel):
    refused_in_a_kernel(mistake, "no register has dimension N inside the loop over its positions")
