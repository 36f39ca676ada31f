"""Starting a module on tensors. All that depends only on sizes and strides is worked out once."""

from __future__ import annotations

import struct
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..errors import WaveError
from ..ir.core import Buffer
from ..ir.dtypes import DType, Number, bf16, f16, f32, f64, i16
from ..ir.launch import CACHE_LINE, HEADER_BYTES, Interface, Source, round_up, scratch_bytes
from ..ir.layout import Dim
from .grid import divide
from .module import Module
from .threads import on_plain_threads, team_address

_LARGEST_KEPT_WORKSPACE = 64 << 20


class _Workspace(NamedTuple):
    tensor: torch.Tensor
    data: memoryview


_idle = threading.local()


class Launch:
    def __init__(
        self,
        interface: Interface,
        sizes: Mapping[Dim, int],
        strides: Mapping[Buffer, Sequence[int]],
        threads: int,
    ) -> None:
        grid = divide(interface, sizes, threads)
        scratch = round_up(HEADER_BYTES + 8 * len(interface.parameters), CACHE_LINE)
        share = sum(scratch_bytes(buffer, sizes.__getitem__) for buffer in interface.scratch)
        values = {
            Source("workgroups"): grid.workgroups,
            Source("workers"): grid.workers,
            Source("scratch"): scratch,
            Source("share"): share,
            **{Source("size", dim): size for dim, size in sizes.items()},
            **{Source("tile", dim): tile for dim, tile in grid.tiles.items()},
            **{Source("stride", b.name, axis): n for b in strides for axis, n in enumerate(strides[b])},
        }
        words = [values.get(source, 0) for source, _ in interface.parameters]
        self._header = bytes(HEADER_BYTES) + struct.pack(f"{len(words)}q", *words)
        self._workers = grid.workers
        self._bytes = scratch + grid.workers * share
        offsets = {source: HEADER_BYTES + 8 * slot for slot, (source, _) in enumerate(interface.parameters)}
        self._team = offsets[Source("team")]
        self._scalars = [
            (s.name, dtype, offsets[s]) for s, dtype in interface.parameters if s.kind == "scalar"
        ]
        self._addresses = [(b.name, offsets[Source("address", b.name)]) for b in interface.bindings]

    def run(self, module: Module, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, Number]) -> None:
        # Taken out while in use: a signal handler or a finalizer may launch a kernel too.
        workspace: _Workspace | None = vars(_idle).pop("workspace", None)
        if workspace is None or len(workspace.data) < self._bytes:
            workspace = _allocate(self._bytes)
        data = workspace.data
        data[: len(self._header)] = self._header
        team = team_address() if self._workers > 1 else 0
        struct.pack_into("Q", data, self._team, team)
        for name, dtype, offset in self._scalars:
            _pack(data, offset, scalars[name], dtype)
        for name, offset in self._addresses:
            struct.pack_into("Q", data, offset, tensors[name].data_ptr())
        if team or self._workers == 1:
            module.run(workspace.tensor)
        else:
            on_plain_threads(partial(_work, module, workspace, tensors), self._workers)
        if len(data) <= _LARGEST_KEPT_WORKSPACE:
            _idle.workspace = workspace


def _work(module: Module, workspace: _Workspace, _kept_alive: object) -> None:
    """A helper thread holds on to the tensors, in case the caller is interrupted while it runs."""
    module.run(workspace.tensor)


def _allocate(size: int) -> _Workspace:
    try:
        tensor = torch.empty(size, dtype=torch.int8, device="cpu")
    except RuntimeError:
        raise WaveError(
            f"this call needs {size / 2**30:.1f} GiB of scratch memory, which could not be allocated",
            "Use smaller tiles, or a loop over the longest dimension.",
        ) from None
    return _Workspace(tensor, memoryview(tensor.numpy()).cast("B"))  # type: ignore[arg-type]


def _pack(data: memoryview, offset: int, value: Any, dtype: DType) -> None:
    """A narrow value is read from the start of its slot, which on a little-endian CPU is its low bytes."""
    if dtype == f64 or (dtype == f32 and abs(value) < 3e38):
        struct.pack_into("d" if dtype == f64 else "f", data, offset, value)
    elif dtype in (f16, bf16, f32):
        rounded = torch.tensor([value], dtype=f64, device="cpu").to(dtype)
        data[offset : offset + dtype.itemsize] = rounded.view(i16).numpy().tobytes()
    else:
        struct.pack_into("q", data, offset, value)
