"""Removes `split` and `merge` of registers.

All the values that reach one another along the whole dimension take its factors in its place, and the
memories at their ends are viewed as factored. Where that cannot be, the value goes through scratch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..analysis.sites import Site, sites
from ..ir.core import NO_VALUE, Op, Program, RegionOp, Type, union
from ..ir.dtypes import i1
from ..ir.layout import Dim
from ..ops.elementwise import broadcast
from ..ops.indexed import Gather, Previous, Reshape, Scatter, Take, atomic_of, indexing_of, plain_indexing
from ..ops.leaves import Index, index, size
from ..ops.loop import GetResult
from ..ops.memory import Read, Stage, Write
from ..ops.reduce import Contraction
from ..ops.scan import Scan
from .base import Pass


def lower_reshapes(program: Program) -> Program:
    while reshape := next((op for op in program.body.walk() if isinstance(op, Reshape)), None):
        group = _connected(program, reshape)
        if all(_can_factor(site, reshape) for site in sites(program.body) if site.op in group):
            program = _Factor(program, reshape, group).run()
        else:
            program = _ThroughScratch(program, reshape).run()
    return program


def _connected(program: Program, reshape: Reshape) -> set[Op]:
    neighbours: defaultdict[Op, list[Op]] = defaultdict(list)
    for op in program.body.walk():
        links = [(operand, op) for operand in op.operands]
        if isinstance(op, RegionOp):
            carried = zip(op.init_args, op.iter_args, op.body.yields)
            links = [(x, op) for x in op.controls] + [(init, x) for init, *others in carried for x in others]
        elif isinstance(op, GetResult):
            links = [(op, op.source.init_args[op.res_idx])]
        elif isinstance(op, Previous):
            links = [(op, op.update)]
        for value, other in links:
            if reshape.whole in value.dims:
                neighbours[value].append(other)
                neighbours[other].append(value)
    group: set[Op] = {reshape}
    pending: list[Op] = [reshape]
    while pending:
        found = set(neighbours[pending.pop()]) - group
        group |= found
        pending += found
    return group


def _can_factor(site: Site, reshape: Reshape) -> bool:
    op, whole, parts = site.op, reshape.whole, reshape.parts
    if {whole, *parts} & {*site.looped} or any(whole in loop.bound_dims for loop in site.loops):
        return False
    if isinstance(op, GetResult) and op.source.body.dim in parts:
        return False  # an iter_arg cannot have its loop's dimension
    if isinstance(op, Reshape) and whole in (op.whole, *op.parts):
        return (op.whole, op.parts) == (whole, parts)
    if isinstance(op, RegionOp | Take) or (isinstance(op, Scan) and op.dim == whole):
        return False
    viewed = indexing_of(op).dims if isinstance(op, Read | Write) else ()
    return set(parts).isdisjoint(union(site.space, viewed, *(operand.dims for operand in op.operands)))


class _Factor(Pass):
    def __init__(self, program: Program, reshape: Reshape, group: set[Op]) -> None:
        super().__init__(program)
        self.whole, self.parts, self.group = reshape.whole, reshape.parts, group

    def rewrite(self, op: Op) -> Op:
        if op not in self.group:
            return self.copy(op)
        type = op.type._replace(dims=self._factored(op.dims))
        if isinstance(op, Reshape) and op.whole == self.whole:
            return self.add(broadcast(self.new[op.source], type.dims))
        if isinstance(op, Index):
            return _row_major(self, self.parts)
        if isinstance(op, Read | Write):
            return self.add(
                self._viewed(self.on_new_operands(op), type).replace(
                    elements_per_thread=op.elements_per_thread
                )
            )
        if isinstance(op, Contraction):
            return self.copy(op, type=type, contracted=self._factored(op.contracted))
        return self.copy(op, type=type)

    def _viewed(self, op: Read | Write, type: Type) -> Op:
        indexing = indexing_of(op)
        if self.whole in indexing.own:
            indexing = indexing._replace(axes=tuple(map(self._factored, indexing.axes)))
        if isinstance(op, Write):
            return Scatter(NO_VALUE, op.operands, op.buffer, indexing, atomic_of(op))
        return Gather(type, op.operands or (self.constant(True, i1),), op.buffer, indexing)

    def _factored(self, dims: Sequence[Dim]) -> tuple[Dim, ...]:
        return union(*(self.parts if dim == self.whole else (dim,) for dim in dims))


class _ThroughScratch(Pass):
    def __init__(self, program: Program, reshape: Reshape) -> None:
        super().__init__(program)
        self.reshape = reshape

    def rewrite(self, op: Op) -> Op:
        return as_take(self, self.reshape) if op is self.reshape else self.copy(op)


def as_take(rewriter: Pass, op: Reshape) -> Op:
    """Each element of the result is taken from its position in the source."""
    add, source, whole, parts = rewriter.add, rewriter.new[op.source], op.whole, op.parts
    if whole in source.dims:
        positions = {whole: _row_major(rewriter, parts)}
    else:
        positions, left = {}, add(index(whole))
        for part in reversed(parts[1:]):
            positions[part] = rewriter.apply("mod", left, add(size(part)))
            left = rewriter.apply("floordiv", left, add(size(part)))
        positions[parts[0]] = left
    taken = add(Stage(source.type, (source,))), rewriter.constant(True, i1), *positions.values()
    return add(Take(op.type, taken, plain_indexing(source.dims, tuple(positions))))


def _row_major(rewriter: Pass, parts: Sequence[Dim]) -> Op:
    add, apply = rewriter.builder.add, rewriter.apply
    position = add(index(parts[0]))
    for part in parts[1:]:
        position = apply("add", apply("mul", position, add(size(part))), add(index(part)))
    return add(broadcast(position, parts))
