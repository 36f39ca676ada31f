"""Past a limit, a kernel is refused before any pass runs. At it, it compiles."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read
from wave_dsl.ir import limits

M, N, K = wave.symbols("M N K")
X = torch.ones(3, 5)


def chain(x, count):
    for _ in range(count):
        x = x + x  # here
    return x


def of_rank(rank):
    value = 0
    for i in range(rank):
        value = wave.index(wave.dim(f"D{i}", 2 if i % 4 == 0 else 1)) + value  # here
    return value


def nested(depth, total):
    if depth == 0:
        return total + 1
    loop = wave.reduction(wave.dim(f"D{depth}", 2), init_args=[total], step=1)
    return loop(lambda inner: nested(depth - 1, inner))  # here


def constants(*sizes):
    for i, size in enumerate(sizes):
        wave.constant(torch.ones(1, dtype=wave.u8).expand(size), wave.symbols(f"C{i}"))  # here


def huge_step():
    wave.reduction(N, step=2**30 + 1)  # here


BEYOND = {
    "is no tile size": (huge_step, lambda x: huge_step()),
    "more than 20,000 operations": (chain, lambda x: chain(read(x), 10**9)),
    "17 dimensions, and the limit is 16": (of_rank, lambda x: of_rank(1000)),
    "nested more than 8 deep": (nested, lambda x: nested(1000, read(x))),
    "take 1,099,511,627,776 bytes": (constants, lambda x: constants(1 << 40)),
    "the limit is 64 MiB": (constants, lambda x: constants(*[40 << 20] * 1000)),
}


@pytest.mark.parametrize("message", BEYOND)
def test_beyond_a_limit(message, blamed, lowerings):
    culprit, body = BEYOND[message]

    @wave.kernel
    def large(x: Memory[M, N]):
        return body(x)

    with blamed(culprit, message):
        large(X)
    assert not lowerings


@pytest.mark.parametrize(
    "body",
    [
        lambda x: chain(read(x).to(wave.f64) * 2.0**-1000, 2000),
        lambda x: of_rank(limits.MOST_DIMS),
        lambda x: nested(limits.MOST_NESTED_LOOPS, read(x)),
    ],
    ids=["deeper than Python recurses", "rank", "loops"],
)
def test_within_the_limits(body):
    @wave.kernel
    def large(x: Memory[M, N]):
        return body(x)

    assert torch.equal(large(X), large.with_options(target="interpret")(X))
