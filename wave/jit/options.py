"""What a user can say about a kernel, beyond its function."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import WaveError
from ..ir.layout import Dim
from ..schedule.constraints import Constraint, checked_constraints, checked_subs
from ..targets.names import find_target
from ..tracing.symbols import as_dims


def _checked_target(name: object) -> object:
    if name is not None:
        find_target(name)
    return name


_CHECKS: dict[str, Any] = {
    "constraints": checked_constraints,
    "subs": checked_subs,
    "target": _checked_target,
    "dynamic": as_dims,
}


@dataclass(frozen=True)
class Options:
    constraints: tuple[Constraint, ...] = ()
    subs: Mapping[str, int] = field(default_factory=dict)
    target: str | None = None
    dynamic: tuple[Dim, ...] = ()

    def changed(self, given: Mapping[str, Any]) -> Options:
        """New `subs` join the old ones. Every other option is replaced."""
        for name in given.keys() - _CHECKS.keys():
            raise WaveError(f"a kernel has no option `{name}`", f"The options are {', '.join(_CHECKS)}.")
        checked = {name: _CHECKS[name](value) for name, value in given.items()}
        checked["subs"] = {**self.subs, **checked.get("subs", {})}
        return replace(self, **checked)

    def target_name(self) -> str:
        return self.target or os.environ.get("WAVE_TARGET") or "cpu"
