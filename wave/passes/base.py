"""The skeleton of a pass: it copies a program op by op, and replaces some on the way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Generic, TypeVar, TypeVarTuple

from ..analysis.sites import Site, sites
from ..ir.builder import Builder
from ..ir.core import Block, Op, Program, RegionOp, Type, uses
from ..ir.dtypes import DType, Number, i64
from ..ops.elementwise import broadcast, elementwise
from ..ops.leaves import constant
from ..schedule.plan import Plan

AnyPlan = TypeVar("AnyPlan", bound=Plan)
AnyOp = TypeVar("AnyOp", bound=Op)
Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
BuildBody = Callable[..., Sequence[Op]]
"""Takes a body's arguments, adds its ops, and returns its yields."""


class Pass:
    """A subclass overrides `rewrite`. Properties describe the old program, and methods add to the new one."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.builder = Builder(program.written(), program.location)
        self.add = self.builder.add
        self.new: dict[Op, Op] = {}
        """For each old value so far, the one that stands for it."""

    def run(self) -> Program:
        self.copy_ops(self.program.body.ops)
        return Program(self.program.name, self.builder.finish())

    def rewrite(self, op: Op) -> Op:
        """Adds what stands for an op of the old program, and returns that."""
        return self.copy(op)

    @cached_property
    def sites(self) -> dict[Op, Site]:
        return {site.op: site for site in sites(self.program.body)}

    @cached_property
    def uses(self) -> Counter[Op]:
        return uses(self.program.body)

    def on_new_operands(self, op: AnyOp) -> AnyOp:
        """A copy that is not yet added."""
        return op.replace(operands=tuple([self.new[operand] for operand in op.operands]))

    def copy(self, op: Op, **changes: Any) -> Op:
        """Adds `op` on the new operands, with these changes to its attributes or named operands."""
        if isinstance(op, RegionOp):
            return self.copy_region(op, **changes)
        new = self.on_new_operands(op)
        return self.add(new.replace(**changes) if changes else new)

    def copy_region(self, op: RegionOp, body: BuildBody | None = None, **changes: Any) -> Op:
        """The iter_args take the types of the new init_args."""
        new = self.on_new_operands(op).replace(**changes)
        types = [value.type for value in (*op.counters, *new.init_args)]
        block = self.builder.block(types, body or partial(self.copy_block, op.body), op.body.dim)
        return self.add(new.replace(body=block))

    def copy_block(self, block: Block, *arguments: Op) -> list[Op]:
        """Rewrites the block's ops where the builder stands, and returns the new yields."""
        self.new.update(zip(block.arguments, arguments))
        self.copy_ops(block.ops)
        return [self.new[value] for value in block.yields]

    def copy_ops(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.builder.location = op.location
            self.new[op] = self.rewrite(op)

    def omitted(self) -> Op:
        """Stands for a write that is left out. What uses an atomic's result must then be dead."""
        return self.constant(0)

    def apply(self, function: str, *operands: Op) -> Op:
        return self.add(elementwise(function, *operands))

    def constant(self, value: Number, dtype: DType = i64) -> Op:
        return self.add(constant(value, dtype))

    def filled(self, value: Number, type: Type) -> Op:
        return self.add(broadcast(self.constant(value, type.dtype), type.dims))


class PlannedPass(Pass, Generic[AnyPlan]):
    def __init__(self, program: Program, plan: AnyPlan) -> None:
        super().__init__(program)
        self.plan = plan


class Stages(dict[str, Program | Plan]):
    """Runs passes one after another, and keeps the program after each, for `.stages` and `explain`."""

    program: Program

    def keep(self, name: str, program: Program) -> None:
        self.program = self[name] = program

    def run(
        self, name: str, function: Callable[[Program, *Arguments], Program], *arguments: *Arguments
    ) -> None:
        self.keep(name, function(self.program, *arguments))

    def run_for_result(
        self,
        name: str,
        function: Callable[[Program, *Arguments], tuple[Program, Result]],
        *arguments: *Arguments,
    ) -> Result:
        """Runs a pass that gives something beside its program."""
        program, result = function(self.program, *arguments)
        self.keep(name, program)
        return result
