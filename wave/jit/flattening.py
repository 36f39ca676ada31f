"""Joins the axes of `...` into one, where a kernel cannot tell them apart.

To an elementwise kernel, contiguous tensors of shape [64, 8, 3, 3] are as good as [1, 1, 1, 4608], whose
rows fill whole vectors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from ..ir.core import Argument, Buffer, Op, Program, RegionOp, union
from ..ir.layout import Dim
from ..ops.elementwise import POINTWISE
from ..ops.indexed import Indexed, plain_indexing
from ..ops.leaves import Parameter
from ..ops.loop import GetResult, Reduction
from ..ops.memory import Read, Write
from ..ops.reduce import Reduce
from ..runtime.geometry import Geometry


def treats_as_one(program: Program, dims: Sequence[Dim]) -> bool:
    """Whether each op has all of `dims` or none, and uses neither their sizes nor positions along them."""
    joined = set(dims)

    def is_blind(op: Op) -> bool:
        if isinstance(op, Parameter):
            return op.source.kind != "size" or op.source.name not in joined
        if isinstance(op, RegionOp) and op.body.dim in joined:
            return False
        buffer = op.reads or op.writes
        stored = joined.intersection(buffer.dims if buffer else ())
        if buffer and stored and isinstance(op, Indexed) and op.indexing != plain_indexing(buffer.dims):
            return False
        present = [stored, *(joined.intersection(x.dims) for x in (op, *op.operands))]
        kinds = (*POINTWISE, Read, Write, Reduce, Reduction, Argument, GetResult)
        return not any(present) or (isinstance(op, kinds) and all(x in (joined, set()) for x in present))

    return all(map(is_blind, program.body.walk()))


def flattened(geometry: Geometry, dims: Sequence[Dim]) -> Geometry:
    """With all of `dims` in the last of them, unless some tensor's strides forbid that."""
    sizes, long = geometry.sizes, [dim for dim in dims if geometry.sizes[dim] > 1]
    if not long:
        return geometry
    strides: dict[Buffer, tuple[int, ...]] = {}
    for buffer, given in geometry.strides.items():
        by_dim = dict(zip(buffer.dims, given))
        if by_dim.keys() & set(dims):
            if union(buffer.dims, dims) != buffer.dims:
                return geometry
            if any(by_dim[a] != by_dim[b] * sizes[b] for a, b in pairwise(long)):
                return geometry
            by_dim |= dict.fromkeys(dims, 0) | {dims[-1]: by_dim[long[-1]]}
        strides[buffer] = tuple(by_dim.values())
    joined = dict.fromkeys(dims, 1) | {dims[-1]: math.prod(sizes[dim] for dim in dims)}
    return geometry._replace(sizes={**sizes, **joined}, strides=strides)
