"""What a simulated call did, as users see it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class _Accesses:
    """An instruction is one wave's, however many of its lanes take part."""

    widths: Mapping[int, int] = field(default_factory=dict)
    """The number of instructions by the bits that each lane asks for."""

    @property
    def instructions(self) -> int:
        return sum(self.widths.values())

    def __add__(self, other: Self) -> Self:
        widths = dict(sorted((Counter(self.widths) + Counter(other.widths)).items()))
        sums = {name: n + getattr(other, name) for name, n in vars(self).items() if name != "widths"}
        return type(self)(widths, **sums)


@dataclass(frozen=True)
class GlobalAccesses(_Accesses):
    bytes: int = 0
    """What the lanes ask for. Bytes that several lanes of one instruction share count once."""

    transactions: int = 0
    bytes_moved: int = 0
    """The bytes in the transactions."""

    @property
    def efficiency(self) -> float:
        """The share of the bytes moved that was asked for: 1 if the accesses coalesce perfectly."""
        return self.bytes / self.bytes_moved if self.bytes_moved else 1.0


@dataclass(frozen=True)
class SharedAccesses(_Accesses):
    cycles: int = 0
    conflicts: int = 0
    """The cycles that are due to bank conflicts."""


@dataclass(frozen=True)
class Traffic:
    """The accesses to one tensor."""

    loads: GlobalAccesses = GlobalAccesses()
    stores: GlobalAccesses = GlobalAccesses()
    atomics: GlobalAccesses = GlobalAccesses()


@dataclass(frozen=True, repr=False)
class Counts:
    """What `Kernel.simulate` returns: the call's result, and totals over all its launches."""

    result: Any = field(compare=False)
    launches: int
    workgroups: int
    barriers: int
    """One each time that a workgroup passes one."""

    tensors: Mapping[str, Traffic]
    shared_reads: SharedAccesses
    shared_writes: SharedAccesses

    @property
    def loads(self) -> GlobalAccesses:
        return sum((traffic.loads for traffic in self.tensors.values()), GlobalAccesses())

    @property
    def stores(self) -> GlobalAccesses:
        return sum((traffic.stores for traffic in self.tensors.values()), GlobalAccesses())

    @property
    def atomics(self) -> GlobalAccesses:
        return sum((traffic.atomics for traffic in self.tensors.values()), GlobalAccesses())

    def __repr__(self) -> str:
        in_global = [
            (f"{verb} {name}", x.instructions, x.bytes, x.transactions, f"{x.efficiency:.0%}", _widths(x))
            for name, traffic in self.tensors.items()
            for verb, x in (("load", traffic.loads), ("store", traffic.stores), ("update", traffic.atomics))
            if x.instructions
        ]
        in_shared = [
            (verb, x.instructions, x.cycles, x.conflicts, _widths(x))
            for verb, x in (("read", self.shared_reads), ("write", self.shared_writes))
            if x.instructions
        ]
        global_heads = "global memory", "instructions", "bytes", "transactions", "efficiency", "bits"
        parts = [
            f"launches: {self.launches:,}, workgroups: {self.workgroups:,}, barriers: {self.barriers:,}",
            _table(global_heads, in_global),
            _table(("shared memory", "instructions", "cycles", "conflicts", "bits"), in_shared),
        ]
        return "\n\n".join(filter(None, parts))


def _widths(accesses: _Accesses) -> str:
    if len(accesses.widths) == 1:
        return str(*accesses.widths)
    return ", ".join(f"{bits} ({count:,})" for bits, count in accesses.widths.items())


def _table(heads: Sequence[str], rows: Sequence[Sequence[int | str]]) -> str:
    """The first and the last column are text, and those between are figures."""
    cells = [heads, *([f"{x:,}" if isinstance(x, int) else x for x in row] for row in rows)]
    lead, *widths = (max(map(len, column)) for column in zip(*cells))
    lines = (
        "  ".join([name.ljust(lead), *map(str.rjust, rest, widths), last]) for name, *rest, last in cells
    )
    return "\n".join(lines) if rows else ""
