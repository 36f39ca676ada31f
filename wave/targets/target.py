"""What the compiler may know about any machine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ..ir.dtypes import DType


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

    aligns_vectors: bool = False
    """Whether vector accesses need aligned addresses."""
    copies_tensors: bool = False
    """Whether a launch copies CPU tensors to the device and back, because PyTorch has none there."""
    reads_host_memory: bool = False
    """Whether a kernel reads a CPU tensor in place, at no cost."""

    prefers_exact_sizes: ClassVar[bool] = False
    """Whether a kernel's first call is compiled for its sizes even under the option `static`."""

    def multiplies(self, a: DType, b: DType, total: DType) -> bool:
        """Whether a matrix instruction takes factors of dtypes `a` and `b`, and adds up in `total`."""
        return False
