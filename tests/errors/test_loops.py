"""Mistakes in a kernel's loops."""

import pytest

import wave_dsl as wave
from wave_dsl import Register, f16, f32, read

M, N, K, BLOCK = wave.symbols("M N K BLOCK")


def rows(count):
    return [Register[M, f32](0) for _ in range(count)]


def pair():
    return wave.reduction(N, rows(2), step=1)(lambda a, b: (b, a))


def too_few_returned(x, out):
    @wave.reduction(N, rows(2))
    def loop(a, b):
        total = wave.sum(read(x), a, dim=N)
        return total  # here


def too_many_returned(x, out):
    @wave.reduction(N, rows(1))
    def loop(a):
        return (  # here
            a + 1,
            a + 2,
        )


def nothing_returned(x, out):
    @wave.reduction(N, rows(1))
    def loop(a):
        wave.sum(read(x), a, dim=N)  # here


def wrong_dimensions_returned(x, out):
    @wave.reduction(N, rows(2))
    def loop(a, b):
        return a, b + read(x)  # here


def wrong_dtype_returned(x, out):
    @wave.reduction(N, rows(1))
    def loop(a):
        return a.to(f16)  # here


def memory_returned(x, out):
    @wave.reduction(N, rows(1))
    def loop(a):
        return out  # here


def too_few_parameters(x, out):
    @wave.reduction(N, rows(2))  # here
    def loop(a):
        return a, a


def whole_register_used_inside(x, out):
    whole = read(x)

    @wave.reduction(N, rows(1))
    def loop(a):
        return wave.sum(whole, a, dim=N)  # here


def register_leaked(x, out):
    leaked = []
    wave.reduction(N)(lambda: leaked.append(wave.sum(read(x), dim=N)))
    wave.write(leaked[0], out)  # here


def nested_over_one_dimension(x, out):
    @wave.reduction(N)
    def outer():
        @wave.reduction(N)  # here
        def inner():
            pass


def unpacked_wrongly(x, out):
    _, _, _ = pair()  # here


MISTAKES = {
    "carries 2 values but its body returns 1": too_few_returned,
    "carries 1 value but its body returns 2": too_many_returned,
    "carries 1 value but its body returns 0": nothing_returned,
    "carries value 1 as f32[M] but its body returns f32[M, N]": wrong_dimensions_returned,
    "Cast it with .to(f32)": wrong_dtype_returned,
    "got a Memory": memory_returned,
    "its function takes (a)": too_few_parameters,
    "made outside the loop over N": whole_register_used_inside,
    "outside the loop or kernel that made it": register_leaked,
    "nested in another loop over N": nested_over_one_dimension,
    "one result for each of its init_args": unpacked_wrongly,
    "has no result 2": lambda x, out: pair()[2],
    "has no result -3": lambda x, out: pair()[-3],
    "is not itself a value": lambda x, out: pair() + 1,
    "by indexing or unpacking": lambda x, out: wave.write(pair(), out),
    "K has no size": lambda x, out: wave.reduction(K),
    "init_args must be a list": lambda x, out: wave.reduction(N, read(out)),
    "init_arg 0 has dimension N": lambda x, out: wave.reduction(N, [read(x)]),
    "must be integers, not f64": lambda x, out: wave.reduction(N, stop=N / 2),
    "themselves vary along N": lambda x, out: wave.reduction(N, stop=wave.index(N)),
    "Give every init_arg the dimension M": lambda x, out: wave.reduction(N, [0.0], stop=wave.index(M)),
    "step is 0, which is no tile size": lambda x, out: wave.reduction(N, step=0),
    "needs a fixed value": lambda x, out: wave.reduction(N, step=BLOCK),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message, refused_in_a_kernel):
    refused_in_a_kernel(MISTAKES[message], message)
