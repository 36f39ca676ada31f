"""What the compiler may know about a machine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Assembly(NamedTuple):
    """The few instructions that MLIR cannot spell. `$0` is the operand."""

    read_float_mode: str
    write_float_mode: str
    flush_bits: int
    """Those bits of the float mode that flush subnormals to zero."""
    jump_to_fifth_argument: str


@dataclass(frozen=True)
class Target:
    name: str
    compiler_flags: tuple[str, ...]
    vector_bytes: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int
    assembly: Assembly
    threads_per_wave: int = 1
    missing: tuple[str, ...] = ()
    """What this machine lacks to run the code. It can still compile it."""
