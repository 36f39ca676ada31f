"""Starting a module on tensors. All that depends only on sizes and strides is worked out once."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise

import torch

from ....ir.core import Buffer
from ....ir.dtypes import Number
from ....ir.launch import (
    CACHE_LINE,
    CALLER_FLUSHES_AT,
    HEADER_BYTES,
    THREAD_NUMBER_AT,
    Interface,
    Source,
)
from ....runtime.geometry import Geometry, allocate, pack_scalar
from ....runtime.launcher import Launch, Launcher
from ....targets.cpu import CpuTarget
from ....targets.detection import check_on_host
from .grid import Grid, divide, queue_ends
from .module import Module, Workspace, load_module
from .threads import flushes_subnormals, on_plain_threads, openmp_address, team_address

_LARGEST_KEPT_WORKSPACE = 64 << 20  # a larger one is rare, and would hold its memory for good
_COMPILES_AT_ONCE = 4  # each is a process of some hundred MiB

_idle: list[Workspace] = []
"""One is taken out while in use: another thread, a signal handler or a finalizer may launch a kernel too."""


class CpuLauncher(Launcher):
    target: CpuTarget

    def prepare(self, geometry: Geometry) -> Launch:
        check_on_host(self.target, geometry.device)
        return CpuLaunch(self._module(geometry.device), self.interface, geometry, torch.get_num_threads())

    @classmethod
    def prepare_all(
        cls,
        launchers: Sequence[Launcher],
        geometry: Geometry,
        results: Collection[Buffer],
        partials: Collection[Buffer],
    ) -> list[Launch]:
        own = [launcher for launcher in launchers if isinstance(launcher, CpuLauncher)]
        check_on_host(own[0].target, geometry.device)
        for i, launcher in enumerate(own):
            launcher._module(geometry.device, own[i + 1 : i + _COMPILES_AT_ONCE])
        return super().prepare_all(launchers, geometry, results, partials)

    def _module(self, device: torch.device, later: Sequence[CpuLauncher] = ()) -> Module:
        """If it has to be compiled, the `later` ones are meanwhile."""

        def binary(open_device: Callable[[], object]) -> bytes:
            return self.binary(lambda: later[0]._module(device, later[1:]) if later else open_device())

        module: Module = self.load(device, lambda: load_module(self.mlir, binary, self.target))
        return module


def _queues(grid: Grid) -> bytes:
    ends = queue_ends(grid.workgroups, grid.workers)
    return b"".join(struct.pack("2q", *queue).ljust(CACHE_LINE, b"\0") for queue in pairwise(ends))


class CpuLaunch:
    def __init__(self, module: Module, interface: Interface, geometry: Geometry, threads: int) -> None:
        grid, offsets = divide(interface, geometry.sizes, threads), interface.workspace_offsets()
        queues_at, share = interface.queues_offset, geometry.scratch_bytes(interface)
        scratch = queues_at + grid.workers * CACHE_LINE
        values = geometry.values() | {
            Source("workgroups"): grid.workgroups,
            Source("workers"): grid.workers,
            Source("scratch"): scratch,
            Source("share"): share,
            **{Source("tile", dim): tile for dim, tile in grid.tiles.items()},
        }
        self._module, self._device, self._bytes = module, geometry.device, scratch + grid.workers * share
        parameters = struct.pack(f"{len(offsets)}q", *(values.get(source, 0) for source in offsets))
        self._header = (bytes(HEADER_BYTES) + parameters).ljust(queues_at, b"\0") + _queues(grid)
        self._thread_number = struct.pack("Q", openmp_address("omp_get_thread_num"))
        self._workers = grid.workers
        self._uses_team = grid.workers > 1 and not module.leaks_float_mode
        self._team = offsets[Source("team")]
        self._scalars = [
            (s.name, dtype, offsets[s]) for s, dtype in interface.parameters.items() if s.kind == "scalar"
        ]
        self._names = [buffer.name for buffer in interface.tensors]
        # The tensors' addresses follow the team's.
        self._pack_addresses = struct.Struct(f"{1 + len(self._names)}Q").pack_into

    def run(self, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, Number]) -> None:
        try:
            workspace = _idle.pop()
        except IndexError:
            workspace = Workspace(allocate(self._bytes, self._device))
        if len(workspace.data) < self._bytes:
            workspace = Workspace(allocate(self._bytes, self._device))
        data, team = workspace.data, team_address() if self._uses_team else 0
        data[: len(self._header)] = self._header
        if team:
            data[THREAD_NUMBER_AT : THREAD_NUMBER_AT + 8] = self._thread_number
            data[CALLER_FLUSHES_AT] = flushes_subnormals()
        self._pack_addresses(data, self._team, team, *[tensors[name].data_ptr() for name in self._names])
        for name, dtype, offset in self._scalars:
            pack_scalar(data, offset, scalars[name], dtype)
        if team or self._workers == 1:
            self._module.run(workspace)
        else:
            on_plain_threads(partial(self._work, workspace, tensors), self._workers)
        if len(data) <= _LARGEST_KEPT_WORKSPACE:
            _idle.append(workspace)

    def _work(self, workspace: Workspace, _kept_alive: object) -> None:
        """A helper thread holds on to the tensors, in case the caller is interrupted while it runs."""
        self._module.run(workspace)
