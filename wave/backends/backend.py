"""What shared code asks of a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch

from ..ir.core import Buffer, Program
from ..ir.launch import Interface, Scratch
from ..ir.layout import Dim
from ..ir.shapes import Shapes
from ..ops.leaves import Parameter
from ..passes.base import AnyPlan, Stages
from ..passes.fission import split_by_results
from ..passes.launches import LaunchProgram
from ..runtime.launcher import Launcher
from ..schedule.constraints import Requests
from ..schedule.plan import Plan
from ..targets.target import Target

AnyTarget = TypeVar("AnyTarget", bound=Target)


class Code(NamedTuple):
    """One launch, ready for IREE."""

    plan: Plan
    interface: Interface
    mlir: str


class Resources(NamedTuple):
    """How a launch uses its machine, for `Kernel.explain`."""

    tiles: Mapping[Dim, int]
    """A workgroup's."""
    workgroups: int
    workers: str
    register_bytes: int
    registers: str
    memory: dict[str, list[str]]
    """A heading, and its lines."""


class Backend(ABC, Generic[AnyTarget, AnyPlan]):
    launcher: ClassVar[type[Launcher]]
    has_slow_processors: ClassVar[bool] = True
    """Whether one processor is so small a part of the machine that using all is worth more work in total."""

    def __init__(self, target: AnyTarget) -> None:
        self.target = target

    def split(
        self, program: Program, shapes: Shapes, requests: Requests
    ) -> tuple[list[LaunchProgram], Shapes]:
        """Parts a kernel whose results reduce along different dimensions."""
        return split_by_results(program, shapes, requests)

    def simplify_positions(self, stages: Stages, shapes: Shapes) -> None:
        """Runs the back end's passes on positions, before strides are taken out of them."""

    def prepare_operands(
        self, program: Program, shapes: Shapes
    ) -> tuple[list[LaunchProgram], Program, Shapes]:
        """Launches that come before the kernel's own, and the program and shapes that use their results."""
        return [], program, shapes

    @abstractmethod
    def plan(
        self, program: Program, shapes: Shapes, requests: Requests, staging: Mapping[Buffer, bool]
    ) -> AnyPlan: ...

    @abstractmethod
    def lower(self, stages: Stages, plan: AnyPlan) -> Code:
        """Runs the back end's passes on `stages.program`."""

    @abstractmethod
    def resources(self, interface: Interface, sizes: Mapping[Dim, int]) -> Resources: ...

    @abstractmethod
    def device_name(self, device: torch.device) -> str:
        """What tuning records call the hardware."""


def interface_of(program: Program, plan: Plan, workspace: Sequence[Scratch], **more: Any) -> Interface:
    return Interface(
        bindings=[buffer for buffer in program.buffers() if not buffer.is_scratch],
        written=frozenset(buffer for buffer in program.written() if not buffer.is_scratch),
        parameters={op.source: op.dtype for op in program.body.walk() if isinstance(op, Parameter)},
        grid=plan.grid,
        workspace=workspace,
        **more,
    )
