"""What a user can say about a kernel, beyond its function."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..errors import WaveError
from ..ir.layout import Dim
from ..schedule.constraints import Choices, Constraint, checked_constraints, checked_subs
from ..targets.names import check_name, real_name
from ..targets.target import Target
from ..tracing.symbols import spelled_dims
from .arguments import CheckedCall
from .environment import getenv


def _checked_target(name: object) -> object:
    if name is not None:
        check_name(name)
    return name


def _checked_flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise WaveError(f"reciprocal_division cannot be {value!r}", "Pass True or False.")
    return value


_CHECKS: dict[str, Any] = {
    "constraints": checked_constraints,
    "subs": checked_subs,
    "target": _checked_target,
    "dynamic": spelled_dims,
    "static": lambda dims: None if dims is None else spelled_dims(dims),
    "reciprocal_division": _checked_flag,
}


class Tuned(NamedTuple):
    choices: Choices
    story: str
    """How the search went, for `explain`."""


@dataclass(frozen=True)
class Options:
    constraints: tuple[Constraint, ...] = ()
    subs: Mapping[str, int] = field(default_factory=dict)
    target: str | None = None
    dynamic: tuple[Dim, ...] = ()
    static: tuple[Dim, ...] | None = None
    """None leaves it to the order of the calls which sizes are compiled for."""
    reciprocal_division: bool = False
    tuned: Mapping[Hashable, Tuned] = field(default_factory=dict)
    """By a version's key and its target's name."""

    def changed(self, given: Mapping[str, Any]) -> Options:
        """New `subs` join the old ones. Every other option is replaced. Tuning was for the old tiles."""
        if unknown := given.keys() - _CHECKS.keys():
            raise WaveError(
                f"a kernel has no option `{min(unknown)}`", f"The options are {', '.join(_CHECKS)}."
            )
        checked = {name: _CHECKS[name](value) for name, value in given.items()}
        checked["subs"] = {**self.subs, **checked.get("subs", {})}
        new = replace(self, tuned={} if given.keys() & {"constraints", "subs"} else self.tuned, **checked)
        if both := set(new.dynamic) & set(new.static or ()):
            raise WaveError(f"{min(both)} is both dynamic and static", "Name it in one of the two.")
        return new

    def tuning_for(self, call: CheckedCall, target: Target) -> Tuned | None:
        """A simulator takes the tuning of the chip that it simulates."""
        return self.tuned.get((call.version_key, real_name(target)))

    def target_name(self) -> str | None:
        return self.target or (os.fsdecode(name) if (name := getenv(b"WAVE_TARGET")) else None)
