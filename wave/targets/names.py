"""From the name that a user gives to a target."""

from __future__ import annotations

from ..errors import WaveError
from .cpu import cpu_target
from .target import Target

INTERPRET = "interpret"


def find_target(name: object) -> Target | None:
    """None stands for the interpreter."""
    if name == INTERPRET:
        return None
    family, separator, model = str(name).partition(":")
    if family != "cpu":
        raise WaveError(
            f"unknown target {name!r}",
            f'Set target= or WAVE_TARGET to "cpu", a named CPU such as "cpu:x86-64-v3", or "{INTERPRET}".',
        )
    return cpu_target(model if separator else None)
