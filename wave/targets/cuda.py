"""NVIDIA's GPUs."""

from __future__ import annotations

import re
from functools import cache

from ..errors import WaveError
from . import matrix
from .gpu import GpuTarget

# Those that IREE compiles for, with the KiB of shared memory that a workgroup may have.
ARCHITECTURES = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_120": 99}
_LEAST_SHARED_KIB = min(ARCHITECTURES.values())


@cache
def cuda_target(architecture: str) -> GpuTarget:
    match = re.fullmatch(r"sm_(\d{2,3})", architecture)
    if match is None or int(match[1]) < 80:
        raise WaveError(
            f"unknown or unsupported NVIDIA architecture `{architecture}`", "Choose sm_80 or later."
        )
    # A driver compiles the PTX of an older architecture for its own.
    compiled = architecture if architecture in ARCHITECTURES else "sm_80"
    return GpuTarget(
        name=f"cuda:{architecture}",
        family="cuda",
        architecture=compiled,
        compiler_flags=("--iree-hal-target-device=cuda", f"--iree-cuda-target={compiled}"),
        vector_bytes=16,
        threads_per_wave=32,
        shared_bytes=ARCHITECTURES.get(architecture, _LEAST_SHARED_KIB) << 10,
        most_threads=1024,
        most_workgroups=(1 << 31) - 1,
        matrix_instructions=matrix.AMPERE,
    )
