"""What the compiler may know about a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, Self

from ..ir.dtypes import DType
from ..ir.launch import MAP_BYTES, Interface
from .matrix import MatrixInstruction
from .target import Target

_PARAMETER_BYTES = 4096
"""The most that CUDA and HIP pass to a kernel: 8 for each buffer, and 4 for each word."""

_IREE_NAMES = {
    "vulkan": ("vulkan", "vulkan-spirv", "vulkan-spirv-fb"),
    "rocm": ("hip", "rocm", "rocm-hsaco-fb"),
    "cuda": ("cuda", "cuda", "cuda-nvptx-fb"),
}
"""IREE's names for each family's driver, back end and format of binaries."""


class Banks(NamedTuple):
    """Shared memory serves as many consecutive lanes at once as fill its banks, of four bytes each."""

    width: int
    """The bytes of all banks together."""

    wide_readers: tuple[int, ...] = ()
    """The lanes that are served with lane 0 when each reads 16 bytes, where those are not consecutive."""

    def width_for(self, reads: bool) -> int:
        """Where there are more than 32 banks, only reads use them all."""
        return self.width if reads else min(self.width, 128)

    def served_together(self, size: int, reads: bool) -> tuple[int, ...]:
        if reads and size == 16 and self.wide_readers:
            return self.wide_readers
        return tuple(range(self.width_for(reads) // max(size, 4)))


@dataclass(frozen=True, kw_only=True)
class GpuTarget(Target):
    family: Literal["vulkan", "rocm", "cuda"]

    architecture: str
    """The architecture that IREE compiles for."""

    shared_bytes: int
    most_threads: int
    """The most threads in one workgroup."""

    most_workgroups: int
    """The most workgroups in one launch. Where a kernel has more, each takes several in turn."""

    most_bindings: int = _PARAMETER_BYTES // 8

    most_words: int = _PARAMETER_BYTES // 4
    """The most 32-bit words of sizes, strides and scalars that a launch passes by value."""

    matrix_instructions: tuple[MatrixInstruction, ...] = ()
    """The largest first."""

    banks: Banks | None = None
    """None where they are not known."""

    registers: int = 128
    """The registers that a thread can use while two workgroups of four waves share a processor."""

    processors: int = 128

    chiplets: int = 1
    """Chiplets take workgroups in turn, and each has its own L2 cache."""

    maximum_drops_nan: bool = False
    """Whether the only instruction for a float maximum ignores NaN."""
    copies_asynchronously: bool = False
    """Whether an instruction copies from global to shared memory without going through registers."""
    rounds_to_bf16: bool = False
    """Whether an instruction rounds f32 to bf16."""
    loads_fragments: bool = False
    """Whether one instruction loads a product's fragment from shared memory, in either order."""
    has_warpgroups: bool = False
    """Whether four waves can multiply together, from shared memory, while their threads go on."""
    has_tensor_maps: bool = False
    """Whether one instruction copies a box of a tensor, which a map made on the host describes."""
    delays_shared_reads: bool = False
    """Whether LLVM moves a read of shared memory down to its use, unless it is told not to."""
    has_untyped_memory: bool = True
    """Whether buffers of different dtypes can take turns in the same shared memory."""
    aligns_vectors: bool = True
    prefers_exact_sizes: ClassVar[bool] = True  # on an H100, short attention of any size is 0.7 times as fast
    lacks: frozenset[DType] = frozenset()

    atomic_bytes: tuple[int, ...] = (4, 8)
    """The sizes on which its atomic instructions work."""

    preserves_nan_on_request: tuple[int, ...] = ()
    """Widths of floats, in bits. Unless asked, a Vulkan driver may assume that all are finite."""

    requests_wave_size: bool = True
    """Whether a kernel names the size of its waves. Some Vulkan devices have one size, and refuse that."""

    module_attributes: str = ""
    """For a device that IREE's flags cannot describe."""

    executable_target: str = ""
    """The part of those that describes an executable."""

    def described_in_module(
        self,
        features: str = "",
        arithmetic: Sequence[str] = ("fp64", "fp32", "fp16", "int64", "int32", "int16", "int8"),
        storage: Sequence[str] = ("b64", "b32", "b16", "b8"),
    ) -> Self:
        """A copy whose `module_attributes` describe it to IREE. The arguments are in IREE's words."""
        description = (
            f'#iree_gpu.target<arch = "{self.architecture}", features = "{features}", wgp = <'
            f"compute = {'|'.join(arithmetic)}, storage = {'|'.join(storage)}, "
            f"subgroup = shuffle, subgroup_size_choices = [{self.threads_per_wave}], "
            f"max_workgroup_sizes = [{self.most_threads}, 1, 1], "
            f"max_thread_count_per_workgroup = {self.most_threads}, "
            f"max_workgroup_memory_bytes = {self.shared_bytes}, "
            f"max_workgroup_counts = [{self.most_workgroups}, 1, 1]>>"
        )
        driver, backend, format = _IREE_NAMES[self.family]
        executable = f'<"{backend}", "{format}", {{iree_codegen.target_info = {description}}}>'
        device = f'#hal.device.target<"{driver}", [#hal.executable.target{executable}]>'
        attributes = f"hal.device.targets = [{device} : !hal.device]"
        # IREE ignores this. It keeps a saved kernel off a device that differs in nothing else.
        marker = "" if self.requests_wave_size else ", wave.fixed_wave_size"
        return replace(self, module_attributes=attributes + marker, executable_target=executable)

    def multiplies(self, a: DType, b: DType, total: DType) -> bool:
        return any(instruction.takes(a, b, total) for instruction in self.matrix_instructions)

    def takes_by_value(self, interface: Interface) -> bool:
        """Whether a launch can pass the kernel's words beside its pointers. If not, they need a buffer."""
        room = (
            max(_PARAMETER_BYTES - 8 * interface.pointer_count - MAP_BYTES * len(interface.tensor_maps), 0)
            // 4
        )
        return interface.word_count <= min(self.most_words, room)
