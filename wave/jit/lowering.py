"""Keeps what lowering gives in the disk cache, so that a new process only traces."""

from __future__ import annotations

import hashlib
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..ir.core import Buffer, Op, Program
from ..ir.launch import Interface
from ..ir.layout import Dim
from ..ir.shapes import Shapes
from ..ops.indexed import Scatter
from ..ops.memory import Write
from ..pipeline import Lowered
from ..schedule.constraints import Choices, Requests
from ..targets.target import Target
from ..toolchain.cache import cached
from .constexprs import float_bits

# At import, since an upgrade may replace the files while this code is still running.
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py")))))


class Lowering(NamedTuple):
    """What `lower` takes beside the shapes."""

    trace: Program
    requests: Requests
    staging: Mapping[Buffer, bool]
    target: Target
    reciprocal_division: bool

    def with_choices(self, choices: Choices) -> Lowering:
        return self._replace(requests=replace(self.requests, choices=choices))


class Emitted(NamedTuple):
    """The part of the lowered launches that running them takes. `Compilation` explains the fields."""

    modules: Sequence[tuple[str, Interface]]
    partials: Sequence[Buffer]
    more_sizes: Mapping[Dim, int]
    filled: frozenset[Buffer]


def emitted(lowering: Lowering, shapes: Shapes, lower: Callable[[], Sequence[Lowered]]) -> Emitted:
    """`lower` is called only if the cache has nothing."""

    def make() -> bytes:
        launches = lower()
        modules = [(launch.mlir, launch.interface) for launch in launches]
        partials = [buffer for launch in launches for buffer in launch.partials]
        filled = _filled(lowering.trace, launches)
        return pickle.dumps(Emitted(modules, partials, launches[-1].shapes.sizes, filled))

    # A CPU's schedule counts the cores.
    key = _SOURCE.hexdigest(), str(torch.__version__), os.cpu_count(), lowering, shapes
    found: Emitted = pickle.loads(cached(_spelled(key), make))
    return found


def _filled(trace: Program, launches: Sequence[Lowered]) -> frozenset[Buffer]:
    """The buffers that are written in order. Passes make some more, and find no need for others."""
    programs = [trace, *(stage for x in launches if isinstance(stage := x.stages.get("fission"), Program))]
    ops = (op for program in programs for op in program.body.walk())
    written = frozenset().union(*(launch.interface.written for launch in launches))
    return written & {op.buffer for op in ops if isinstance(op, Write) and not isinstance(op, Scatter)}


def _spelled(value: object) -> str:
    """Text that is the same in every process. Each op has one line, and then stands as that line's number."""
    numbers: dict[Op, int] = {}
    lines: list[str] = []

    def listed(x: object, parts: Any) -> str:
        return f"{type(x).__name__}({','.join(map(spell, parts))})"

    def spell(x: Any) -> str:
        if x is None or isinstance(x, str | Integral | torch.dtype | Enum):
            return repr(x)
        if isinstance(x, tuple | list):
            return listed(x, x)
        if isinstance(x, Op):
            if x not in numbers:
                lines.append(listed(x, vars(x).values()))
                numbers[x] = len(lines)
            return f"%{numbers[x]}"
        if isinstance(x, float):
            return repr(float_bits(x))
        if isinstance(x, bytes):
            return hashlib.sha256(x).hexdigest()
        if isinstance(x, Mapping):
            return listed(x, x.items())
        if isinstance(x, set | frozenset):
            return listed(x, sorted(map(spell, x)))
        assert is_dataclass(x), f"a {type(x).__name__} has no spelling"
        return listed(x, (getattr(x, field.name) for field in fields(x)))

    return "\n".join([spell(value), *lines])
