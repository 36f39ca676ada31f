"""`sm_90a`: NVIDIA's Hopper, with the instructions that no later chip has."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from . import matrix
from .cuda import cuda_target
from .gpu import GpuTarget

HOPPER = "sm_90a"
CUDA_FOR_HOPPER = 12070  # 12.7: an older driver cannot load this target's version of PTX


@cache
def hopper_target() -> GpuTarget:
    target = replace(
        cuda_target("sm_90"),
        name=f"cuda:{HOPPER}",
        architecture=HOPPER,
        compiler_flags=(),
        matrix_instructions=matrix.ADA,
        has_warpgroups=True,
        has_tensor_maps=True,
    )
    return target.described_in_module("+ptx86")  # the first version in which TMA can load with no cluster
