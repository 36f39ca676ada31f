"""The host CPU, and the instruction sets that can be asked for by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch

from ..errors import WaveError
from . import dots
from .dots import DotInstruction
from .target import Target


class Assembly(NamedTuple):
    """The few instructions that MLIR cannot spell. `$0` is the operand."""

    read_float_mode: str
    write_float_mode: str
    ieee_mode: int
    """The float mode that rounds to nearest, traps nothing and keeps subnormals of every dtype."""
    flush_bits: int
    """What `torch.set_flush_denormal` adds to the float mode."""
    jump_to_fifth_argument: str


@dataclass(frozen=True, kw_only=True)
class CpuTarget(Target):
    vector_registers: int
    l1_bytes: int
    l2_bytes: int
    assembly: Assembly
    dots: tuple[DotInstruction, ...]
    lookups: Mapping[tuple[int, int], str] = field(hash=False)
    """By an element's bytes and a vector's width, the intrinsic that permutes one by another."""
    features: tuple[str, ...]
    """The architecture, then the extensions that the code may use."""
    missing: tuple[str, ...]
    """The features that this machine lacks to run the code. It can still compile it."""


class _InstructionSet(NamedTuple):
    architecture: str
    features: tuple[str, ...]
    """As `torch.cpu.get_capabilities` names them."""
    vector_bytes: int
    vector_registers: int
    dots: tuple[DotInstruction, ...]
    extras: tuple[str, ...] = ()
    """Features that the named model has, and that a host of its kind may lack."""


_AVX2 = ("avx2", "fma3", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512_f", "avx512_bw", "avx512_cd", "avx512_dq", "avx512_vl")

# By LLVM's names, the best of each architecture first.
_INSTRUCTION_SETS = {
    "x86-64-v4": _InstructionSet("x86_64", _AVX512, 64, 32, dots.AVX512),
    "znver4": _InstructionSet("x86_64", _AVX512, 64, 32, dots.AVX512, ("avx512_bf16", "avx512_vnni")),
    "x86-64-v3": _InstructionSet("x86_64", _AVX2, 32, 16, dots.AVX2),
    "x86-64-v2": _InstructionSet("x86_64", ("sse4_2", "popcnt"), 16, 16, dots.SSE),
    "neoverse-n1": _InstructionSet("aarch64", ("neon",), 16, 32, dots.NEON, ("dot",)),
}

# x86 moves its control register only through memory, and the 128 bytes below the stack pointer are taken.
_ASSEMBLY = {
    "x86_64": Assembly(
        "leaq -136(%rsp), %rsp; stmxcsr (%rsp); movl (%rsp), ${0:k}; leaq 136(%rsp), %rsp",
        "leaq -136(%rsp), %rsp; movl ${0:k}, (%rsp); ldmxcsr (%rsp); leaq 136(%rsp), %rsp",
        0x1F80,
        0x8040,
        "jmpq *%r8",
    ),
    # Under branch-target protection, a function's entry takes a jump only through x16 or x17.
    "aarch64": Assembly("mrs $0, fpcr", "msr fpcr, $0", 0, 1 << 24, "mov x16, x4; br x16"),
}

# From PyTorch's names for Arm's extensions to LLVM's.
_ARM_EXTENSIONS = {"dot": "dotprod", "fp16_arith": "fullfp16", "atomics": "lse"}

_LOOKUPS = {
    64: {
        (4, 16): "x86.avx512.permvar.si.512",
        (2, 32): "x86.avx512.permvar.hi.512",
        (2, 16): "x86.avx512.permvar.hi.256",
    },
    32: {(4, 8): "x86.avx2.permd"},
}

_USUAL_L1_BYTES, _USUAL_L2_BYTES = 32 << 10, 512 << 10  # for a machine that does not report its caches
_MOST_L2_BYTES = 2 << 20  # some machines report a cache that a whole cluster of cores shares

_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-loop-unrolling",
    "--verify=false",  # the input is still verified; again after each pass takes a fifth longer
)


@cache
def cpu_target(model: str | None) -> CpuTarget:
    """`model` is what follows `cpu:`, or None for the host."""
    host: Mapping[str, Any] = torch.cpu.get_capabilities()
    if model is None:
        best_first = _INSTRUCTION_SETS.values()
        isa = next((x for x in best_first if not missing_features(x.architecture, *x.features)), None)
        if isa is None:
            raise WaveError(
                "Wave does not compile for this CPU: it needs SSE4.2 or NEON", 'Use target="interpret".'
            )
        features = tuple(name for name, value in host.items() if value is True)
        flags = _host_flags(isa.architecture, features)
    elif model in _INSTRUCTION_SETS:
        isa = _INSTRUCTION_SETS[model]
        features = isa.features + isa.extras
        flags = _model_flags(isa.architecture, model)
    else:
        known = ", ".join(f"cpu:{name}" for name in _INSTRUCTION_SETS)
        raise WaveError(f"unknown CPU `{model}`", f'Use "cpu" for this machine, or one of {known}.')
    return CpuTarget(
        name="cpu" if model is None else f"cpu:{model}",
        compiler_flags=(*_FLAGS, *flags),
        location_flags=(),
        reads_host_memory=True,
        vector_bytes=isa.vector_bytes,
        vector_registers=isa.vector_registers,
        l1_bytes=host.get("l1d_cache_size") or _USUAL_L1_BYTES,
        l2_bytes=min(host.get("l2_cache_size") or _USUAL_L2_BYTES, _MOST_L2_BYTES),
        assembly=_ASSEMBLY[isa.architecture],
        dots=tuple(dot for dot in isa.dots if dot.feature in features),
        lookups=_LOOKUPS.get(isa.vector_bytes, {}),
        features=(isa.architecture, *features),
        missing=missing_features(isa.architecture, *features),
    )


def _model_flags(architecture: str, model: str) -> list[str]:
    return [
        f"--iree-llvmcpu-target-cpu={model}",
        f"--iree-llvmcpu-target-triple={architecture}-unknown-unknown-eabi-elf",
    ]


def _host_flags(architecture: str, features: Sequence[str]) -> list[str]:
    """LLVM takes an Arm core's extensions from its name, so one that it cannot name would have none."""
    if architecture != "aarch64":
        return ["--iree-llvmcpu-target-cpu=host"]
    extensions = ["neon", *(name for feature, name in _ARM_EXTENSIONS.items() if feature in features)]
    enabled = ",".join(f"+{name}" for name in extensions)
    return [*_model_flags(architecture, "generic"), f"--iree-llvmcpu-target-cpu-features={enabled}"]


def missing_features(architecture: str, *features: str) -> tuple[str, ...]:
    """The features that this machine lacks, or just the architecture if it has another."""
    host: Mapping[str, Any] = torch.cpu.get_capabilities()
    if host["architecture"].replace("arm64", "aarch64") != architecture:
        return (architecture,)
    return tuple(feature for feature in features if not host.get(feature))
