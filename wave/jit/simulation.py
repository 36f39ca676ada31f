"""Which simulator stands for a target."""

from __future__ import annotations

from ..errors import WaveError


def simulator_for(name: str | None) -> str:
    family, _, architecture = (name or "").partition(":")
    if family not in ("sim", "rocm", "cuda") or not architecture:
        found = f'the target is "{name}"' if name else "the kernel has no target"
        raise WaveError(
            f"simulate needs to know which GPU to simulate, but {found}",
            'Name one, as in kernel.with_options(target="sim:sm_80").simulate(...), or "sim:gfx942".',
        )
    return f"sim:{architecture}"
