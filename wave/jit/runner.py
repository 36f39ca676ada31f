"""Runs compiled code on the tensors of a call."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import torch

from ..elements import byte_span
from ..errors import WaveError
from ..ir.core import Buffer
from ..ir.dtypes import Number
from ..ir.launch import ALIGNMENT
from ..runtime import torch_gpu
from ..runtime.compilation import Compilation
from ..runtime.fresh import in_pytorch
from ..runtime.pages import ask_for_huge_pages
from ..targets.detection import gpu_of
from ..torch_internals import is_profiling, profiled_range
from .arguments import Call, CheckedCall, check_storage_holds
from .constants import Binder
from .preparation import Preparation, needs_alignment

_MOST_REMEMBERED = 1024  # so that memory stays flat where every call has other sizes

Kept = TypeVar("Kept")


def _check_storages(tensors: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.numel() and tensor.untyped_storage().data_ptr() % ALIGNMENT:
            raise WaveError(
                f"the storage of `{name}` does not begin on a {ALIGNMENT}-byte boundary",
                f"Pass {name}.clone().",
            )


class Runner(Preparation):
    """Runs a compilation on calls of one geometry, at one thread count."""

    def __init__(self, compilation: Compilation, call: CheckedCall) -> None:
        super().__init__(compilation, call)
        self._name, launchers = call.signature.name, compilation.launchers
        self.needs_alignment = needs_alignment(compilation.target, call.device)
        self._spans = [(name, byte_span(tensor)) for name, tensor in call.tensors.items()]
        self._launches = launchers[0].prepare_all(
            launchers, self.geometry, self._returned.buffers, compilation.partials
        )
        if self.needs_alignment and not compilation.target.simulated:
            _check_storages(
                {name: x for name, x in call.tensors.items() if call.buffers[name] in self._touched}
            )
        self._printing_gpu = gpu_of(call.device) if self._returned.printouts else None
        self._target, self._device = compilation.target, call.device
        self._bind: Binder | None = None

    def with_constants(self, bound: Mapping[Buffer, torch.Tensor]) -> Runner:
        """The same runner, with these tensors behind the constants that the code does not hold."""
        if not bound:
            return self
        runner = copy.copy(self)
        runner._bind = Binder(bound, self._target, in_pytorch(self._device))
        return runner

    def run_call(self, call: Call) -> Any:
        for name, span in self._spans:
            check_storage_holds(name, call.tensors[name], span)
        return self.run(call.tensors, call.scalars)

    def run(
        self, tensors: dict[str, torch.Tensor], scalars: Mapping[str, Number], unseen: bool = True
    ) -> Any:
        """Makes the call, and adds the results to `tensors`, whose storages must be known to hold them.

        `unseen` says that no profiler has seen it.
        """
        if is_profiling() and unseen:
            with profiled_range(f"wave::{self._name}", [*tensors.values()]):
                return self.run(tensors, scalars, unseen=False)
        if self._printing_gpu and torch_gpu.is_capturing(self._printing_gpu.index):
            self._returned.check_silent("captured in a CUDA graph")
        if self.check_scalars:
            self.check_scalars(scalars)
        written = self.check_writes.written
        if written:
            self.check_writes(tensors)
        if self._bind:
            self._bind(tensors, self.check_writes)
        for name, allocate in self._fresh:
            tensors[name] = allocate()
        for name in self._huge:
            ask_for_huge_pages(tensors[name])
        for launch in self._launches:
            launch.run(tensors, scalars)
        for printout in self._returned.printouts:
            for line in printout.lines(tensors):
                print(line)
        if written:
            torch.autograd.graph.increment_version([tensors[name] for name in written])
        return self._returned.pack(tensors)


def listed(results: Any) -> list[Any]:
    """What a kernel or an op returns, as a list."""
    return [] if results is None else list(results) if isinstance(results, tuple | list) else [results]


def remember(cache: dict[Hashable, Kept], key: Hashable, value: Kept) -> Kept:
    """Stores and returns a value that is cheap to make again, so a full cache is simply emptied."""
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value
    return value
