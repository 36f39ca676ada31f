"""Which simulator stands for a target, and which GPU for a simulator."""

from __future__ import annotations

from ..errors import WaveError
from ..targets.gpu import GpuTarget
from ..targets.target import Target


def simulator_for(name: str | None) -> str:
    family, _, architecture = (name or "").partition(":")
    if family not in ("sim", "rocm", "cuda") or not architecture:
        found = f'the target is "{name}"' if name else "the kernel has no target"
        raise WaveError(
            f"simulate needs to know which GPU to simulate, but {found}",
            'Name one, as in kernel.with_options(target="sim:sm_80").simulate(...), or "sim:gfx942".',
        )
    return f"sim:{architecture}"


def real_name(target: Target) -> str:
    """The name under which a schedule was tuned, since a simulator is never timed."""
    if isinstance(target, GpuTarget) and target.simulated:
        return target.name.replace("sim", target.family, 1)
    return target.name
