"""What a launch on a GPU, real or simulated, works out once for each geometry."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ....errors import WaveError
from ....ir.dtypes import Number
from ....ir.launch import ALIGNMENT, MAP_BYTES, Interface, Source, TensorMap, ceil_div
from ....ops.loop import TRIPS
from ....runtime.geometry import Geometry, pack_scalar
from ....targets.gpu import GpuTarget

_MOST_WORKSPACE_BYTES = 64 << 20  # unless one worker alone needs more


class MapGeometry(NamedTuple):
    """All of a tensor map but its address. The contiguous axis comes first."""

    binding: int
    itemsize: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, of all axes but the first."""
    box: tuple[int, ...]
    swizzle: int


def _map_geometry(tensor_map: TensorMap, interface: Interface, geometry: Geometry) -> MapGeometry:
    (buffer, axes, swizzle), sizes = tensor_map, geometry.sizes
    strides = (geometry.strides[buffer][x.axis] * math.prod(sizes[dim] for dim in x.inner) for x in axes[1:])
    return MapGeometry(
        interface.tensors.index(buffer),
        buffer.dtype.itemsize,
        tuple(sizes[axis.dim] for axis in axes),
        tuple(stride * buffer.dtype.itemsize for stride in strides),
        tuple(axis.box for axis in axes),
        swizzle,
    )


class GpuParameters:
    def __init__(
        self, interface: Interface, geometry: Geometry, target: GpuTarget, processors: int | None = None
    ) -> None:
        """`processors` are those of the GPU at hand, if that is known."""
        sizes, share = geometry.sizes, geometry.scratch_bytes(interface)
        workgroups = math.prod(ceil_div(sizes[spread.dim], spread.wave) for spread in interface.grid)
        indexed = (size for dim, size in sizes.items() if not dim.startswith(TRIPS))
        if target.copies_tensors and max([workgroups, *indexed]) >= 1 << 31:
            raise WaveError(
                f"on {target.name}, each size and the number of workgroups must be below 2**31",
                "Call the kernel on smaller slices, or use another target.",
            )
        most_bindings = target.most_bindings - len(interface.tensor_maps) * MAP_BYTES // 8
        if interface.pointer_count > most_bindings:
            raise WaveError(
                f"this call needs {interface.pointer_count} buffers, results, constants and scratch "
                f"included, but a launch on {target.name} takes {most_bindings}",
                "Split the kernel, or stack tensors of one shape along a new dimension.",
            )
        self.workers = min(
            workgroups,
            (processors or target.processors) if interface.is_persistent else target.most_workgroups,
            max(1, _MOST_WORKSPACE_BYTES // share) if share else workgroups,
        )
        self.workspace_bytes = max(self.workers * share, ALIGNMENT)
        self.leads = {buffer: geometry.misalignments.get(buffer, 0) for buffer in interface.tensors}
        """The elements from each tensor's binding to its first."""
        self.spans = {buffer: geometry.span(buffer) for buffer in interface.tensors}
        self.maps = [_map_geometry(x, interface, geometry) for x in interface.tensor_maps]
        values = geometry.values() | {
            Source("workgroups"): workgroups,
            Source("workers"): self.workers,
            Source("scratch"): 0,
            Source("share"): share,
            **{Source("offset", buffer.name): lead for buffer, lead in self.leads.items()},
        }
        self.words = bytearray(4 * interface.word_count)
        """All but the scalar arguments."""
        self._scalars = []
        for source, numbers in interface.words().items():
            dtype = interface.parameters[source]
            if source.kind == "scalar":
                self._scalars.append((source.name, dtype, 4 * numbers[0]))
            else:
                pack_scalar(memoryview(self.words), 4 * numbers[0], values[source], dtype)

    def pack_scalars(self, words: memoryview, scalars: Mapping[str, Number]) -> None:
        """Completes a copy of `self.words`."""
        for name, dtype, offset in self._scalars:
            pack_scalar(words, offset, scalars[name], dtype)
