"""Products of narrow elements use a CPU's dot-product instructions, and keep their values."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, bf16, f32, i8, i16, u8
from wave_dsl.backends.cpu.ops import Dot
from wave_dsl.targets.cpu import cpu_target

M, N, K = wave.symbols("M N K")
MODELS = ["znver4", "x86-64-v4", "x86-64-v3", "x86-64-v2", "neoverse-n1"]


@wave.kernel
def matmul(a: Memory[M, K], b: Memory[K, N]):
    return wave.mma(wave.read(a), wave.read(b), dim=K)


def on(model, kernel=matmul, **options):
    if missing := cpu_target(model).missing:
        pytest.skip(f"this CPU lacks {', '.join(missing)}")
    return kernel.with_options(target=f"cpu:{model}", **options)


def sample(dtype, *shape):
    """Integers, so that every sum is exact. In floats, NaN lies just past the end of each row."""
    if dtype.is_floating_point:
        padded = torch.full((*shape[:-1], shape[-1] + 1), torch.nan, dtype=dtype)
        return padded[..., :-1].copy_(torch.randint(-8, 9, shape))
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype)


def product(a, b):
    return a.float() @ b.float() if a.is_floating_point() else (a.long() @ b.long()).int()


@pytest.mark.parametrize(
    "model,first,second",
    [
        *((model, i8, i8) for model in MODELS),
        ("znver4", bf16, bf16),
        ("znver4", u8, u8),
        ("znver4", i8, u8),
        ("znver4", i16, i16),
        ("x86-64-v3", u8, i8),
        ("x86-64-v3", i16, i16),
    ],
    ids=str,
)
def test_a_ragged_product_is_exact(model, first, second, stages, find):
    kernel, a, b = on(model), sample(first, 19, 67), sample(second, 67, 83)
    assert find(stages(kernel, a, b)["expand"], Dot)
    assert torch.equal(kernel(a, b), product(a, b))


def test_bytes_change_their_sign_where_one_factor_may_have_no_vectors():
    kernel = on("znver4", constraints=[wave.HardwareConstraint(vector_shapes={M: 1, K: 1})])
    a, b = sample(i8, 3, 12), sample(i8, 12, 21)
    assert torch.equal(kernel(a, b), product(a, b))


@pytest.mark.parametrize("model,dtype", [("znver4", bf16), ("znver4", i8), ("x86-64-v3", i8)], ids=str)
def test_rows_meet_rows_at_any_depth(model, dtype, stages, find):
    kernel = on(model, dynamic=[K])
    for depth in (130, 129, 131, 17, 1027):
        a, b = sample(dtype, 2, depth), sample(dtype, 21, depth).T
        assert find(stages(kernel, a, b)["expand"], Dot)
        assert torch.equal(kernel(a, b), product(a, b))


@pytest.mark.parametrize("model,dtype", [("znver4", bf16), ("znver4", i8), ("x86-64-v3", i8)], ids=str)
def test_bounds_and_steps_may_cut_through_a_word(model, dtype, stages, find):
    @wave.kernel
    def causal(a: Memory[M, K], b: Memory[K, N]):
        zero = Register[M, N, f32 if dtype == bf16 else wave.i32](0)

        @wave.reduction(K, init_args=[zero], start=1, stop=wave.index(M) + 3, step=7)
        def total(acc):
            return wave.mma(wave.read(a), wave.read(b), acc)

        return total

    kernel, a, b = on(model, causal), sample(dtype, 20, 33), sample(dtype, 33, 40)
    assert find(stages(kernel, a, b)["expand"], Dot)
    assert torch.equal(kernel(a, b), product(a.tril(2)[:, 1:], b[1:]))


@pytest.mark.parametrize(
    "model,dtype,instruction",
    [
        ("znver4", bf16, "vdpbf16ps"),
        ("znver4", i8, "vpdpbusd"),
        ("x86-64-v3", i8, "vpmaddwd"),
        ("neoverse-n1", i8, "sdot"),
    ],
    ids=str,
)
def test_the_machine_code_has_the_instruction(model, dtype, instruction):
    a = sample(dtype, 64, 64)
    assert instruction in matmul.with_options(target=f"cpu:{model}").compile(a, a).asm
