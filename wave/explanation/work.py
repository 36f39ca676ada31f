"""The bytes and FLOPs of a call, which no schedule changes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping

from ..analysis.sites import Site
from ..analysis.workload import Workload
from ..ir.core import Buffer, Program, union
from ..ir.launch import ceil_div
from ..ir.layout import Dim
from ..ops.elementwise import Elementwise, is_call
from ..ops.mma import Mma
from ..ops.reduce import Reduce
from ..ops.scan import Scan
from ..wording import spelled_bytes
from .spelling import named


def work_table(
    program: Program, sizes: Mapping[Dim, int], hidden: Collection[Buffer]
) -> dict[str, list[str]]:
    """A function such as `exp` counts as one, and a multiply-add as two."""
    workload = Workload(program, sizes)

    def size_of(buffers: Iterable[Buffer | None]) -> str:
        return spelled_bytes(sum(workload.points(x.dims) * x.dtype.itemsize for x in {*buffers} if x))

    def points(site: Site) -> int:
        iterations = (ceil_div(sizes[dim], step) for dim, step in site.steps.items() if dim not in site.space)
        return workload.points(site.space) * math.prod(iterations)

    products = 2 * sum(points(site) for site in workload.sites if isinstance(site.op, Mma))
    others = sum(
        points(site)
        for site in workload.sites
        if isinstance(site.op, Elementwise | Reduce | Scan) and site.op.dtype.is_floating_point
        if not is_call(site.op, "where")
    )
    read = size_of(site.op.reads for site in workload.sites)
    bounded = union(
        [named(loop.body.dim or "") for loop in workload.loops if not loop.covers_dim or loop.early_exit]
    )
    return {
        "bytes": [f"{read} in the tensors read, {size_of(program.written() - {*hidden})} in those written"],
        "FLOPs": [
            f"{products:,} in products, {others:,} others",
            *[f"if the loops over {', '.join(bounded)} had no bounds"] * bool(bounded),
        ],
    }
