"""What the compiler may know about any machine."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    compiler_flags: tuple[str, ...]

    vector_bytes: int
    """The most that one thread loads or computes on at once."""

    threads_per_wave: int = 1

    simulated: bool = False

    location_flags: tuple[str, ...] | None = None
    """What makes IREE pass the user's lines on to LLVM. None if it strips them anyway."""

    @property
    def aligns_vectors(self) -> bool:
        """Whether its vector accesses need aligned addresses."""
        return False

    @property
    def reads_host_memory(self) -> bool:
        """Whether its code reads a CPU tensor in place, at no cost."""
        return False
