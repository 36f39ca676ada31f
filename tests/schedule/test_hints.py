"""`axis`, `mma_type` and `elements_per_thread` shape the schedule, and leave the results alone."""

import enum

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read

M, N, K, WIDTH = wave.symbols("M N K WIDTH")
MMAType = enum.Enum("MMAType", ["F32_16x16x16_F16"])


@wave.kernel
def product(a: Memory[M, K], b: Memory[N, K]):
    return wave.mma(read(a), read(b), dim=K)


@wave.kernel
def copy(x: Memory[M, N], out: Memory[M, N], reading: wave.constexpr, writing: wave.constexpr):
    wave.write(read(x, elements_per_thread=reading), out, elements_per_thread=writing)


def on_axes(kernel, target, first, second):
    constraints = [wave.WorkgroupConstraint(first, 64, 0), wave.WorkgroupConstraint(second, 64, 1)]
    return kernel.with_options(target=target, constraints=constraints)


@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"])
@pytest.mark.parametrize("first,second", [(M, N), (N, M)], ids=str)
def test_axis_0_varies_fastest(target, first, second, stages):
    kernel, x, out = on_axes(copy, target, first, second), torch.randn(130, 70), torch.empty(130, 70)
    grid = stages(kernel, x, out, None, None)["schedule"].grid
    assert [spread.dim for spread in grid] == [second.name, first.name]
    kernel(x, out, None, None)
    assert torch.equal(out, x)


@pytest.mark.parametrize("first,second", [(M, N), (N, M)], ids=str)
def test_a_products_workgroups_go_along_axis_0(first, second, stages):
    square = torch.empty(1024, 1024).half()
    order = stages(on_axes(product, "cuda:sm_80", first, second), square, square)["schedule"].order
    assert order.tiles(1, {"M": 16, "N": 16}) == {first.name: 1, second.name: 0}


@pytest.mark.parametrize(
    "target,mma_type,used",
    [
        ("rocm:gfx942", None, "mfma 32x32x8"),
        ("rocm:gfx942", "16x16x16", "mfma 16x16x16"),
        ("rocm:gfx942", MMAType.F32_16x16x16_F16, "mfma 16x16x16"),
        ("rocm:gfx950", "F32_16x16x16_F16", "mfma 16x16x32"),
        ("cuda:sm_80", "F32_32x32x8_F16", "mma.sync 16x8x16"),
        ("cpu:x86-64-v3", "F32_32x32x8_F16", "multiply-adds"),
    ],
)
def test_mma_type_is_used_where_the_chip_has_it(target, mma_type, used):
    kernel = product.with_options(target=target, constraints=[wave.HardwareConstraint(mma_type=mma_type)])
    assert f"by {used}" in str(kernel.explain(*torch.empty(2, 2048, 2048).half()))


def test_a_chosen_instruction_gives_the_right_product():
    a, b = torch.randint(-3, 4, (2, 130, 72)).half()
    constraints = [wave.HardwareConstraint(mma_type="16x16x16"), wave.WorkgroupConstraint(M, 128)]
    kernel = product.with_options(target="sim:gfx942", constraints=constraints)
    assert torch.equal(kernel(a, b), a.float() @ b.float().T)


@pytest.mark.parametrize(
    "reading,writing,bits", [(None, None, 128), (1, 2, 64), (WIDTH, None, 32), (64, 64, 128)]
)
def test_elements_per_thread_caps_a_gpus_vectors(reading, writing, bits):
    x, out = torch.randn(4, 1024), torch.empty(4, 1024)
    counts = copy.with_options(target="sim:gfx942", subs={WIDTH: 1}).simulate(x, out, reading, writing)
    assert [*counts.loads.widths] == [bits] and torch.equal(out, x)


@pytest.mark.parametrize("target", ["cpu", "interpret"])
@pytest.mark.parametrize("reading,writing", [("banana", None), (None, 0), (2.5, 4)])
def test_elements_per_thread_must_be_a_tile_size(target, reading, writing):
    out = torch.zeros(4, 8)
    with pytest.raises(wave.WaveError, match=r"elements_per_thread is .* no tile size"):
        copy.with_options(target=target)(torch.ones(4, 8), out, reading, writing)
    assert not out.any()
