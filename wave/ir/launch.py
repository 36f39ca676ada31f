"""What the compiler tells the runtime about starting a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .core import Buffer
from .dtypes import DType
from .layout import Dim

CACHE_LINE = 64

ALIGNMENT = 16
"""The bytes to which IREE's GPU kernels take their bindings to be aligned."""

MAP_BYTES = 128
"""Of a tensor map, as NVIDIA's driver encodes it."""

HEADER_BYTES = 2 * CACHE_LINE
"""A launch's workspace holds this header; then the parameters, eight bytes each; then each worker's
queue of workgroups; then each worker's scratch. Saved formats 1 and 2 count in the first word instead."""

WORKER_COUNTER_AT = 8
"""The offset in that header of the counter from which threads that have no number draw one."""

CALLER_FLUSHES_AT = CACHE_LINE
"""The offset in that header of a word that is 1 if the calling thread flushes subnormals, else 0."""

THREAD_NUMBER_AT = CACHE_LINE + 8
"""The offset in that header of the address of `omp_get_thread_num`, or of 0."""


class Source(NamedTuple):
    """Where the value of a run-time parameter comes from.

    | kind       | value                                                      |
    |------------|------------------------------------------------------------|
    | scalar     | the argument called `name`                                 |
    | address    | the address of the first element of buffer `name`          |
    | offset     | the elements from a GPU's binding of `name` to its first   |
    | size       | the size of dimension `name`                               |
    | stride     | the stride of buffer `name` along its `axis`               |
    | tile       | the workgroup tile along dimension `name`                  |
    | workgroups | how many workgroups there are                              |
    | workers    | how many threads take part                                 |
    | team       | the address of `GOMP_parallel`, or 0 to work alone         |
    | scratch    | the offset of the first worker's scratch, in bytes         |
    | share      | the bytes of scratch that each worker has                  |
    """

    kind: str
    name: str = ""
    axis: int = 0

    def __str__(self) -> str:
        return f"{self.kind} {self.name}".strip() + (f"[{self.axis}]" if self.kind == "stride" else "")


class Spread(NamedTuple):
    """How one dimension is divided among workgroups, and a workgroup's tile among its waves."""

    dim: Dim
    wave: int
    granule: int
    """Every workgroup tile is a multiple of this, so that only the last one has a ragged edge."""
    workgroup: int | None = None
    """None leaves the tile to each launch, which knows the sizes and the thread count."""


class Scratch(NamedTuple):
    """The size of a scratch buffer: a product of extents, each fixed or a dimension's size."""

    dtype: DType
    extents: tuple[int | Dim, ...]
    padding: int
    """A dimension's size is rounded up to this, so that whole vectors fit at the end of a row."""

    def fixed_bytes(self) -> int | None:
        """None if the size depends on the call."""
        fixed = all(isinstance(extent, int) for extent in self.extents)
        return int(scratch_bytes(self, len)) if fixed else None


class MapAxis(NamedTuple):
    """`dim` runs along the tensor's `axis`, of which the dimensions `inner` may be the faster factors."""

    dim: Dim
    axis: int
    inner: tuple[Dim, ...]
    box: int
    """How many positions one copy takes."""


class TensorMap(NamedTuple):
    """How a GPU's copy engine sees a tensor. A launch adds the address, the sizes and the strides."""

    buffer: Buffer
    axes: tuple[MapAxis, ...]
    """The contiguous one first."""
    swizzle: int
    """The bytes in a row of the box, within which its vectors are permuted in shared memory."""

    def __str__(self) -> str:
        return f"{self.buffer} by {' x '.join(f'{axis.dim}={axis.box}' for axis in self.axes)}"


def scratch_bytes(buffer: Scratch, size_of: Callable[[Dim], Any]) -> Any:
    """Works on integers at a launch and on symbolic ones in the compiler, so the two agree."""
    return round_up(math.prod(scratch_extents(buffer, size_of)) * buffer.dtype.itemsize, CACHE_LINE)


def scratch_extents(buffer: Scratch, size_of: Callable[[Dim], Any]) -> list[Any]:
    return [n if isinstance(n, int) else round_up(size_of(n), buffer.padding) for n in buffer.extents]


def constant_bytes(buffer: Buffer) -> bytes:
    """Never empty, as a masked load reads the first element. Padded to words, which Vulkan binds."""
    contents = buffer.contents or bytes(ALIGNMENT)
    return contents + bytes(-len(contents) % 4)


def padded_shape(buffer: Buffer, sizes: Sequence[Any]) -> tuple[Any, ...]:
    """What is allocated for a buffer of these sizes. None is not known before the call."""
    if not buffer.is_padded or sizes[-1] is None:
        return tuple(sizes)
    return *sizes[:-1], round_up(sizes[-1], ALIGNMENT // buffer.dtype.itemsize)


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def round_up(a: Any, multiple: Any) -> Any:
    return ceil_div(a, multiple) * multiple


Work = Sequence[tuple[float, tuple[Dim, ...]]]
"""Rough cycles per point of each iteration space: enough to tell when a CPU's threads pay."""


@dataclass(frozen=True)
class Interface:
    bindings: Sequence[Buffer]
    written: frozenset[Buffer]
    parameters: Mapping[Source, DType]
    grid: Sequence[Spread]
    threads: int
    """In a workgroup."""
    workspace: Sequence[Scratch]
    shared: Mapping[Buffer, range]
    """Each buffer's bytes in a GPU's shared memory. Where that is typed, each dtype has its own."""
    work: Work
    binds_words: bool = False
    """Whether a GPU gets the parameters in a buffer, and not by value."""
    tensor_maps: Sequence[TensorMap] = ()
    """A GPU's kernel takes these by value, before its pointers."""
    is_persistent: bool = False
    """Whether a GPU gets one worker for each of its processors, and no more."""

    has_bins: bool = False
    """Whether each of a CPU's workgroups ends by handing its own bins over, so that few are best."""

    @property
    def tensors(self) -> list[Buffer]:
        """The bindings that come with a call."""
        return [buffer for buffer in self.bindings if buffer.contents is None]

    @property
    def constants(self) -> list[Buffer]:
        """The bindings that the module holds."""
        return [buffer for buffer in self.bindings if buffer.contents is not None]

    @property
    def workspace_dtypes(self) -> list[DType]:
        return list(dict.fromkeys(scratch.dtype for scratch in self.workspace))

    def scratch_bytes(self, sizes: Mapping[Dim, int]) -> int:
        """What one worker needs of the workspace."""
        return sum(scratch_bytes(buffer, sizes.__getitem__) for buffer in self.workspace)

    def workspace_offsets(self) -> dict[Source, int]:
        """The byte offset in a CPU's workspace of each parameter, the launch's own included."""
        own = [
            *map(Source, ("workgroups", "workers", "team")),
            *(Source("address", b.name) for b in (*self.tensors, *self.constants)),
        ]
        return {source: HEADER_BYTES + 8 * i for i, source in enumerate([*own, *self.parameters])}

    @property
    def queues_offset(self) -> int:
        """A queue takes a cache line, which begins with its next workgroup and its end."""
        return int(round_up(max(self.workspace_offsets().values()) + 8, CACHE_LINE))

    def words(self) -> dict[Source, range]:
        """The 32-bit words in which each parameter reaches a GPU."""
        words, count = {}, 0
        for source, dtype in self.parameters.items():
            words[source] = range(count, count := count + ceil_div(dtype.itemsize, 4))
        return words

    @property
    def word_count(self) -> int:
        return sum(map(len, self.words().values()))

    @property
    def words_by_value(self) -> int:
        return 0 if self.binds_words else self.word_count

    @property
    def pointer_count(self) -> int:
        """The buffers that a GPU's kernel takes."""
        return len(self.bindings) + len(self.workspace_dtypes) + self.binds_words
