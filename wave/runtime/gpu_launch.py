"""Starting a module on a GPU, real or simulated: its bindings, its grid and its parameters."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping

import torch

from ..errors import WaveError
from ..ir.dtypes import Number
from ..ir.launch import ALIGNMENT, Interface, Source, ceil_div
from ..targets.gpu import GpuTarget
from .executable import PARAMETERS, SCRATCH, Binding, Executable
from .geometry import Geometry, allocate, pack_scalar

_MOST_WORKSPACE_BYTES = 64 << 20  # unless one worker alone needs more


class GpuLaunch:
    def __init__(
        self, executable: Executable, interface: Interface, geometry: Geometry, target: GpuTarget
    ) -> None:
        self._executable, self._interface, self._target = executable, interface, target
        sizes, self._device = geometry.sizes, geometry.device
        workgroups = math.prod(ceil_div(sizes[spread.dim], spread.wave) for spread in interface.grid)
        if target.copies_tensors and max([workgroups, *sizes.values()]) >= 1 << 31:
            raise WaveError(
                f"on {target.name}, each size and the number of workgroups must be below 2**31",
                "Call the kernel on smaller slices, or use another target.",
            )
        self._share = geometry.scratch_bytes(interface)
        self._workers = min(
            workgroups,
            target.most_workgroups,
            max(1, _MOST_WORKSPACE_BYTES // max(self._share, 1)) if self._share else workgroups,
        )
        self._leads = {buffer: geometry.misalignments.get(buffer, 0) for buffer in interface.tensors}
        self._spans = {buffer: geometry.span(buffer) for buffer in interface.tensors}
        values = geometry.values() | {
            Source("workgroups"): workgroups,
            Source("workers"): self._workers,
            Source("scratch"): 0,
            Source("share"): self._share,
            **{Source("offset", buffer.name): lead for buffer, lead in self._leads.items()},
        }
        numbers = interface.words()
        self._words = bytearray(4 * interface.word_count)
        self._binds_words = interface.binds_words(target.copies_tensors)
        count = len(interface.bindings) + len(interface.workspace_dtypes) + self._binds_words
        if count > target.most_bindings:
            raise WaveError(
                f"this call needs {count} buffers, results, constants and scratch included, "
                f"but a launch on {target.name} takes {target.most_bindings}",
                "Split the kernel, or stack tensors of one shape along a new dimension.",
            )
        self._scalars = []
        for source, dtype in interface.parameters.items():
            if source.kind == "scalar":
                self._scalars.append((source.name, dtype, 4 * numbers[source][0]))
            else:
                pack_scalar(memoryview(self._words), 4 * numbers[source][0], values[source], dtype)

    def run(self, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, Number]) -> None:
        interface, words = self._interface, memoryview(self._words.copy())
        for name, dtype, offset in self._scalars:
            pack_scalar(words, offset, scalars[name], dtype)
        if not interface.written:
            return
        bindings, copies = [], []
        for buffer in interface.tensors:
            tensor, is_written = tensors[buffer.name], buffer in interface.written
            data = _bytes_of(tensor, self._spans[buffer], self._leads[buffer])
            if self._target.aligns_vectors and not self._target.simulated and data.data_ptr() % ALIGNMENT:
                raise WaveError(
                    f"the storage of `{buffer.name}` does not begin on a {ALIGNMENT}-byte boundary",
                    f"Pass {buffer.name}.clone().",
                )
            is_padded = data.numel() > tensor.numel() * tensor.element_size() > 0
            if is_written and is_padded and (self._target.copies_tensors or self._target.simulated):
                # The bytes come back as a block, and those around a view's elements are not ours.
                data = data.clone()
                view = data.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), self._leads[buffer])
                copies.append((tensor, view))
            bindings.append(Binding(buffer.name, data, is_written))
        for _ in interface.workspace_dtypes:
            bindings.append(
                Binding(SCRATCH, allocate(max(self._workers * self._share, ALIGNMENT), self._device), True)
            )
        if self._binds_words:
            data = allocate(len(words), self._device).copy_(torch.frombuffer(words, dtype=torch.int8))
            bindings.append(Binding(PARAMETERS, data, False))
        constants = [] if self._binds_words else list(struct.unpack(f"{len(words) // 4}I", words))
        self._executable.run(bindings, self._workers, constants)
        for tensor, result in copies:
            tensor.data.copy_(result)


def _bytes_of(tensor: torch.Tensor, span: int, lead: int) -> torch.Tensor:
    """The flat run of memory that a tensor covers, from the aligned address `lead` elements before it."""
    if not span:
        return allocate(ALIGNMENT, tensor.device)  # IREE refuses a buffer of no bytes
    return tensor.detach().as_strided((lead + span,), (1,), tensor.storage_offset() - lead).view(torch.int8)
