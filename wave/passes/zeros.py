"""Gives the memories of `wave.zeros` their zeros, in launches of their own, unless no zero can be seen.

Within the kernel's own launch the fill would be one more write to keep in order, so that a histogram,
say, would have to be one workgroup.
"""

from __future__ import annotations

from dataclasses import replace

from ..analysis.sites import Site, sites
from ..ir.core import Block, Buffer, Op, Program
from ..ir.shapes import Shapes, contiguous_strides
from ..ops.elementwise import uniform_value
from ..ops.indexed import atomic_of, indexing_of
from ..ops.memory import Clear, Write
from ..schedule.constraints import Requests
from .base import Pass
from .canonicalize import remove_dead_code
from .launches import LaunchProgram


def launch_fills(program: Program, shapes: Shapes) -> tuple[list[LaunchProgram], Program, Shapes]:
    """The launches that fill, the program without the fills, and the shapes with the unreturned memories'."""
    clears = [op for op in program.body.ops if isinstance(op, Clear)]
    if not clears:
        return [], program, shapes
    rest = Block(tuple(op for op in program.body.ops if op not in clears))
    fills = [
        LaunchProgram(Program(program.name, Block((*dict.fromkeys(op.operands), op))), Requests())
        for op in clears
        if not (op.is_overwritten or _is_overwritten(op.buffer, rest, shapes))
    ]
    strides = {op.buffer: contiguous_strides([*map(shapes.static_size, op.buffer.dims)]) for op in clears}
    shapes = replace(shapes, strides={**strides, **shapes.strides})
    marked = _MarkPrivate(Program(program.name, rest), {op.buffer for op in clears}).run()
    return fills, remove_dead_code(marked), shapes


class _MarkPrivate(Pass):
    def __init__(self, program: Program, made: set[Buffer]) -> None:
        super().__init__(program)
        self.made = made

    def rewrite(self, op: Op) -> Op:
        return self.copy(op, is_private=True) if atomic_of(op) and op.writes in self.made else self.copy(op)


def _is_overwritten(buffer: Buffer, body: Block, shapes: Shapes) -> bool:
    """Whether every element is written before any is read."""
    for op in body.ops:
        accesses = [site for site in sites(Block((op,))) if buffer in (site.op.reads, site.op.writes)]
        if any(site.op.reads or atomic_of(site.op) for site in accesses):
            return False
        if any(_writes_all(site, shapes) for site in accesses):
            return True
    return False


def _writes_all(site: Site, shapes: Shapes) -> bool:
    assert isinstance(site.op, Write)
    return (
        bool(uniform_value(site.op.mask))
        and site.sliced == indexing_of(site.op).at
        and all(loop.covers_dim for loop in site.loops)
        and all(map(shapes.largest, site.looped))
    )
