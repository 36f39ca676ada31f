"""A kernel that was compiled in this process, and so can be looked into and compiled again."""

from __future__ import annotations

import copy
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..analysis.workload import Workload
from ..backends.registry import backend_for
from ..interop.contract import Contract, Values
from ..interop.runnable import Backward
from ..ir.core import Buffer, Program
from ..ir.layout import Dim
from ..ir.printer import show
from ..ir.shapes import Alignment, Shapes, contiguous_strides
from ..ops.memory import Write
from ..pipeline import lower
from ..runtime.compilation import Admission, Compilation
from ..runtime.geometry import Geometry
from ..saved.manifest import Saved
from ..schedule.constraints import Choices, Requests
from ..targets.target import Target
from ..tracing.memory import check_constant_bytes, contents_of
from ..tracing.run import Returned
from ..tracing.signature import Signature
from .arguments import Call, Layouts
from .compiled import CompiledKernel
from .constants import baked
from .dump import dump, dump_folder
from .runner import geometry_of
from .shape_classes import fits, shape_class


def version_key(call: Call, layouts: Layouts) -> Hashable:
    """Equal for calls that one version can serve, if it is dynamic enough."""
    return tuple(layouts.buffers.items()), shape_class(layouts.sizes, layouts.strides), call.constexpr_keys


class Origin(NamedTuple):
    """The kernel and the call that a version was traced for."""

    signature: Signature
    backwards: dict[str, Backward]
    key: Hashable
    buffers: Mapping[str, Buffer]
    constexprs: Mapping[str, Any]
    returned: Returned


class Lowering(NamedTuple):
    """What `lower` takes beside the shapes."""

    trace: Program
    requests: Requests
    staging: Mapping[Buffer, bool]
    target: Target
    reciprocal_division: bool


class Version(CompiledKernel):
    def __init__(self, origin: Origin, shapes: Shapes, lowering: Lowering) -> None:
        self._origin, self._key, self._shapes, self._lowering = origin, origin.key, shapes, lowering
        self._launches = launches = lower(lowering.trace, shapes, *lowering[1:])
        self._siblings: dict[Alignment, Version] = {}
        self._bound: Mapping[Buffer, torch.Tensor] = {}
        self._compilation = Compilation(
            lowering.target,
            origin.returned,
            shapes.alignment,
            [
                backend_for(lowering.target).launcher(launch.mlir, launch.interface, lowering.target)
                for launch in launches
            ],
            [buffer for launch in launches for buffer in launch.partials],
            launches[-1].shapes.sizes,
            frozenset(op.buffer for op in lowering.trace.body.walk() if type(op) is Write),
        )
        sizes = {
            dim: range(1 if dim in shapes.dynamic else size, shapes.largest(dim) + 1)
            for dim, size in shapes.sizes.items()
        }
        admission = Admission(origin.buffers, origin.constexprs, sizes, shapes.strides)
        super().__init__(Saved(origin.signature, admission, [self._compilation], ""))
        self._backwards = origin.backwards
        if folder := dump_folder():
            dump(folder, origin.signature.name, lowering.target, self.stages, [x.mlir for x in launches])

    @cached_property
    def stages(self) -> Mapping[str, str]:
        prefixes = [*(f"launch {i}: " for i in range(1, len(self._launches))), ""]
        return {
            prefix + name: show(stage) if isinstance(stage, Program) else str(stage)
            for prefix, launch in zip(prefixes, self._launches)
            for name, stage in launch.stages.items()
        }

    def _contract(self, values: Values) -> Contract:
        contract = super()._contract(values)
        return contract._replace(read=contract.read & self._read)

    @cached_property
    def _read(self) -> set[str]:
        read = {op.reads for op in self._lowering.trace.body.walk()}
        return {name for name, buffer in self._origin.buffers.items() if buffer in read}

    def _with_constants(self, bound: Mapping[Buffer, torch.Tensor]) -> Version:
        """One that can be called. The versions that a kernel keeps serve many traces, and hold no tensors."""
        if not bound:
            return self
        version = copy.copy(self)
        version._bound, version._runners = bound, {}
        return version

    def _with_choices(self, choices: Choices) -> Version:
        lowering = self._lowering._replace(requests=replace(self._lowering.requests, choices=choices))
        return Version(self._origin, self._shapes, lowering)

    @cached_property
    def _revisited(self) -> list[Dim]:
        shapes = self._shapes
        return [
            dim for dim in Workload(self._lowering.trace, shapes.sizes).revisited if dim in shapes.dynamic
        ]

    def _fits(self, layouts: Layouts) -> bool:
        return fits(self._shapes, geometry_of(layouts, self._returned, self._target))

    def _aligned_as(self, geometry: Geometry) -> Version:
        return self._sibling(self._alignment_of(geometry, self._revisited))

    def _compilation_for(self, geometry: Geometry) -> Compilation:
        return self._aligned_as(geometry)._compilation._replace(bound=self._bound)

    def save(self, path: str | os.PathLike[str]) -> None:
        CompiledKernel.save(self._with_constants_baked(), path)

    def _with_constants_baked(self) -> Version:
        if not self._bound:
            return self
        held = sum(len(buffer.contents or b"") for buffer in self._returned.constants)
        check_constant_bytes(held + sum(tensor.nbytes for tensor in self._bound.values()))
        contents = {buffer: contents_of(tensor) for buffer, tensor in self._bound.items()}
        trace, returned = baked(self._lowering.trace, self._returned, contents, {})
        renamed = dict(zip(self._returned.constants, returned.constants))
        packed = {buffer: contiguous_strides(tensor.shape) for buffer, tensor in self._bound.items()}
        strides = {renamed.get(b, b): packed.get(b, known) for b, known in self._shapes.strides.items()}
        # What was true of a tensor's rows need not be of a packed copy's.
        moved = {buffer for buffer, known in self._returned.bound if known != packed[buffer]}
        alignment = self._shapes.alignment
        groups: dict[str, Any] = {
            group: frozenset(renamed.get(b, b) for b in getattr(alignment, group) - moved)
            for group in ("rows", "whole", "small")
        }
        shapes = replace(self._shapes, strides=strides, alignment=alignment._replace(**groups))
        return Version(self._origin._replace(returned=returned), shapes, self._lowering._replace(trace=trace))

    def _to_save(self) -> Sequence[Compilation]:
        """With no compiler at hand, one for any alignment stands in for all of the siblings."""
        return [
            version._compilation for version in dict.fromkeys((self, self._sibling(self._any_alignment())))
        ]

    def _sibling(self, alignment: Alignment) -> Version:
        """A GPU's code depends on where tensors and their rows begin, so each case has its own."""
        if alignment == self._shapes.alignment:
            return self
        if alignment not in self._siblings:
            shapes = replace(self._shapes, alignment=alignment)
            self._siblings[alignment] = Version(self._origin, shapes, self._lowering)
        return self._siblings[alignment]
