"""A function of four bits becomes a lookup in a vector of its values."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, bf16, f32, i8, i32, read, u8
from wave_dsl.backends.cpu.ops import Lookup
from wave_dsl.targets.cpu import cpu_target

M, N = wave.symbols("M N")


@wave.kernel
def dequantize(q: Memory[M, N], scales: Memory[M], mask: wave.constexpr):
    return ((read(q) & mask).to(scales.dtype) - 8) * read(scales)


@pytest.fixture
def looks_up(stages, find):
    return lambda kernel, *args: bool(find(stages(kernel, *args)["lookups"], Lookup))


@pytest.mark.parametrize(
    "model,source,result,mask",
    [
        ("x86-64-v3", u8, f32, 15),
        ("x86-64-v3", i32, f32, 13),
        ("x86-64-v4", i8, f32, 15),
        ("x86-64-v4", u8, bf16, 15),
    ],
    ids=str,
)
def test_the_higher_bits_do_not_reach_the_table(model, source, result, mask, looks_up):
    kernel = dequantize.with_options(target=f"cpu:{model}")
    q, scales = torch.arange(-450, 450).view(3, 300).to(source), torch.randn(3).to(result)
    assert looks_up(kernel, q, scales, mask)
    if missing := cpu_target(model).missing:
        pytest.skip(f"this CPU lacks {', '.join(missing)}")
    assert torch.equal(kernel(q, scales, mask), ((q & mask).to(result) - 8) * scales[:, None])


@pytest.mark.parametrize("model,mask", [("x86-64-v4", 31), ("x86-64-v4", -1), ("neoverse-n1", 15)])
def test_it_takes_four_bits_and_a_permutation(model, mask, looks_up):
    kernel = dequantize.with_options(target=f"cpu:{model}")
    assert not looks_up(kernel, torch.zeros(3, 300, dtype=i8), torch.ones(3), mask)


def test_a_scale_that_varies_along_the_vector_stays_out_of_the_table(looks_up):
    @wave.kernel(target="cpu:x86-64-v4")
    def by_column(q: Memory[M, N], scales: Memory[N]):
        return ((read(q) & 15).to(f32) - 8) * read(scales)

    assert not looks_up(by_column, torch.zeros(3, 300, dtype=u8), torch.ones(300))


@pytest.mark.parametrize("dtype", [f32, bf16])
def test_a_short_table_that_the_kernel_has_written_keeps_its_range_check(dtype):
    @wave.kernel(target="cpu")
    def pick(x: Memory[N], places: Memory[N]):
        table = wave.zeros((N,), x.dtype)
        wave.write(read(x), table)
        doubled = read(table) + read(table)
        return doubled, read(table, at={N: read(places)})

    x, places = torch.arange(1, 16).to(dtype), torch.arange(15, dtype=i32) * 2 - 3
    assert torch.equal(
        pick(x, places)[1], torch.where((places >= 0) & (places < 15), places + 1, 0).to(dtype)
    )


def test_a_short_table_of_floats_feeds_a_product_of_bytes():
    (K,) = wave.symbols("K")

    @wave.kernel(target="cpu")
    def product(x: Memory[M, N], codes: Memory[K, M], levels: Memory[M]):
        return wave.mma(read(x), read(levels, at={M: read(codes)}).to(i8), dim=M)

    x, codes, levels = torch.arange(9, dtype=i8).view(3, 3), torch.tensor([[2, 0, 2]]), torch.arange(3.0) - 4
    assert product(x, codes, levels).flatten().tolist() == (levels[codes[0]] @ x.float()).tolist()
