"""Finds the memories to which atomics may send many more values than they have elements."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from ..ir.core import Buffer, Program, union
from ..ir.dtypes import computed_in
from ..ir.layout import Dim
from ..ops.atomics import commute
from ..ops.indexed import atomic_of
from .sites import Site, sites


class Crowd(NamedTuple):
    """All of a kernel's accesses to one memory. They are atomics, which may come in any order."""

    buffer: Buffer
    function: str
    sites: list[Site]

    @property
    def may_regroup(self) -> bool:
        """Whether the values may be joined elsewhere first. Part of a sum of 16-bit floats could overflow."""
        dtype = self.buffer.dtype
        return not (self.function == "add" and dtype.is_floating_point and computed_in(dtype) != dtype)

    def bins(self, size_of: Callable[[Dim], Any]) -> Any:
        return math.prod(map(size_of, self.buffer.dims))

    def updates(self, size_of: Callable[[Dim], Any]) -> Any:
        """Without what a loop's bounds or a mask leave out."""
        trips = ([dim for dim, step in x.steps.items() if step == 1] for x in self.sites)
        return sum(math.prod(map(size_of, union(x.space, more))) for x, more in zip(self.sites, trips))


def crowds(program: Program) -> list[Crowd]:
    accesses = defaultdict[Buffer, list[Site]](list)
    for site in sites(program.body):
        if buffer := site.op.reads or site.op.writes:
            accesses[buffer].append(site)
    return [
        Crowd(buffer, atomic_of(own[0].op) or "", own)
        for buffer, own in accesses.items()
        if commute([atomic_of(site.op) for site in own])
    ]
