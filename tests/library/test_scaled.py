"""`scaled_mm` and `mxfp4_linear`. With whole factors and scales that are powers of two, sums are exact."""

import pytest
import torch
import torch.nn.functional as F
from casts import cast
from library_references import from_mxfp4
from torch.testing import assert_close

from wave_dsl import bf16, f8e4m3, f8e4m3fnuz, f8e5m2, f8e5m2fnuz, f16, f32, f64, kernels, u8

WHOLE = 1 << 20
COVERS = {"tensor": (WHOLE, WHOLE), "row": (1, WHOLE), "1x128": (1, 128), "128x128": (128, 128)}


def assert_same(got, want):
    assert got.dtype == want.dtype
    assert_close(got.double(), want.double(), rtol=0, atol=0, equal_nan=True)


def quantized(rows, depth, recipe, dtype):
    """A matrix, its scales, and the numbers that they stand for."""
    matrix, (height, length) = torch.randint(-4, 5, (rows, depth)).to(dtype), COVERS[recipe]
    shape = (1 if n == WHOLE else -(-size // n) for size, n in ((rows, height), (depth, length)))
    scales = 2.0 ** torch.randint(-2, 2, [*shape])
    return (
        matrix,
        scales,
        matrix.double() * scales[torch.arange(rows) // height][:, torch.arange(depth) // length],
    )


def check_scaled_mm(sizes, recipes, dtypes, out_dtype):
    m, n, k = sizes
    (a, scale_a, left), (b, scale_b, right) = map(quantized, (m, n), (k, k), recipes, dtypes)
    bias = torch.randint(-9, 9, [n]).to(bf16)
    got = kernels.scaled_mm(a, b.T, scale_a, scale_b.T, bias, out_dtype=out_dtype)
    assert_same(got, cast(left @ right.T + bias, out_dtype or dtypes[0]))


@pytest.mark.parametrize(
    ("sizes", "recipes", "out_dtype"),
    [
        ((9, 7, 300), ("tensor", "tensor"), None),
        ((9, 7, 300), ("row", "row"), bf16),
        ((9, 7, 300), ("row", "tensor"), f16),
        ((9, 260, 300), ("1x128", "128x128"), f32),
        ((130, 7, 256), ("128x128", "1x128"), f64),
        ((130, 140, 100), ("128x128", "128x128"), f32),
        ((1, 130, 129), ("1x128", "row"), f32),
        ((9, 1, 129), ("tensor", "1x128"), f32),
        ((0, 7, 300), ("1x128", "128x128"), f32),
        ((3, 7, 0), ("1x128", "row"), f32),
        ((3, 7, 0), ("tensor", "row"), f32),
    ],
    ids=str,
)
def test_each_kind_of_scale(sizes, recipes, out_dtype, target):
    check_scaled_mm(sizes, recipes, (f8e4m3, f8e5m2), out_dtype)


@pytest.mark.parametrize(
    ("where", "dtypes"),
    [("cpu", (f8e4m3, f8e4m3)), ("sim:sm_89", (f8e4m3, f8e5m2)), ("sim:gfx942", (f8e5m2fnuz, f8e4m3fnuz))],
)
def test_ragged_blocks_compiled(where, dtypes, run_on):
    run_on(where)
    check_scaled_mm((20, 136, 272), ("1x128", "128x128"), dtypes, f32)


def test_any_strides(target):
    (a, scale_a, left), (b, scale_b, right) = (quantized(n, 200, "1x128", f8e4m3) for n in (20, 10))
    got = kernels.scaled_mm(a[::2], b.T.contiguous(), scale_a[::2], scale_b.T.contiguous(), out_dtype=f64)
    assert_same(got, left[::2] @ right.T)


def test_the_arguments_mean_what_pytorchs_do(run_on):
    run_on("interpret")
    arguments = (
        torch.randn(16, 32).to(f8e4m3),
        torch.randn(48, 32).to(f8e4m3).T,
        *torch.rand(2),
        torch.randn(48),
    )
    assert_close(
        kernels.scaled_mm(*arguments, None, f32, True), torch._scaled_mm(*arguments, None, f32, True)
    )


@pytest.mark.parametrize(
    ("shape", "width", "dtype"),
    [((2, 9, 96), 37, f16), ((1024,), 30, bf16), ((3, 32), 1, f64), ((0, 64), 3, f32), ((2, 0), 3, f32)],
    ids=str,
)
def test_mxfp4_linear(shape, width, dtype, target):
    x, bias = torch.randint(-4, 5, shape).to(dtype), torch.randint(-9, 9, [width]).to(dtype)
    weight = torch.randint(256, (width, shape[-1] // 2), dtype=u8)
    scales = torch.randint(124, 129, (width, shape[-1] // 32), dtype=u8)
    got = kernels.mxfp4_linear(
        x, weight.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu), bias
    )
    assert_same(got, F.linear(x.double(), from_mxfp4(weight, scales), bias.double()).to(dtype))


@pytest.mark.also_on("cpu", "sim:sm_80")
def test_mxfp4_with_every_weight_and_scale(target):
    """All but the scales that make a weight subnormal or infinite."""
    scales = torch.tensor([*range(2, 253), 255], dtype=u8)[:, None]
    weight = (torch.arange(16) * 17 + 16).to(u8).expand(len(scales), 16)
    got = kernels.mxfp4_linear(torch.eye(32, dtype=bf16), weight, scales)
    assert_same(got, from_mxfp4(weight, scales).T.to(bf16))


def test_mxfp4s_least_scale_is_not_zero(run_on):
    run_on("interpret")
    weight, scales = torch.full((1, 16), 0x22, dtype=u8), torch.zeros(1, 1, dtype=u8)
    assert kernels.mxfp4_linear(torch.ones(32), weight, scales) == 32 * 2.0**-127
