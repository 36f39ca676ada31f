"""Joins dimensions into one, where a kernel cannot tell them apart.

To an elementwise kernel, contiguous tensors of shape [64, 8, 3, 3] are as good as [1, 1, 1, 4608], whose
rows fill whole vectors.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

from ..ir.core import Argument, Buffer, Op, Program, union
from ..ir.layout import Dim
from ..ops.elementwise import POINTWISE
from ..ops.indexed import Indexed, Take
from ..ops.leaves import Parameter
from ..ops.loop import GetResult, Reduction
from ..ops.memory import Read, Sorted, Stage, Write
from ..ops.reduce import Reduce
from ..runtime.geometry import Geometry, Groups

_SHORT_ROW = 256  # elements: a longer row loses little at its ends
_WORTH_JOINING = 1 << 13  # elements: fewer take less time than the call does


def alike_dims(program: Program, geometry: Geometry, named: Collection[Dim]) -> Groups:
    """Groups of which each op has all or none, and uses no size or position. The `named` are in none."""
    ops = list(program.body.walk())
    buffers = *geometry.strides, *program.buffers()
    shapes = [*dict.fromkeys([*(x.dims for x in buffers), *(op.dims for op in ops)])]
    told_apart = {*named, *(dim for op in ops for dim in _told_apart(op))}
    groups = defaultdict[tuple[bool, ...], list[Dim]](list)
    for dim in union(*shapes):
        if dim not in told_apart:
            groups[tuple(dim in dims for dims in shapes)].append(dim)
    return tuple(tuple(group) for group in groups.values() if len(group) > 1)


def _told_apart(op: Op) -> Iterator[Dim]:
    if isinstance(op, Indexed):
        yield from op.indexing.at
        viewed = op.source.dims if isinstance(op, Take) else (op.reads or op.writes or op).dims
        yield from (x for dim, axis in zip(viewed, op.indexing.axes) if axis != (dim,) for x in (dim, *axis))
    elif isinstance(op, Parameter):
        yield from [op.source.name] * (op.source.kind == "size")
    elif isinstance(op, Reduction):
        yield from filter(None, [op.body.dim])
    elif isinstance(op, Sorted) or not isinstance(
        op, (*POINTWISE, Read, Write, Reduce, Stage, Argument, GetResult)
    ):
        yield from union(op.dims, *(x.dims for x in op.operands))
        yield from (x for x in op.attributes().values() if isinstance(x, str))


def worth_joining(groups: Groups, geometry: Geometry) -> Groups:
    """Those that would lengthen short rows of a large tensor."""

    def is_worth(group: tuple[Dim, ...]) -> bool:
        after = geometry.joined((group,))
        large = (x for x in geometry.strides if math.prod(geometry.shape(x)) >= _WORTH_JOINING)
        return any(_row(geometry, x) < min(_SHORT_ROW, _row(after, x)) for x in large)

    return tuple(filter(is_worth, groups))


def _row(geometry: Geometry, buffer: Buffer) -> int:
    axes = zip(geometry.shape(buffer), geometry.strides[buffer])
    return max((size for size, stride in axes if stride == 1), default=1)
