"""Approximated functions: their error against mpmath, and their special values against PyTorch."""

from __future__ import annotations

import math
import shutil
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import mpmath
import pytest
import torch

from wave_dsl.ir.dtypes import NAMES, DType, f32, f64
from wave_dsl.toolchain.compiler import run_compiler

Tensor = torch.Tensor
Results = dict[tuple[str, DType, str], Tensor]

MAX_ULPS = 4
COUNT = 512

EXACT: dict[str, Callable[..., Any]] = {
    "exp": mpmath.exp,
    "exp2": lambda x: 2**x,
    "log": mpmath.log,
    "log2": lambda x: mpmath.log(x, 2),
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "tanh": mpmath.tanh,
    "erf": mpmath.erf,
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "sin": mpmath.sin,
    "cos": mpmath.cos,
    "expm1": mpmath.expm1,
    "log1p": mpmath.log1p,
    "log10": mpmath.log10,
    **{name: getattr(mpmath, name) for name in ("sinh", "cosh", "tan", "asin", "acos", "atan", "atan2")},
    "pow": mpmath.power,
}
CASES = [pytest.param(name, dtype, id=f"{name}-{NAMES[dtype]}") for name in EXACT for dtype in (f32, f64)]

GPU_SETUPS = [("vulkan", 1), ("sim:gfx942", 2), ("sim:sm_80", 2)]
# Scalars, vectors, and a CPU that rounds every product because it has no FMA.
SETUPS = [("host", 1), ("host", 16), ("x86-64-v2", 4), *GPU_SETUPS]

# The f32 and the f64 that lie closest to a multiple of pi / 2.
HARDEST_ANGLE = {f32: 16367173 * 2.0**72, f64: 6381956970095103 * 2.0**797}


@cache
def ordinary_operands(name: str, dtype: DType) -> list[Tensor]:
    """Arguments of every size whose results are normal numbers, and more of them where digits cancel."""
    random, info = torch.Generator().manual_seed(0), torch.finfo(dtype)

    def between(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(COUNT, generator=random, dtype=f64)

    least, most = math.log(info.tiny) + 0.5, math.log(info.max) - 1e-4
    any_size, small = between(least, most).exp(), between(least + 1, 0).exp()
    near_one = 1 + between(-1, 1) * between(math.log(info.eps), 0).exp()
    if name == "pow":
        x = torch.cat([any_size, near_one, between(0.7, 0.72), between(1.4, 1.43), between(0, 10)]).to(dtype)
        y = torch.cat([between(least, most) for _ in range(5)]) / x.double().log()
        return [x, y.nan_to_num(posinf=1, neginf=1).mul(1 - 1e-6).to(dtype)]
    if name == "atan2":
        x = torch.cat([between(-20, 20).exp(), between(-2, 2), -between(least + 9, most - 9).exp()])
        slopes = torch.cat([between(-40, 40).exp(), between(-3, 3), -between(-8, 8).exp()])
        return [(x * slopes).to(dtype), x.to(dtype)]
    if name in ("log", "log2", "log10", "rsqrt"):
        parts = [any_size, near_one, between(0.5, 2), torch.tensor([info.tiny, info.max] * 8, dtype=f64)]
    elif name in ("exp", "exp2"):
        x = torch.cat([between(least, most), between(most - 1, most), between(least, least + 1)])
        parts = [x if name == "exp" else x / math.log(2), between(-2, 2), small, -small]
    elif name == "log1p":
        parts = [any_size, -small, between(-1, 2), near_one - 1, (1 - near_one).abs() - 1 + info.eps]
    elif name in ("expm1", "sinh", "cosh"):
        top = most if name == "expm1" else most + math.log(2)
        parts = [between(-top, top), between(top - 1, top), between(-2, 2), between(-20, 20), small, -small]
    elif name in ("asin", "acos"):
        parts = [between(-1, 1), between(0.45, 0.6), small, -small, 1 - (1 - near_one).abs()]
    elif name == "sigmoid":
        parts = [between(least, most), between(-20, 20), any_size, -small]
    elif name in ("sin", "cos", "tan"):
        zeros = between(0, 20).exp().round() * (math.pi / 2)
        hardest = torch.tensor([HARDEST_ANGLE[dtype], info.max, 2.0**23, 29 * math.pi / 2] * 4, dtype=f64)
        parts = [any_size, -any_size, between(-10, 10), between(-2e7, 2e7), zeros, hardest]
    else:
        parts = [any_size, -small, between(-1.5, 1.5), between(-7, 7), between(0, 21)]
    return [torch.cat(parts).to(dtype)]


def special_operands(name: str, dtype: DType) -> list[Tensor]:
    """Arguments whose results are exact, zero, infinite or NaN."""
    huge = torch.finfo(dtype).max
    values = [0.0, -0.0, math.inf, -math.inf, math.nan]
    if name == "pow":
        x = torch.tensor([*values, 1, -1, 4, -4, 0.25, -0.25], dtype=dtype)
        y = torch.tensor([*values, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 2001, huge, -huge], dtype=dtype)
        whole = torch.cartesian_prod(torch.arange(-16.0, 16.0), torch.arange(1.0, 6.0)).to(dtype)
        return list(torch.cat([torch.cartesian_prod(x, y), whole]).T)
    if name == "atan2":
        return list(torch.cartesian_prod(*[torch.tensor([*values, 1, -1, 1], dtype=dtype)] * 2).T)
    if name in ("log", "log2", "rsqrt"):
        values += [1, -1, -huge] + ([] if name == "log" else [4, 0.25, 2.0**100, 2.0**-126])
    elif name == "log10":
        values += [-1, *(10.0**n for n in range(10))]
    elif name == "log1p":
        values += [-1, -2, -huge]
    elif name in ("asin", "acos"):
        values += [1, -1, 1.001, -2, huge]
    elif name == "atan":
        values += [1, -1, huge, -huge]
    elif name not in ("sin", "cos", "tan"):
        values += [2000, -2000, huge, -huge] + ([1, -1, 127, -126] if name == "exp2" else [])
    return [torch.tensor(values + [0] * (16 - len(values)), dtype=dtype)]


@cache
def exact_results(name: str, dtype: DType) -> list[Any]:
    with mpmath.workprec(100):
        rows = zip(*(x.tolist() for x in ordinary_operands(name, dtype)))
        return [EXACT[name](*map(mpmath.mpf, row)) for row in rows]


def ulps(actual: float, exact: Any, dtype: DType) -> float:
    if math.isnan(actual):
        return math.inf
    unit = mpmath.ldexp(torch.finfo(dtype).eps, mpmath.frexp(exact)[1] - 1)
    return float(abs(actual - exact) / unit)


def all_cases() -> dict[tuple[str, DType, str], Any]:
    return {
        (name, dtype, kind): (name, operands(name, dtype))
        for name in EXACT
        for dtype in (f32, f64)
        for kind, operands in (("ordinary", ordinary_operands), ("special", special_operands))
    }


def special_f32_cases() -> dict[str, Any]:
    return {name: (name, special_operands(name, f32)) for name in EXACT}


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: f"{setup[0]}-{setup[1]}")
def setup(request: pytest.FixtureRequest) -> tuple[str, int]:
    return request.param


@pytest.fixture(scope="module")
def results(setup: tuple[str, int], run: Any) -> Results:
    return run(all_cases(), *setup)


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_error_is_within_a_few_ulps(results: Results, name: str, dtype: DType) -> None:
    actual, expected = results[name, dtype, "ordinary"].tolist(), exact_results(name, dtype)
    errors = [ulps(a, exact, dtype) for a, exact in zip(actual, expected)]
    worst = errors.index(max(errors))
    assert errors[worst] <= MAX_ULPS, [x[worst].item() for x in ordinary_operands(name, dtype)]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_special_values_are_exact(results: Results, name: str, dtype: DType) -> None:
    actual, expected = results[name, dtype, "special"], getattr(torch, name)(*special_operands(name, dtype))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.compiled
@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64-v4", "generic"])
def test_compiles_for_other_cpus_without_library_calls(batch: Any, cpu: str) -> None:
    cases = {key: case for key, case in all_cases().items() if "special" in key}
    assembly = batch(cases, 16).assembly(cpu)
    assert "\tcall" not in assembly and "\tbl\t" not in assembly


@pytest.mark.compiled
@pytest.mark.parametrize("target", ["rocm:gfx90a", "rocm:gfx950", "rocm:gfx1201", "cuda:sm_80"])
def test_f32_functions_use_no_f64_on_a_gpu(gpu_batch: Any, target: str) -> None:
    assert "f64" not in gpu_batch(special_f32_cases(), 2, target).assembly()


def test_f32_functions_need_no_64_bits_on_vulkan(gpu_batch: Any, narrow_vulkan: Any) -> None:
    assembly = gpu_batch(special_f32_cases(), 1, narrow_vulkan).assembly()
    assert "Float64" not in assembly and "Int64" not in assembly


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="needs spirv-val, from SPIRV-Tools")
def test_spirv_is_valid(gpu_batch: Any, tmp_path: Path) -> None:
    kernel = gpu_batch(all_cases(), 1, "vulkan")
    run_compiler(kernel.mlir(), kernel.target, f"--iree-hal-dump-executable-binaries-to={tmp_path}")
    subprocess.run(["spirv-val", "--target-env", "vulkan1.3", *tmp_path.glob("*.spv")], check=True)
