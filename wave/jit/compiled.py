"""One compiled version of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ..errors import WaveError
from ..ir.core import Program
from ..ir.printer import show
from ..ir.shapes import Alignment, Shapes
from ..pipeline import Lowered
from ..runtime import compiler
from ..runtime.geometry import Geometry
from ..runtime.launcher import Launcher
from ..targets.target import Target
from ..tracing.run import Returned
from ..tracing.signature import Signature
from .arguments import Call, Layouts, check_call
from .overlap import WriteCheck
from .shape_classes import alignment_of, fits, shape_class

MOST_REMEMBERED_CALLS = 1024


def version_key(call: Call, layouts: Layouts) -> Hashable:
    """Equal for calls that one version can serve, if it is dynamic enough."""
    return tuple(layouts.buffers.values()), shape_class(layouts.sizes, layouts.strides), call.constexpr_keys


def geometry_of(layouts: Layouts, returned: Returned, target: Target) -> Geometry:
    """That of the arguments, and of the fresh, contiguous results."""
    strides = dict(layouts.strides)
    for buffer in returned.buffers:
        shape = [layouts.sizes[dim] for dim in buffer.dims]
        contiguous = torch.empty(shape, device="meta").stride()
        strides[buffer] = tuple(stride * (size > 1) for size, stride in zip(shape, contiguous))
    return Geometry(
        layouts.sizes, strides, layouts.misalignments if target.aligns_vectors else {}, layouts.device
    )


class CompiledKernel:
    """A kernel compiled for arguments like those given to `Kernel.compile`. Call it as the kernel."""

    def __init__(
        self,
        signature: Signature,
        key: Hashable,
        shapes: Shapes,
        returned: Returned,
        lower: Callable[[Shapes], Lowered],
        target: Target,
    ) -> None:
        self._signature, self._key, self._shapes = signature, key, shapes
        self._returned, self._lower, self._target = returned, lower, target
        self._lowered = lower(shapes)
        self._launcher = Launcher(self._lowered.mlir, self._lowered.interface, target)
        self._siblings: dict[Alignment, CompiledKernel] = {}
        self._runners: dict[Hashable, Runner] = {}

    @property
    def mlir(self) -> str:
        """The module that IREE is given."""
        return self._lowered.mlir

    @cached_property
    def asm(self) -> str:
        """The machine code, as text: assembly, PTX or SPIR-V."""
        return compiler.assembly(self.mlir, self._target)

    @cached_property
    def stages(self) -> Mapping[str, str]:
        """The IR after each pass, in order, as text. The stage `schedule` is the plan."""
        stages = self._lowered.stages
        return {
            name: show(stage) if isinstance(stage, Program) else str(stage) for name, stage in stages.items()
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = check_call(self._signature, args, kwargs)
        key = call.geometry, torch.get_num_threads()
        runner = self._runners.get(key)
        if runner is None:
            layouts = Layouts(self._signature, call)
            if version_key(call, layouts) != self._key or not self._fits(layouts):
                raise WaveError(
                    f"`{self._signature.name}` was compiled for other sizes, strides, dtypes or constexprs",
                    "Call the kernel itself, which compiles what it needs, or compile with dynamic=[...].",
                )
            runner = remember(self._runners, key, Runner(self._aligned_as(layouts), call, layouts))
        return runner(call)

    def _fits(self, layouts: Layouts) -> bool:
        return fits(self._shapes, geometry_of(layouts, self._returned, self._target))

    def _aligned_as(self, layouts: Layouts) -> CompiledKernel:
        """A GPU's code depends on where tensors and their rows begin, so each case has a sibling."""
        alignment = alignment_of(geometry_of(layouts, self._returned, self._target), self._target)
        if alignment == self._shapes.alignment:
            return self
        if alignment not in self._siblings:
            shapes = replace(self._shapes, alignment=alignment)
            self._siblings[alignment] = CompiledKernel(
                self._signature, self._key, shapes, self._returned, self._lower, self._target
            )
        return self._siblings[alignment]


class Runner:
    """Runs a version on calls of one geometry, at one thread count."""

    def __init__(self, version: CompiledKernel, call: Call, layouts: Layouts) -> None:
        interface, self._returned = version._lowered.interface, version._returned
        self._check = WriteCheck(call.tensors, layouts.buffers, self._returned.written, interface.bindings)
        self._results = [
            (b.name, [layouts.sizes[dim] for dim in b.dims], b.dtype) for b in self._returned.buffers
        ]
        self._device = layouts.device
        self._launch = version._launcher.prepare(geometry_of(layouts, self._returned, version._target))

    def __call__(self, call: Call) -> Any:
        self._check(call.tensors)
        results = {
            name: torch.empty(shape, dtype=dtype, device=self._device) for name, shape, dtype in self._results
        }
        self._launch.run(call.tensors | results, call.scalars)
        if self._check.written:
            torch.autograd.graph.increment_version([call.tensors[name] for name in self._check.written])
        return self._returned.pack(list(results.values()))


def remember(runners: dict[Hashable, Runner], key: Hashable, runner: Runner) -> Runner:
    """Runners are cheap to make again, so a full table is simply emptied."""
    if len(runners) >= MOST_REMEMBERED_CALLS:
        runners.clear()
    runners[key] = runner
    return runner
