"""Spellings that mean the same give the same code, and keep their values at the extremes."""

import math
import re

import pytest
import torch
from fuzzer import formulas, programs
from fuzzer.case import load
from fuzzer.generation import small_scripts
from fuzzer.respelling import respelled

import wave_dsl as wave
from wave_dsl import Memory, read, where

M, N, K = wave.symbols("M N K")

ALIKE = [
    (lambda x, y, i, j: x * 2 + y, lambda x, y, i, j: y + 2 * x),
    (lambda x, y, i, j: wave.exp(x) * wave.abs(y), lambda x, y, i, j: wave.abs(y) * wave.exp(x)),
    (lambda x, y, i, j: x > y, lambda x, y, i, j: y < x),
    (lambda x, y, i, j: i <= 3, lambda x, y, i, j: ~(i >= 4)),
    (lambda x, y, i, j: where(i >= j, x, y), lambda x, y, i, j: where(i < j, y, x)),
    (lambda x, y, i, j: where(i > 5, x, y), lambda x, y, i, j: where(i <= 5, y, x)),
    (lambda x, y, i, j: where(x != y, i, j), lambda x, y, i, j: where(x == y, j, i)),
    (lambda x, y, i, j: where(~(x < y), i, j), lambda x, y, i, j: where(x < y, j, i)),
    (lambda x, y, i, j: x - 0.0, lambda x, y, i, j: -0.0 + x),
    (lambda x, y, i, j: i - 7, lambda x, y, i, j: -7 + i),
    (lambda x, y, i, j: -y + x, lambda x, y, i, j: x - y),
    (lambda x, y, i, j: x - y * -1, lambda x, y, i, j: x * 1 + y),
    (lambda x, y, i, j: x / 4, lambda x, y, i, j: 0.25 * x),
    (lambda x, y, i, j: 15 & i, lambda x, y, i, j: i & wave.Register[N, wave.i32](15)),
]
# Each of these is close to a rule, which would change its value.
NEAR_MISSES = [
    lambda x, y, i, j: ~(x < y),
    lambda x, y, i, j: where(x <= y, i, j),
    lambda x, y, i, j: x / 3,
    lambda x, y, i, j: x / 2.0**-140,
    lambda x, y, i, j: i <= 2**31 - 1,
    lambda x, y, i, j: where(i >= -(2**31), x, y),
    lambda x, y, i, j: where(i > 2**31 - 1, x, y),
    lambda x, y, i, j: where(i <= 2**31 - 1, x, y),
    lambda x, y, i, j: where(i < -(2**31), x, y),
    lambda x, y, i, j: where(~(i > 2**31 - 1), x, y),
    lambda x, y, i, j: i - -(2**31),
]


@wave.kernel
def apply(x: Memory[N], y: Memory[N], i: Memory[N], j: Memory[N], functions: wave.constexpr):
    return [function(read(x), read(y), read(i), read(j)) for function in functions]


def awkward_pairs():
    floats = torch.tensor([0.0, -0.0, 1.0, -5.0, 1e-45, 3e-38, 3e38, math.inf, math.nan])
    integers = torch.tensor([0, 1, -1, 3, 4, 5, 6, 2**31 - 1, -(2**31)], dtype=torch.int32)
    return [*torch.cartesian_prod(floats, floats).T, *torch.cartesian_prod(integers, integers).T]


def code(compiled):
    """IREE makes the same machine code of the same MLIR."""
    return re.sub(r" loc\(#at\d+\)|#at\d+ = loc.*\n", "", compiled.mlir)


@pytest.mark.parametrize("pair", ALIKE)
def test_two_spellings_give_the_same_code(pair):
    first, second = (code(apply.compile(*awkward_pairs(), (function,))) for function in pair)
    assert first == second


def test_no_rule_changes_a_value():
    functions = (*(function for pair in ALIKE[:1] + ALIKE[2:] for function in pair), *NEAR_MISSES)
    got, want = (apply.with_options(target=x)(*awkward_pairs(), functions) for x in ("cpu", "interpret"))
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    for ours, exact in zip(got, want):
        assert torch.equal(ours.signbit() & ~ours.isnan(), exact.signbit() & ~exact.isnan())


def test_a_read_stays_before_the_write_that_follows_it():
    @wave.kernel
    def swap(x: Memory[N], y: Memory[N]):
        old_x, old_y = read(x), read(y)
        wave.write(old_y, x)
        wave.write(old_x, y)

    x, y = torch.zeros(40), torch.ones(40)
    swap(x, y)
    assert x.all() and not y.any()


@pytest.mark.parametrize("target", ["cpu", "rocm:gfx942", "cuda:sm_80"])
@pytest.mark.parametrize("generator", [programs, formulas], ids=["programs", "formulas"])
def test_a_kernel_that_is_respelled_at_random_gives_the_same_code(generator, target, tmp_path, stages):
    def compiled(script):
        (tmp_path / "generated.py").write_text(script)
        case = load(tmp_path / "generated.py")
        kernel, arguments = case.kernel.with_options(target=target), case._arguments()[0]
        return stages(kernel, **arguments)["trace"].written(), code(kernel.compile(**arguments))

    compared = 0
    for seed, script in enumerate(small_scripts(generator, 2)[:12]):
        (written, first), (other_written, second) = compiled(script), compiled(respelled(script, seed))
        # Where a result has its dimensions from two operands, swapping those transposes it.
        if written == other_written:
            assert first == second, respelled(script, seed)
            compared += 1
    assert compared >= 10


@pytest.mark.parametrize("factor", [1, -1])
def test_a_factor_of_one_keeps_its_dimensions(factor):
    @wave.kernel
    def count(x: Memory[M, N], peaks: Memory[M]):
        scaled = wave.max(read(x), dim=N) * wave.Register[N, wave.f32](factor)
        wave.atomic_add(scaled, peaks)
        return wave.sum(scaled, dim=N)

    x, peaks = torch.arange(15.0).view(3, 5), torch.zeros(3)
    assert torch.equal(count(x, peaks), 5 * factor * x.amax(1)) and torch.equal(peaks, 5 * factor * x.amax(1))
