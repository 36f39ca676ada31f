"""What the compiler may know about a GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..ir.dtypes import DType
from .matrix import MatrixInstruction
from .target import Target


@dataclass(frozen=True, kw_only=True)
class GpuTarget(Target):
    family: Literal["vulkan", "rocm", "cuda"]

    architecture: str
    """What IREE compiles for."""

    shared_bytes: int
    most_threads: int
    """In one workgroup."""

    most_workgroups: int
    """In one launch. Where a kernel has more, each takes several in turn."""

    most_bindings: int = 16
    """What IREE's HIP and CUDA drivers take."""

    matrix_instructions: tuple[MatrixInstruction, ...] = ()
    """They all lay their result out alike."""

    lacks: frozenset[DType] = frozenset()

    atomic_bytes: tuple[int, ...] = (4, 8)
    """The sizes on which its atomic instructions work."""

    preserves_nan_on_request: bool = False
    """A Vulkan driver may assume that there are no NaNs or infinities unless a module asks."""

    module_attributes: str = ""
    """For a device that IREE's flags cannot describe."""

    simulated: bool = False

    @property
    def copies_tensors(self) -> bool:
        """PyTorch has no tensors on a Vulkan device. As they travel, so do the parameters: in a buffer."""
        return self.family == "vulkan"

    @property
    def aligns_vectors(self) -> bool:
        return self.vector_bytes > 0
