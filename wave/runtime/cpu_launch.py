"""Starting a module on tensors. All that depends only on sizes and strides is worked out once."""

from __future__ import annotations

import struct
import threading
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch

from ..ir.dtypes import Number
from ..ir.launch import CACHE_LINE, HEADER_BYTES, Interface, Source, round_up
from .geometry import Geometry, allocate, pack_scalar
from .grid import divide
from .module import Module
from .threads import on_plain_threads, team_address

_LARGEST_KEPT_WORKSPACE = 64 << 20


class _Workspace(NamedTuple):
    tensor: torch.Tensor
    data: memoryview


_idle = threading.local()


class CpuLaunch:
    def __init__(self, module: Module, interface: Interface, geometry: Geometry, threads: int) -> None:
        grid, slots = divide(interface, geometry.sizes, threads), interface.slots()
        scratch, share = round_up(max(slots.values()) + 8, CACHE_LINE), geometry.scratch_bytes(interface)
        values = geometry.values() | {
            Source("workgroups"): grid.workgroups,
            Source("workers"): grid.workers,
            Source("scratch"): scratch,
            Source("share"): share,
            **{Source("tile", dim): tile for dim, tile in grid.tiles.items()},
        }
        self._module, self._device, self._bytes = module, geometry.device, scratch + grid.workers * share
        self._header = bytes(HEADER_BYTES) + struct.pack(
            f"{len(slots)}q", *(values.get(source, 0) for source in slots)
        )
        self._workers = grid.workers
        self._team = slots[Source("team")]
        self._scalars = [
            (s.name, dtype, slots[s]) for s, dtype in interface.parameters.items() if s.kind == "scalar"
        ]
        self._addresses = [(b.name, slots[Source("address", b.name)]) for b in interface.tensors]

    def run(self, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, Number]) -> None:
        # Taken out while in use: a signal handler or a finalizer may launch a kernel too.
        workspace: _Workspace | None = vars(_idle).pop("workspace", None)
        if workspace is None or len(workspace.data) < self._bytes:
            tensor = allocate(self._bytes, self._device)
            workspace = _Workspace(tensor, memoryview(tensor.numpy()).cast("B"))  # type: ignore[arg-type]
        data = workspace.data
        data[: len(self._header)] = self._header
        team = team_address() if self._workers > 1 else 0
        struct.pack_into("Q", data, self._team, team)
        for name, dtype, offset in self._scalars:
            pack_scalar(data, offset, scalars[name], dtype)
        for name, offset in self._addresses:
            struct.pack_into("Q", data, offset, tensors[name].data_ptr())
        if team or self._workers == 1:
            self._module.run(workspace.tensor)
        else:
            on_plain_threads(partial(self._work, workspace, tensors), self._workers)
        if len(data) <= _LARGEST_KEPT_WORKSPACE:
            _idle.workspace = workspace

    def _work(self, workspace: _Workspace, _kept_alive: object) -> None:
        """A helper thread holds on to the tensors, in case the caller is interrupted while it runs."""
        self._module.run(workspace.tensor)
