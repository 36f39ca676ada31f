"""What calls of one geometry need before their launches: checks, and memory for the results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch

from ..errors import WaveError
from ..ir.core import Buffer
from ..ir.dtypes import DType
from ..ir.layout import Dim
from ..ir.shapes import contiguous_strides
from ..runtime.compilation import Compilation
from ..runtime.fresh import allocator, in_pytorch, vulkan_allocator
from ..runtime.geometry import Geometry, check_addressable
from ..runtime.pages import wants_huge_pages
from ..targets.target import Target
from ..tracing.requirements import scalar_check
from ..tracing.run import Returned
from ..tracing.size_rules import all_sizes
from .arguments import CheckedCall
from .overlap import WriteCheck

_MOST_PRINTED = 1 << 26  # elements; all are kept in memory until the kernel has finished


def geometry_of(call: CheckedCall, returned: Returned, target: Target) -> Geometry:
    """The geometry of the arguments, the constants and the results."""
    sizes = all_sizes(returned.rules, call.sizes, call.scalars)
    misalignments = call.misalignments if needs_alignment(target, call.device) else {}
    arguments = Geometry(sizes, call.strides, misalignments, call.device)
    geometry = _with_fresh(arguments, (*returned.constants, *returned.buffers, *returned.printed), {})
    return geometry._replace(strides={**geometry.strides, **dict(returned.bound)})


def needs_alignment(target: Target, device: torch.device) -> bool:
    """Whether it matters where tensors begin. A copy is aligned wherever its tensor is."""
    return target.aligns_vectors and not (target.copies_tensors and device.type == "cpu")


def _with_fresh(geometry: Geometry, buffers: Sequence[Buffer], more_sizes: Mapping[Dim, int]) -> Geometry:
    geometry = geometry._replace(sizes={**more_sizes, **geometry.sizes})
    for buffer in buffers:
        check_addressable(buffer.name, math.prod(geometry.shape(buffer)) * buffer.dtype.itemsize)
    strides = {buffer: contiguous_strides(geometry.shape(buffer)) for buffer in buffers}
    return geometry._replace(strides={**geometry.strides, **strides})


def _allocator(call: CheckedCall, shape: tuple[int, ...], dtype: DType) -> Callable[[], torch.Tensor]:
    if call.device.type == "vulkan":
        return vulkan_allocator(next(iter(call.tensors.values())), shape, dtype)
    return allocator(shape, dtype, call.device)


def _room_to_print(
    returned: Returned, geometry: Geometry
) -> Iterator[tuple[str, Callable[[], torch.Tensor]]]:
    """Allocates the buffers of `wave.print` as zeros, since a loop's bounds may leave parts unwritten."""
    for printout in returned.printouts:
        for buffer in printout.buffers:
            if (elements := math.prod(shape := geometry.shape(buffer))) > _MOST_PRINTED:
                raise WaveError(
                    f"to print this takes {elements:,} elements over [{', '.join(buffer.dims)}], "
                    f"and the limit is {_MOST_PRINTED:,}",
                    'Print a reduction of it, pass smaller tensors, or use target="interpret".',
                    printout.location,
                )
            yield (
                buffer.name,
                partial(torch.zeros, shape, dtype=buffer.dtype, device=in_pytorch(geometry.device)),
            )


class Preparation:
    def __init__(self, compilation: Compilation, call: CheckedCall) -> None:
        self._returned = returned = compilation.returned
        self._touched = {buffer for x in compilation.launchers for buffer in x.interface.bindings}
        self.check_writes = WriteCheck(call.tensors, call.buffers, returned.written, self._touched)
        given = geometry_of(call, returned, compilation.target)
        seen = given.joined(compilation.joined)
        self.geometry = _with_fresh(seen, compilation.partials, compilation.more_sizes)
        self.check_scalars = scalar_check(returned.rules, given.sizes)
        fresh = {b: given.shape(b) for b in returned.buffers}
        fresh |= {b: self.geometry.shape(b) for b in compilation.partials}
        self._fresh = [(b.name, _allocator(call, shape, b.dtype)) for b, shape in fresh.items()]
        self._fresh += _room_to_print(returned, given)
        self._huge = [b.name for b in compilation.filled if wants_huge_pages(self.geometry, b)]
