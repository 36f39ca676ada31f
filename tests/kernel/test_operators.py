"""Operators and functions against PyTorch's own, for values and for the dtype of the result."""

import itertools
import math
import operator
import os

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, bf16, f16, f32, f64, i1, i8, i16, i32, i64, u8, u32
from wave_dsl.targets.vulkan import vulkan_device

M, N = wave.symbols("M N")
FLOATS = [f16, bf16, f32, f64]
INTEGERS = [i8, u8, i16, i32, i64]
MIXED = [(f16, bf16), (f16, f32), (f32, f64), (i8, f16), (bf16, u8), (i16, f32)]
MIXED += [(i8, u8), (i16, i32), (u8, i64)]
LENGTH = 67

COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod"]
BITWISE = ["and_", "or_", "xor"]
TO_FLOAT = [
    "exp",
    "exp2",
    "log",
    "log2",
    "sqrt",
    "rsqrt",
    "tanh",
    "erf",
    "sigmoid",
    "sin",
    "cos",
    "reciprocal",
    *("expm1", "log1p", "log10", "sinh", "cosh", "tan", "asin", "acos", "atan"),
]
KEEP_DTYPE = ["abs", "floor", "ceil", "round", "trunc", "sign"]


def operators(names):
    return {name: lambda _, *values, name=name: getattr(operator, name)(*values) for name in names}


def functions(names):
    return {name: lambda library, *values, name=name: getattr(library, name)(*values) for name in names}


def sample(dtype):
    """Never zero but for i1. Floats are eighths, which every float type holds, and integers span theirs."""
    if dtype == i1:
        return torch.rand(LENGTH) < 0.5
    if dtype.is_floating_point:
        return (torch.randint(1, 40, (LENGTH,)) / 8 * (torch.randint(2, (LENGTH,)) * 2 - 1)).to(dtype)
    values = torch.randint(torch.iinfo(dtype).min + 1, torch.iinfo(dtype).max, (LENGTH,))
    return torch.where(values == 0, 1, values).to(dtype)


def computed(cases, a, b):
    """Each case takes the library, `wave` or `torch`, and two values. A kernel computes many at once."""
    if os.environ["WAVE_TARGET"] == "vulkan" and 8 in (a.itemsize, b.itemsize):
        device = vulkan_device()
        if device.is_lavapipe and device.subgroup_size == 16:
            pytest.skip("with subgroups of 16, lavapipe overruns its own stack on masks of 64-bit values")

    @wave.kernel
    def batch(a: Memory[N], b: Memory[N], some: wave.constexpr):
        return [case(wave, wave.read(a), wave.read(b)) for case in some]

    # A GPU launch takes 16 tensors.
    functions, most = tuple(cases.values()), len(cases) if os.environ["WAVE_TARGET"] == "cpu" else 14
    results = (batch(a, b, functions[first : first + most]) for first in range(0, len(functions), most))
    return dict(zip(cases, itertools.chain(*results)))


def check(cases, a, b):
    assert_close(computed(cases, a, b), {n: case(torch, a, b) for n, case in cases.items()}, equal_nan=True)


@pytest.mark.parametrize(
    "left,right",
    [
        *((dtype, dtype) for dtype in FLOATS + INTEGERS),
        *(pytest.param(*pair, marks=pytest.mark.cpu_suffices) for pair in MIXED),
    ],
    ids=str,
)
def test_binary_operators(left, right):
    a, b = sample(left), sample(right)
    b[:5] = a[:5].abs().clamp(1, 100).floor().to(right)
    a[:5] = b[:5].to(left)
    names = ARITHMETIC + COMPARISONS + BITWISE * (left in INTEGERS and right in INTEGERS)
    cases = operators(names) | functions(["maximum", "minimum"])
    check(cases | {"where": lambda library, a, b: library.where(a > 1, a, b)}, a, b)


@pytest.mark.parametrize("other", [i1, i8, f16], ids=str)
def test_booleans_as_operands(other):
    names = ["add", "mul", "truediv", *COMPARISONS] + BITWISE * (other != f16)
    cases = operators(names) | functions(["maximum", "minimum"]) | {"invert": lambda _, a, b: ~a}
    check(cases, sample(i1), sample(other))


@pytest.mark.parametrize("dtype", [*FLOATS, i32], ids=str)
def test_unary_functions(dtype):
    x = torch.linspace(-6, 6, LENGTH).to(dtype)
    if dtype.is_floating_point:
        x[:9] = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 0.5, 1.5, 2.5, -2.5])
    unary = functions(TO_FLOAT + KEEP_DTYPE) | operators(["neg", "pos"]) | {"builtin": lambda _, x: abs(x)}
    check({name: lambda library, x, _, case=case: case(library, x) for name, case in unary.items()}, x, x)


@pytest.mark.parametrize(
    "dtype", [f32, *(pytest.param(x, marks=pytest.mark.slow) for x in (bf16, f64, u8, i32))], ids=str
)
def test_clamps_signs_and_classes(dtype):
    a, b = sample(dtype), sample(dtype)
    if dtype.is_floating_point:
        special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -1])
        a[:36], b[:36] = torch.cartesian_prod(special, special).T
    cases = {
        "least": lambda library, a, b: library.clamp(a, 1),
        "greatest": lambda library, a, b: library.clamp(a, max=b),
        "both": lambda library, a, b: library.clamp(a, 0.5, 2),
        "crossed": lambda library, a, b: library.clamp(a, b, b // 2),
        "sign": lambda library, a, b: library.sign(a),
        "sign of i1": lambda library, a, b: library.sign(a > b),
        "isnan": lambda library, a, b: library.isnan(a),
        "isinf": lambda library, a, b: library.isinf(a),
        "isinf of i1": lambda library, a, b: library.isinf(a > b),
    }
    check(cases | functions(["atan2"]), a, b)


@pytest.mark.cpu_suffices
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_shifts_and_integer_powers_wrap(dtype):
    cases = operators(["lshift", "rshift", "pow"]) | {"invert": lambda _, a, b: ~a, "neg": lambda _, a, b: -a}
    check(cases, sample(dtype), torch.randint(8, (LENGTH,)).to(dtype))


@pytest.mark.cpu_suffices
@pytest.mark.parametrize("dtype", [bf16, f32, f64], ids=str)
def test_float_powers(dtype):
    cases = {str(n): lambda _, a, b, n=n: a**n for n in (0, 1, 2, 3, 5, -2, 0.5, -0.5, -1, 1.7)}
    check(cases | operators(["pow"]) | {"base": lambda _, a, b: 2**b}, sample(dtype), sample(dtype))


def on_either_side(names, number):
    left = {f"{number} {n} x": lambda _, x, y, n=n: getattr(operator, n)(number, x) for n in names}
    return left | {f"x {n} {number}": lambda _, x, y, n=n: getattr(operator, n)(x, number) for n in names}


@pytest.mark.cpu_suffices
@pytest.mark.parametrize("dtype,number", [(f16, 3), (bf16, 1.5), (f64, 1.5), (u8, 3), (i32, 1.5)], ids=str)
def test_python_numbers_on_either_side_are_weak(dtype, number):
    cases = on_either_side(ARITHMETIC + COMPARISONS, number)
    cases["where"] = lambda library, x, y: library.where(x > 2, x, number)
    cases["where of numbers"] = lambda library, x, y: library.where(x > 2, number, 7)
    check(cases, sample(dtype), sample(dtype))


@pytest.mark.cpu_suffices
def test_python_integers_on_either_side_of_bitwise_operators():
    x = torch.randint(8, (LENGTH,), dtype=i16)
    check(on_either_side([*BITWISE, "lshift", "rshift", "pow"], 5), x, x)


def test_u32_is_unsigned_and_wraps(assert_same):
    a, b = sample(u32), sample(u32)
    closed = operators(["add", "sub", "mul", "floordiv", "mod", *BITWISE]) | functions(["maximum", "minimum"])
    closed |= {
        "shl": lambda _, a, b: a << (b & 31),
        "shr": lambda _, a, b: a >> (b & 31),
        "invert": lambda _, a, b: ~a,
    }
    want = {name: case(torch, a.long(), b.long()).to(u32) for name, case in closed.items()}
    want |= {name: case(torch, a.long(), b.long()) for name, case in operators(COMPARISONS).items()}
    want["signed"] = a.long() - 1
    signed = {"signed": lambda _, a, b: a + (b * 0).to(i32) - 1}
    assert_same(computed(closed | operators(COMPARISONS) | signed, a, b), want)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_later_operations_see_that_a_result_has_wrapped(dtype):
    """A compiler that takes overflow for impossible knows the sign of each of these."""
    info = torch.iinfo(dtype)
    a = torch.tensor([info.min, info.min + 1, -1, 0, 1, info.max], dtype=dtype)
    wrapping = {
        "abs": abs, "neg": lambda x: -x, "square": lambda x: x * x, "next": lambda x: x + 1,
        "previous": lambda x: x - 1, "double": lambda x: x << 1, "opposite": lambda x: x * -1,
        "complement": lambda x: ~x + 1, "wide neg": lambda x: (-x.to(torch.int64)).to(dtype),
    }  # fmt: skip
    cases = {}
    for name, f in wrapping.items():
        cases[f"sign of {name}"] = lambda _, x, y, f=f: f(x) < 0
        cases[f"order of {name}"] = lambda _, x, y, f=f: f(x) < x
        cases[f"third of {name}"] = lambda _, x, y, f=f: f(x) // 3
        cases[f"{name} as a float"] = lambda _, x, y, f=f: f(x).to(torch.float32)
    check(cases, a, a)


@pytest.mark.cpu_suffices
def test_integer_division_rounds_down_and_never_traps():
    least = torch.iinfo(i32).min
    a, b = torch.tensor([[9, -9, 9, -9, -8, least, 5], [4, 4, -4, -4, 4, -1, 0]], dtype=i32)
    got = computed(operators(["floordiv", "mod"]), a, b)
    assert got["floordiv"][:6].tolist() == [2, -3, -3, 2, -2, least]
    assert got["mod"][:6].tolist() == [1, 3, -3, -1, 0, 0]


def test_true_division_is_correctly_rounded_where_the_target_can(target):
    # Vulkan allows a device 2.5 units in the last place. Lavapipe takes none of them.
    ulps = 2.5 if target == "vulkan" and not vulkan_device().is_lavapipe else 0
    a, b = torch.randn(2, 1000)
    got = computed(operators(["truediv"]) | {"by 3": lambda _, a, b: a / 3}, a, b)
    want = {"truediv": (a.double() / b.double()).float(), "by 3": (a.double() / 3).float()}
    assert_close(got, want, rtol=ulps * torch.finfo(f32).eps, atol=0)


@pytest.mark.cpu_suffices
def test_float_arithmetic_is_not_cancelled(assert_same):
    cases = {
        "x - x": lambda x: x - x,
        "x + -x": lambda x: x + -x,
        "x * 0": lambda x: x * 0,
        "absorbed": lambda x: (x + 1e30) - 1e30,
    }
    of_each = {f"{name} of a": lambda _, a, b, case=case: case(a) for name, case in cases.items()}
    of_each |= {f"{name} of b": lambda _, a, b, case=case: case(b) for name, case in cases.items()}
    a = torch.tensor([1, math.inf, -math.inf, math.nan])
    want = {name: case(torch, a, a.double()) for name, case in of_each.items()}
    assert_same(computed(of_each, a, a.double()), want)


def test_nan_wins_maximum_and_minimum_and_compares_unequal():
    a, b = torch.tensor([[math.nan, 1, math.nan, -math.inf], [1, math.nan, math.nan, math.inf]])
    check(operators(COMPARISONS) | functions(["maximum", "minimum"]), a, b)


@pytest.mark.parametrize("dtype", [i16, i64, *FLOATS], ids=str)
def test_values_cross_lanes_whole(dtype, assert_same):
    """The tests of reductions have the other dtypes."""

    @wave.kernel
    def extremes(x: Memory[M, N]):
        return wave.max(wave.read(x), dim=N), wave.min(wave.read(x), dim=N)

    x = torch.stack([sample(dtype) for _ in range(3)])
    if dtype.is_floating_point:
        x /= 3
        x[1, 37] = math.nan
    assert_same(extremes(x), (x.amax(1), x.amin(1)))


@pytest.mark.cpu_suffices
def test_a_number_out_of_range_does_not_wrap_before_a_comparison():
    x = sample(u8)
    got = computed({"below": lambda _, x, y: x < 256, "above": lambda _, x, y: x > -1}, x, x)
    assert got["below"].all() and got["above"].all()


@pytest.mark.parametrize("source", [i1, u8, i16, u32, i64, bf16, f64], ids=str)
def test_casts(source, assert_same):
    x = sample(source)
    x = x.abs() if source.is_floating_point else x  # a negative float has no defined unsigned value
    dtypes = [i1, u32, *INTEGERS, *FLOATS]
    got = computed({str(d): lambda _, x, y, d=d: wave.cast(x, d) for d in dtypes}, x, x)
    assert_same(got, {str(dtype): x.to(dtype) for dtype in dtypes})


@pytest.mark.cpu_suffices
def test_to_takes_the_arguments_of_pytorch():
    cases = {
        "dtype": lambda _, a, b: a.to(f16),
        "keyword": lambda _, a, b: a.to(dtype=f64),
        "device": lambda _, a, b: a.to("cpu"),
        "device object": lambda _, a, b: a.to(torch.device("cpu"), non_blocking=True),
        "device and dtype": lambda _, a, b: a.to("cpu", bf16),
        "both by keyword": lambda _, a, b: a.to(device="cpu", dtype=i32, copy=True),
        "other": lambda _, a, b: a.to(b),
        "through a narrow type": lambda _, a, b: (a * 1.1).to(bf16).to(f32),
    }
    check(cases, sample(f32), sample(i16))
