"""A kernel that was compiled in this process, and so can be looked into and compiled again."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..backends.registry import backend_for
from ..ir.core import Buffer, Program
from ..ir.printer import show
from ..ir.shapes import Alignment, Shapes, contiguous_strides
from ..pipeline import Lowered, lower
from ..runtime.compilation import Admission, Compilation
from ..runtime.geometry import Geometry, Groups
from ..schedule.constraints import Choices
from ..tracing.memory import check_constant_bytes, contents_of
from ..tracing.run import Returned
from ..tracing.signature import Signature
from .arguments import CheckedCall
from .compiled import Compiled
from .constants import baked, copy_to
from .dump import dump, dump_folder
from .lowering import Lowering, emitted
from .runner import Runner
from .shape_classes import Roles


class Origin(NamedTuple):
    """The kernel and the call that a version was traced for."""

    signature: Signature
    buffers: Mapping[str, Buffer]
    constexprs: Mapping[str, Any]
    returned: Returned
    joined: Groups
    roles: Roles


class Version(Compiled):
    def __init__(self, origin: Origin, shapes: Shapes, lowering: Lowering) -> None:
        self.origin, self.shapes, self.lowering = origin, shapes, lowering
        self.bound: Mapping[Buffer, torch.Tensor] = {}
        """The tensors of the constants that the code does not hold."""
        self._siblings: dict[Alignment, Version] = {}
        target, code = lowering.target, emitted(lowering, shapes, lambda: self.launches)
        self.compilation = Compilation(
            target,
            origin.returned,
            shapes.alignment,
            [backend_for(target).launcher(mlir, interface, target) for mlir, interface in code.modules],
            code.partials,
            code.more_sizes,
            code.filled,
            origin.joined,
        )
        sizes = {
            dim: range(1 if dim in shapes.dynamic else size, shapes.largest(dim) + 1)
            for dim, size in shapes.sizes.items()
        }
        admission = Admission(origin.buffers, origin.constexprs, sizes, shapes.strides)
        super().__init__(origin.signature, admission, [self.compilation])
        if folder := dump_folder():
            modules = {prefix: launch.mlir for prefix, launch in self._launches_by_prefix().items()}
            dump(folder, origin.signature.name, target, self.stages, modules)

    @cached_property
    def launches(self) -> list[Lowered]:
        return lower(self.lowering.trace, self.shapes, *self.lowering[1:])

    @cached_property
    def stages(self) -> Mapping[str, str]:
        return {
            prefix + name: show(stage) if isinstance(stage, Program) else str(stage)
            for prefix, launch in self._launches_by_prefix().items()
            for name, stage in launch.stages.items()
        }

    def _launches_by_prefix(self) -> dict[str, Lowered]:
        return dict(zip([*(f"launch {i}: " for i in range(1, len(self.launches))), ""], self.launches))

    @cached_property
    def read_arguments(self) -> frozenset[str]:
        read = {op.reads for op in self.lowering.trace.body.walk()}
        return frozenset(name for name, buffer in self.origin.buffers.items() if buffer in read)

    def with_constants(self, bound: Mapping[Buffer, torch.Tensor]) -> Version:
        """A version that can be called. Those that a kernel keeps serve many traces, and hold no tensors."""
        if not bound:
            return self
        version = copy.copy(self)
        version.bound, version._runners = bound, {}
        return version

    def with_copied_constants(self) -> Version:
        return self.with_constants({buffer: copy_to(x, x.device) for buffer, x in self.bound.items()})

    def with_choices(self, choices: Choices) -> Version:
        return Version(self.origin, self.shapes, self.lowering.with_choices(choices))

    def aligned_as(self, geometry: Geometry) -> Version:
        return self._sibling(self._alignment_of(geometry, self.origin.roles))

    def standalone(self) -> Compiled:
        """Bakes the constants, and adds the code for any alignment in place of all of the siblings."""
        version = self._with_constants_baked()
        versions = dict.fromkeys((version, version._sibling(version._any_alignment())))
        return Compiled(self.signature, version.admission, [x.compilation for x in versions])

    def _runner(self, call: CheckedCall, geometry: Geometry) -> Runner:
        return Runner(self.aligned_as(geometry).compilation, call).with_constants(self.bound)

    def _with_constants_baked(self) -> Version:
        if not self.bound:
            return self
        held = sum(len(buffer.contents or b"") for buffer in self.returned.constants)
        check_constant_bytes(held + sum(tensor.nbytes for tensor in self.bound.values()))
        contents = {buffer: contents_of(tensor) for buffer, tensor in self.bound.items()}
        trace, returned = baked(self.lowering.trace, self.returned, contents, {})
        renamed = dict(zip(self.returned.constants, returned.constants))
        packed = {buffer: contiguous_strides(tensor.shape) for buffer, tensor in self.bound.items()}
        strides = {renamed.get(b, b): packed.get(b, known) for b, known in self.shapes.strides.items()}
        # What was true of a tensor's rows need not be of a packed copy's.
        moved = {buffer for buffer, known in self.returned.bound if known != packed[buffer]}
        alignment = self.shapes.alignment
        groups: dict[str, Any] = {
            group: frozenset(renamed.get(b, b) for b in getattr(alignment, group) - moved)
            for group in ("rows", "whole", "small")
        }
        shapes = replace(self.shapes, strides=strides, alignment=alignment._replace(**groups))
        return Version(self.origin._replace(returned=returned), shapes, self.lowering._replace(trace=trace))

    def _sibling(self, alignment: Alignment) -> Version:
        """A GPU's code depends on where tensors and their rows begin, so each case has its own version."""
        if alignment == self.shapes.alignment:
            return self
        if alignment not in self._siblings:
            shapes = replace(self.shapes, alignment=alignment)
            self._siblings[alignment] = Version(self.origin, shapes, self.lowering)
        return self._siblings[alignment]
