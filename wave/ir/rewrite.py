"""The skeleton of a pass that replaces ops one at a time."""

from __future__ import annotations

from .builder import Builder
from .core import Block, Op, Program


class Rewriter:
    """Copies a program through a Builder. A subclass overrides `rewrite` for the ops it changes."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.builder = Builder(program.written(), program.location)
        self.new: dict[Op, Op] = {}

    def run(self) -> Program:
        self.copy_ops(self.program.body)
        return Program(self.program.name, self.builder.finish())

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        """Adds what stands for `op`, given what stands for its operands."""
        region = op.region
        if region is None:
            return self.builder.add(op.replace(operands=operands))
        types = [argument.type for argument in region.arguments]
        body = self.builder.block(types, lambda *arguments: self.copy_block(region, *arguments), region.dim)
        return self.builder.add(op.replace(operands=operands, body=body))

    def copy_ops(self, block: Block) -> None:
        for op in block.ops:
            self.builder.location = op.location
            self.new[op] = self.rewrite(op, tuple(self.new[operand] for operand in op.operands))

    def copy_block(self, block: Block, *arguments: Op) -> list[Op]:
        """Copies the block's ops to where the builder stands, and returns what it yields."""
        self.new.update(zip(block.arguments, arguments))
        self.copy_ops(block)
        return [self.new[value] for value in block.yields]
