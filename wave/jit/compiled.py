"""One compiled version of a kernel."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..errors import WaveError
from ..ir.core import Buffer, Program
from ..ir.dtypes import Number
from ..ir.layout import Dim
from ..ir.printer import show
from ..ir.shapes import Alignment, Shapes, contiguous_strides
from ..ops.memory import Write
from ..pipeline import lower
from ..runtime import compiler
from ..runtime.fresh import allocator, ask_for_huge_pages, wants_huge_pages
from ..runtime.geometry import Geometry
from ..runtime.launcher import Launcher
from ..schedule.constraints import Choices, Requests
from ..schedule.workload import Workload
from ..targets.target import Target
from ..tracing.run import Returned
from ..tracing.signature import Signature
from ..tracing.size_rules import all_sizes, sizing_scalars
from .arguments import Call, Layouts, check_call
from .overlap import WriteCheck
from .shape_classes import alignment_of, fits, shape_class

MOST_REMEMBERED_CALLS = 1024


def version_key(call: Call, layouts: Layouts) -> Hashable:
    """Equal for calls that one version can serve, if it is dynamic enough."""
    return tuple(layouts.buffers.items()), shape_class(layouts.sizes, layouts.strides), call.constexpr_keys


def geometry_of(layouts: Layouts, returned: Returned, target: Target) -> Geometry:
    """That of the arguments, the constants and the results."""
    sizes = all_sizes(returned.rules, layouts.sizes, layouts.scalars)
    misalignments = layouts.misalignments if target.aligns_vectors else {}
    arguments = Geometry(sizes, layouts.strides, misalignments, layouts.device)
    return _with_fresh(arguments, (*returned.constants, *returned.buffers), {})


def _with_fresh(geometry: Geometry, buffers: Sequence[Buffer], more_sizes: Mapping[Dim, int]) -> Geometry:
    geometry = geometry._replace(sizes={**more_sizes, **geometry.sizes})
    strides = {buffer: contiguous_strides(geometry.shape(buffer)) for buffer in buffers}
    return geometry._replace(strides={**geometry.strides, **strides})


class Lowering(NamedTuple):
    """What `lower` takes beside the shapes."""

    trace: Program
    requests: Requests
    staging: Mapping[Buffer, bool]
    target: Target
    reciprocal_division: bool


class CompiledKernel:
    """A kernel compiled for arguments like those given to `Kernel.compile`. Call it as the kernel."""

    def __init__(
        self,
        signature: Signature,
        key: Hashable,
        shapes: Shapes,
        returned: Returned,
        lowering: Lowering,
    ) -> None:
        self._signature, self._key, self._shapes = signature, key, shapes
        self._returned, self._lowering, self._target = returned, lowering, lowering.target
        self._launches = lower(lowering.trace, shapes, *lowering[1:])
        self._launchers = [Launcher(launch.mlir, launch.interface, self._target) for launch in self._launches]
        self._sizing = sizing_scalars(returned.rules)
        self._siblings: dict[Alignment, CompiledKernel] = {}
        self._runners: dict[Hashable, Runner] = {}

    @property
    def mlir(self) -> str:
        """The module that IREE is given; one after another if there are several launches."""
        return "// -----\n".join(launch.mlir for launch in self._launches)

    @cached_property
    def asm(self) -> str:
        """The machine code, as text: assembly, PTX or SPIR-V."""
        return "".join(compiler.assembly(launch.mlir, self._target) for launch in self._launches)

    @cached_property
    def stages(self) -> Mapping[str, str]:
        """The IR after each pass, in order, as text. The stage `schedule` is the plan."""
        prefixes = [*(f"launch {i}: " for i in range(1, len(self._launches))), ""]
        return {
            prefix + name: show(stage) if isinstance(stage, Program) else str(stage)
            for prefix, launch in zip(prefixes, self._launches)
            for name, stage in launch.stages.items()
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = check_call(self._signature, args, kwargs, self._target.name)
        key = call.geometry, torch.get_num_threads(), *map(call.scalars.get, self._sizing)
        runner = self._runners.get(key)
        if runner is None:
            layouts = Layouts(self._signature, call)
            if version_key(call, layouts) != self._key or not self._fits(layouts):
                raise WaveError(
                    f"`{self._signature.name}` was compiled for other sizes, strides, dtypes or constexprs",
                    "Call the kernel itself, which compiles what it needs, or compile with dynamic=[...].",
                )
            runner = remember(self._runners, key, Runner(self._aligned_as(layouts), call, layouts))
        return runner.run(call.tensors, call.scalars)

    def _with_choices(self, choices: Choices) -> CompiledKernel:
        lowering = self._lowering._replace(requests=replace(self._lowering.requests, choices=choices))
        return CompiledKernel(self._signature, self._key, self._shapes, self._returned, lowering)

    @cached_property
    def _revisited(self) -> list[Dim]:
        shapes = self._shapes
        return [
            dim for dim in Workload(self._lowering.trace, shapes.sizes).revisited if dim in shapes.dynamic
        ]

    def _fits(self, layouts: Layouts) -> bool:
        return fits(self._shapes, geometry_of(layouts, self._returned, self._target))

    def _aligned_as(self, layouts: Layouts) -> CompiledKernel:
        """A GPU's code depends on where tensors and their rows begin, so each case has a sibling."""
        geometry = geometry_of(layouts, self._returned, self._target)
        alignment = alignment_of(geometry, self._target, self._revisited)
        if alignment == self._shapes.alignment:
            return self
        if alignment not in self._siblings:
            shapes = replace(self._shapes, alignment=alignment)
            self._siblings[alignment] = CompiledKernel(
                self._signature, self._key, shapes, self._returned, self._lowering
            )
        return self._siblings[alignment]


class Runner:
    """Runs a version on calls of one geometry, at one thread count."""

    def __init__(self, version: CompiledKernel, call: Call, layouts: Layouts) -> None:
        self._returned, launches = version._returned, version._launches
        self.ignores_alignment = not version._target.aligns_vectors
        touched = {buffer for launch in launches for buffer in launch.interface.bindings}
        self._check = WriteCheck(call.tensors, layouts.buffers, self._returned.written, touched)
        partials = [buffer for launch in launches for buffer in launch.partials]
        geometry = geometry_of(layouts, self._returned, version._target)
        geometry = _with_fresh(geometry, partials, launches[-1].shapes.sizes)
        self._fresh = [
            (b.name, allocator(geometry.shape(b), b.dtype, layouts.device))
            for b in (*self._returned.buffers, *partials)
        ]
        filled = {op.writes for op in version._lowering.trace.body.walk() if type(op) is Write and op.writes}
        self._huge = [buffer.name for buffer in filled if wants_huge_pages(geometry, buffer)]
        self._launches = [launcher.prepare(geometry) for launcher in version._launchers]

    def run(self, tensors: dict[str, torch.Tensor], scalars: Mapping[str, Number]) -> Any:
        """It adds the results to `tensors`."""
        written = self._check.written
        if written:
            self._check(tensors)
        for name, allocate in self._fresh:
            tensors[name] = allocate()
        for name in self._huge:
            ask_for_huge_pages(tensors[name])
        for launch in self._launches:
            launch.run(tensors, scalars)
        if written:
            torch.autograd.graph.increment_version([tensors[name] for name in written])
        return self._returned.pack(tensors)


def remember(runners: dict[Hashable, Runner], key: Hashable, runner: Runner) -> Runner:
    """Runners are cheap to make again, so a full table is simply emptied."""
    if len(runners) >= MOST_REMEMBERED_CALLS:
        runners.clear()
    runners[key] = runner
    return runner
