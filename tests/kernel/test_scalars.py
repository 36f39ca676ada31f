"""Run-time scalars, constexprs, sizes and positions."""

import math

import pytest
import sympy
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, Register, bf16, f16, f32, f64, i8, i16, i32, i64, u8, u32

M, N, BLOCK = wave.symbols("M N BLOCK")


def test_a_new_value_of_a_scalar_compiles_nothing(assert_near, lowerings):
    @wave.kernel
    def affine(gain: f32, x: Memory[M, N], offset: Memory[N]):
        return gain * wave.read(x) + wave.read(offset)

    x, offset = torch.randn(5, 19), torch.randn(19)
    for gain in (1.5, -0.25, 3, torch.tensor(2.0), math.inf):
        assert_near(affine(gain, x, offset), gain * x.double() + offset)
    assert len(lowerings) <= 1


def test_a_float_takes_the_precision_of_what_it_meets(assert_same):
    @wave.kernel
    def scale(half: Memory[N], double: Memory[N], whole: Memory[N], gain: float):
        return [wave.read(x) * gain for x in (half, double, whole)] + [gain]

    inputs = [torch.arange(21).to(dtype) for dtype in (f16, f64, i8)]
    assert_same(scale(*inputs, 0.1), [x * 0.1 for x in inputs] + [torch.tensor(0.1)])


def test_scalars_of_each_type_arrive_whole(assert_same):
    @wave.kernel
    def echo(n: int, flag: bool, tiny: i8, half: f16, brain: bf16, single: f32, double: f64):
        return n, flag, tiny, half, brain, single, double

    values = {i64: -(2**40) - 1, torch.bool: True, i8: -128, f16: 0.1, bf16: 0.1, f32: 0.1, f64: 0.1}
    assert_same(echo(*values.values()), [torch.tensor(value, dtype=dtype) for dtype, value in values.items()])


def test_scalars_keep_their_top_bit(assert_same):
    @wave.kernel
    def echo(byte: u8, short: i16, word: i32, unsigned: u32, long: i64, double: f64):
        return byte, short, word, unsigned, long, double

    values = {u8: 255, i16: -(2**15), i32: -(2**31), u32: 2**32 - 1, i64: 2**31, f64: -math.pi}
    assert_same(echo(*values.values()), [torch.tensor(value, dtype=dtype) for dtype, value in values.items()])


@pytest.mark.cpu_suffices
def test_a_typed_scalar_promotes_as_a_tensor_of_no_dimensions(assert_same):
    @wave.kernel
    def shift(half: Memory[N], tiny: Memory[N], by: f32, n: int):
        return wave.read(half) + by, wave.read(tiny) + by, wave.read(tiny) + n

    half, tiny, by = torch.arange(9).to(f16), torch.arange(9).to(i8), torch.tensor(0.5)
    assert_same(shift(half, tiny, 0.5, 125), (half + by, tiny + by, tiny + 125))


@pytest.mark.parametrize("dynamic", [[], [M, N]], ids=["static", "dynamic"])
def test_an_expression_in_symbols_is_computed_from_the_sizes(dynamic):
    m, n = 4, 23
    cases = [
        (N, n),
        (M * N - 1, m * n - 1),
        (N // 3, n // 3),
        ((M - N) // 3, (m - n) // 3),
        (N % M, n % m),
        (N**2, n**2),
        (sympy.ceiling(N / M), 6),
        (sympy.Max(M, N) + sympy.Min(M, 2), n + 2),
        (BLOCK * 2, 16),
        (N**-0.5, n**-0.5),
        (N / M, n / m),
        (sympy.sqrt(N) * sympy.log(M), math.sqrt(n) * math.log(m)),
        (N > M, True),
    ]

    @wave.kernel(subs={BLOCK: 8}, dynamic=dynamic)
    def sizes(x: Memory[M, N]):
        return [expression for expression, _ in cases]

    assert_close(sizes(torch.empty(m, n)), [torch.tensor(want) for _, want in cases])


def test_a_size_expression_keeps_the_dtype_of_the_register():
    @wave.kernel
    def normalise(half: Memory[N], double: Memory[N]):
        return wave.read(half) / N, N**-0.5 * wave.read(double)

    half, double = torch.randn(23).to(f16), torch.randn(23, dtype=f64)
    got = normalise(half, double)
    assert_close(got[0], half / 23)
    assert_close(got[1], double * 23**-0.5, rtol=1e-15, atol=0)


def test_index_is_the_position_in_the_whole_dimension_in_64_bits(assert_same):
    def formulas(row, column):
        return column, column * 1000 + row, row >= column, column * 2**31 + row, (row - column) // 7

    @wave.kernel([wave.WorkgroupConstraint(M, 4), wave.WorkgroupConstraint(N, 32)])
    def positions(x: Memory[M, N]):
        column, *rest = formulas(wave.index(M), wave.index(N))
        return column, *(wave.permute(value, (M, N)) for value in rest)

    column, *rest = formulas(torch.arange(11)[:, None], torch.arange(101))
    assert_same(positions(torch.empty(11, 101)), (column, *rest))


def test_a_filled_register_has_its_dimensions_and_dtype(assert_same):
    @wave.kernel
    def filled(x: Memory[M, N], value: f32):
        return Register[N, M, f16](1.5), Register[M, i64](N), Register[N, x.dtype](value)

    want = torch.full((5, 3), 1.5, dtype=f16), torch.full((3,), 5), torch.full((5,), 2.5, dtype=f64)
    assert_same(filled(torch.empty(3, 5, dtype=f64), 2.5), want)


@pytest.mark.cpu_suffices
def test_python_runs_on_constexprs_while_tracing(assert_near):
    def horner(x, coefficients):
        result = 0
        for coefficient in coefficients:
            result = result * x + coefficient
        return result

    @wave.kernel
    def polynomial(x: Memory[N], coefficients: wave.constexpr, *, then: wave.constexpr = None):
        value = horner(wave.read(x), coefficients)
        return value if then is None else then(value)

    x = torch.randn(33)
    assert_near(polynomial(x, (2, -1, 0.5)), horner(x.double(), (2, -1, 0.5)))
    assert_near(polynomial(coefficients=(1, 3), x=x, then=wave.tanh), (x.double() + 3).tanh())


def test_int_and_float_arguments_meet_in_double_precision():
    @wave.kernel
    def debias(x: Memory[N], decay: float, step: int):
        return wave.read(x) / (1 - decay**step)

    x = torch.ones(3)
    torch.testing.assert_close(debias(x, 0.99999, 1), x / (1 - 0.99999))
