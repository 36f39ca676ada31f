"""AMD's GPUs."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from ..errors import WaveError
from . import matrix
from .gpu import Banks, GpuTarget

_BANKS = Banks(128, (*range(4), *range(20, 24)))
_WIDE_BANKS = Banks(256, (*range(4), *range(12, 16), *range(20, 28)))


class _Architecture(NamedTuple):
    lanes: int
    shared_kib: int
    banks: Banks
    processors: int
    """The compute units of the architecture's largest chip."""
    chiplets: int
    instructions: tuple[matrix.MatrixInstruction, ...]
    maximum_drops_nan: bool
    is_known_to_iree: bool = True


_RDNA3 = _Architecture(32, 64, _BANKS, 96, 1, matrix.RDNA3, maximum_drops_nan=True)
_RDNA4 = _Architecture(32, 64, Banks(128), 64, 1, matrix.RDNA4, maximum_drops_nan=False)

ARCHITECTURES = {
    "gfx90a": _Architecture(64, 64, _BANKS, 110, 1, matrix.CDNA2, maximum_drops_nan=True),
    "gfx942": _Architecture(64, 64, _BANKS, 304, 8, matrix.CDNA3, maximum_drops_nan=True),
    "gfx950": _Architecture(64, 160, _WIDE_BANKS, 256, 8, matrix.CDNA4, maximum_drops_nan=False),
    "gfx1100": _RDNA3,
    "gfx1101": _RDNA3._replace(processors=60),
    "gfx1102": _RDNA3._replace(processors=32, is_known_to_iree=False),
    "gfx1103": _RDNA3._replace(processors=12),
    # RDNA 3.5 has the matrix instructions of RDNA 3.
    "gfx1150": _RDNA3._replace(processors=16),
    "gfx1151": _RDNA3._replace(processors=40),
    "gfx1200": _RDNA4._replace(processors=32),
    "gfx1201": _RDNA4,
}


@cache
def rocm_target(architecture: str) -> GpuTarget:
    if architecture not in ARCHITECTURES:
        raise WaveError(
            f"unknown AMD architecture `{architecture}`", f"Choose one of {', '.join(ARCHITECTURES)}."
        )
    chip = ARCHITECTURES[architecture]
    flags = ("--iree-hal-target-device=hip", f"--iree-rocm-target={architecture}")
    target = GpuTarget(
        name=f"rocm:{architecture}",
        family="rocm",
        architecture=architecture,
        compiler_flags=flags if chip.is_known_to_iree else (),
        location_flags=("--iree-rocm-emit-debug-info",),
        vector_bytes=16,
        threads_per_wave=chip.lanes,
        shared_bytes=chip.shared_kib << 10,
        most_threads=1024,
        most_workgroups=(1 << 22) - 1,  # HIP counts a launch's threads in 32 bits
        matrix_instructions=chip.instructions,
        banks=chip.banks,
        maximum_drops_nan=chip.maximum_drops_nan,
        delays_shared_reads=True,
        registers=256,
        processors=chip.processors,
        chiplets=chip.chiplets,
    )
    return target if chip.is_known_to_iree else target.described_in_module()
