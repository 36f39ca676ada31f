"""Scalars that do not fit the dtype that they meet, and comparisons of sizes."""

import math

import pytest
import sympy
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f16, i8, i16, i32, read, u8

M, N = wave.symbols("M N")
X = torch.tensor([-128, 5, 127], dtype=i8)


def carried(x, n):
    return wave.reduction(N, [Register[i8](0)])(lambda _: n)


def written(x, n):
    wave.write(n, x)
    return read(x)


def added(x, n):
    wave.atomic_add(n, x)
    return read(x)


# Each use of a scalar, and what it gives for X and 7.
USES = {
    "minimum": (lambda x, n: wave.minimum(read(x), n), [-128, 5, 7]),
    "sum": (lambda x, n: n + read(x), [-121, 12, -122]),
    "quotient": (lambda x, n: read(x) // n, [-19, 0, 18]),
    "mask": (lambda x, n: read(x) & n, [0, 5, 7]),
    "choice": (lambda x, n: wave.where(read(x) > 0, read(x), n), [7, 5, 127]),
    "fill": (lambda x, n: read(x, at={N: wave.index(N) + 1}, fill=n), [5, 127, 7]),
    "register": (lambda x, n: Register[N, i8](n), [7, 7, 7]),
    "init": (lambda x, n: wave.max(read(x) // 64, n, dim=N), 7),
    "scan": (lambda x, n: wave.scan(lambda a, b: n, read(x), dim=N), [-128, 7, 7]),
    "iter_arg": (carried, 7),
    "write": (written, [7, 7, 7]),
    "atomic": (added, [-121, 12, -122]),
}


@pytest.mark.parametrize("name", USES)
def test_an_argument_is_checked_at_every_call(name, lowerings):
    use, want = USES[name]

    @wave.kernel
    def kernel(x: Memory[N], n: int):
        return use(x, n - 1)

    for misfit in 129, -128, 2**40:
        x = X.clone()
        with pytest.raises(wave.WaveError, match=rf"{misfit - 1} does not fit in i8 \(it comes from `n`\)"):
            kernel(x, misfit)
        assert torch.equal(x, X)
        if misfit == 129:
            assert kernel(x, 8).tolist() == want
    assert len(lowerings) <= 1


@pytest.mark.cpu_suffices
@pytest.mark.parametrize("name", USES)
def test_so_are_literals_sizes_and_typed_arguments(name):
    @wave.kernel
    def kernel(x: Memory[N], long: Memory[M], typed: i32, pick: wave.constexpr):
        return USES[name][0](x, [300, M, typed][pick])

    for pick in range(2 if name in ("init", "scan", "iter_arg") else 3):  # there a typed one is not converted
        with pytest.raises(wave.WaveError, match="300 does not fit in i8"):
            kernel(X.clone(), torch.empty(300), 300, pick)


def test_a_dynamic_size_is_checked_for_each_new_size():
    @wave.kernel(dynamic=[N])
    def clamp(x: Memory[N]):
        return wave.minimum(read(x), N - 1)

    assert clamp(torch.full((128,), 127, dtype=i8)).eq(127).all()
    with pytest.raises(wave.WaveError, match="128 does not fit in i8"):
        clamp(torch.zeros(129, dtype=i8))


@pytest.mark.parametrize(
    "dtype,fits,misfits",
    [(i16, [3.0], [0.5, math.nan, math.inf]), (f16, [65519.0, -math.inf], [65520.0]), (torch.bool, [1], [2])],
)
def test_a_float_that_fills_must_survive_the_conversion(dtype, fits, misfits):
    @wave.kernel
    def padded(x: Memory[N], fill: float):
        return read(x, mask=False, fill=fill)

    x = torch.zeros(2, dtype=dtype)
    for fill in fits:
        assert torch.equal(padded(x, fill), torch.tensor([fill] * 2).to(dtype))
    for fill in misfits:
        with pytest.raises(wave.WaveError, match="does not fit"):
            padded(x, fill)


@pytest.mark.cpu_suffices
@pytest.mark.parametrize(
    "function,bad,message",
    [
        (lambda x, n: x // n, 0, "divided by zero"),
        (lambda x, n: x % n, 0, "divided by zero"),
        (lambda x, n: x**n, -1, "cannot be raised to the power -1"),
        (lambda x, n: wave.rescale(x, 1, n), 63, "cannot shift by 63"),
    ],
)
def test_a_scalar_for_which_there_is_no_result(function, bad, message):
    @wave.kernel
    def kernel(x: Memory[N], n: int, literal: wave.constexpr = None):
        return function(read(x), n if literal is None else literal)

    kernel(X, 1)
    for arguments in [bad], [1, bad]:
        with pytest.raises(wave.WaveError, match=message):
            kernel(X, *arguments)


def test_what_needs_no_check(assert_same):
    @wave.kernel
    def kernel(x: Memory[N], limit: Memory[()], n: int):
        small, large = read(x), read(limit)
        return small < n, small.to(u8) & ~1, wave.cast(n, i8), wave.minimum(small, large), small // large

    want = X.long() < 300, X.to(u8) & 254, torch.tensor(44, dtype=i8), X, (X.long() // 257).to(i8)
    assert_same(kernel(X, torch.tensor(257), 300), want)


@pytest.mark.parametrize("m,n", [(3, 3), (3, 4), (2, 3)])
def test_comparisons_of_sizes(m, n):
    def conditions(M, N):
        return M == N, M != N, M + 1 == N, (M > 2) == (N > 2), (M > 2) != (N > 3), (M == N) | (N == 4)

    @wave.kernel
    def compare(x: Memory[M, N]):
        return [wave.where(condition, 1, 0) for condition in (*conditions(M, N), ~((M > 2) & (N > 3)))]

    assert [*map(int, compare(torch.empty(m, n)))] == [*conditions(m, n), not (m > 2 and n > 3)]


@pytest.mark.cpu_suffices
def test_symbols_under_other_names_compare_as_dimensions():
    @wave.kernel
    def reduce_others(x: Memory[M, N], kept: wave.constexpr):
        assert kept in x.dims and x.dims == (M, N) != (N, M)
        assert 0 < sum(dim == kept for dim in x.dims) == 1 and (kept == M) | (kept == N)
        assert (M, N)[kept != M] is kept and sorted(x.dims, key=lambda dim: dim != kept)[0] is kept
        return wave.sum(read(x), dim=[dim for dim in x.dims if dim != kept])

    sympy.core.cache.clear_cache()  # as happens to any symbol in a long-running program
    x = torch.arange(4).view(2, 2)
    assert [reduce_others(x, kept).tolist() for kept in (M, N)] == [[1, 5], [2, 4]]
