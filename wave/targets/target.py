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

    @property
    def aligns_vectors(self) -> bool:
        """Whether its vector accesses need aligned addresses."""
        return False
