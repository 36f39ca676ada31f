"""Prints each function's worst error in units in the last place, on each target, as the docs' table."""

import math
import operator
import sys
from functools import cache

import mpmath
import torch

import wave_dsl as wave
from wave_dsl import Memory, f32, f64
from wave_dsl.targets.detection import device_for

(N,) = wave.symbols("N")
TARGETS = ["cpu", "cpu:x86-64-v2", "vulkan", "sim:gfx942", "sim:sm_80"]
POINTS = {f32: 1 << 21, f64: 1 << 14}
POINTS_IN_THE_SIMULATOR = 1 << 14
EXACT = {
    "exp": mpmath.exp,
    "exp2": lambda x: 2**x,
    "log": mpmath.log,
    "log2": lambda x: mpmath.log(x, 2),
    "sqrt": mpmath.sqrt,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "reciprocal": lambda x: 1 / x,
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


@wave.kernel(dynamic=[N])
def apply(name: wave.constexpr, x: Memory[N], y: Memory[N] = None):
    function = operator.pow if name == "pow" else getattr(wave, name)
    return function(*(wave.read(operand) for operand in (x, y) if operand is not None))


def operands(name: str, dtype: torch.dtype) -> list[torch.Tensor]:
    """Any exponent; the range of `exp`; small numbers; near 1; and near the zeros of `sin` and `cos`."""
    random, info, count = torch.Generator().manual_seed(0), torch.finfo(dtype), POINTS[dtype]

    def between(low: float, high: float) -> torch.Tensor:
        return low + (high - low) * torch.rand(count, generator=random, dtype=f64)

    most, sign = math.log(info.max), between(-1, 1).sign()
    kinds = [
        sign * between(-most, most).exp(),
        between(-most, most) / (math.log(2) if name == "exp2" else 1),
        between(-4, 4),
        1 + sign * between(math.log(info.eps), 0).exp(),
        between(0, 20).exp().round() * (math.pi / 2),
    ]
    x = torch.stack(kinds)[torch.arange(count) % len(kinds), torch.arange(count)].to(dtype)
    found = [x.abs(), (between(-most, most) / x.abs().log()).to(dtype)] if name == "pow" else [x]
    if name == "atan2":
        found.append((x * between(-3, 3)).to(dtype))
    # A Vulkan driver may flush a subnormal.
    sizes = torch.stack([*found, getattr(torch, name)(*found)]).abs()
    return [x[((sizes >= 2 * info.tiny) & (sizes < info.max)).all(0)] for x in found]


@cache
def problem(name: str, dtype: torch.dtype) -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor]:
    """The operands, the results in f64, and what those lack as a fraction of themselves."""
    given = operands(name, dtype)
    if dtype == f32:
        return given, getattr(torch, name)(*(x.double() for x in given)), torch.zeros(len(given[0]))
    with mpmath.workprec(100):
        exact = [EXACT[name](*map(mpmath.mpf, row)) for row in zip(*(x.tolist() for x in given))]
        return given, *torch.tensor([(float(x), float(x / float(x) - 1)) for x in exact], dtype=f64).T


def worst_error(name: str, dtype: torch.dtype, target: str) -> float:
    part = slice(POINTS_IN_THE_SIMULATOR if target.startswith("sim:") else None)
    given, rounded, rest = problem(name, dtype)
    got = (
        apply.with_options(target=target)(name, *(x[part].to(device_for(target)) for x in given))
        .cpu()
        .double()
    )
    relative = (got - rounded[part]) / rounded[part] - rest[part]
    errors = relative * 2 * rounded[part].frexp().mantissa / torch.finfo(dtype).eps
    return errors.abs().nan_to_num(math.inf).max().item()


if __name__ == "__main__":
    print("| Target | Type |", " | ".join(f"`{name}`" for name in EXACT), "|")
    print("|---" * (2 + len(EXACT)) + "|")
    for dtype, spelled in [(f32, "f32"), (f64, "f64")]:
        for target in sys.argv[1:] or TARGETS:
            errors = (f"{worst_error(name, dtype, target):.1f}" for name in EXACT)
            print(f"| `{target}` | `{spelled}` |", " | ".join(errors), "|", flush=True)
