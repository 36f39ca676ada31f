"""Which values depend on the arguments whose gradients are wanted. No other value gets a gradient."""

from __future__ import annotations

from collections.abc import Collection

from ..analysis.sites import sites
from ..ir.core import Buffer, Op, Program, RegionOp
from ..ops.elementwise import Bitcast, Detach, Elementwise
from ..ops.leaves import Parameter
from ..ops.loop import GetResult
from ..ops.memory import Clear, Write


def late_reads(program: Program) -> set[Op]:
    """The reads that may see what the kernel has written: those after a write, or in a loop with one."""
    written, late = set[Buffer | None](), set[Op]()
    for top in program.body.ops:
        ops = [top, *top.body.walk()] if isinstance(top, RegionOp) else [top]
        written.update(op.writes for op in ops if op.writes and not isinstance(op, Clear))
        late.update(op for op in ops if op.reads in written)
    return late


def active_values(program: Program, wanted: Collection[str]) -> set[Op]:
    """Also the writes of such values."""
    late, active, tainted = late_reads(program), set[Op](), set[Buffer]()
    ops = [site.op for site in sites(program.body)]

    def is_active(op: Op) -> bool:
        if isinstance(op, Write):
            return op.value in active
        if not op.dtype.is_floating_point or isinstance(op, Detach | Bitcast):
            return False
        if isinstance(op, Parameter):
            return op.source.name in wanted
        if op.reads:
            return op.reads.name in wanted or (op in late and op.reads in tainted)
        if isinstance(op, GetResult):
            return op.source.iter_args[op.res_idx] in active
        return not (active.isdisjoint(op.operands) or (isinstance(op, Elementwise) and not op.derivative))

    count = -1
    while count < (count := len(active)):  # each round carries the news once more around the loops
        for op in ops:
            if isinstance(op, RegionOp):
                carried = zip(op.iter_args, op.init_args, op.body.yields)
                active.update(x for x, *sources in carried if not active.isdisjoint(sources))
            elif is_active(op):
                active.add(op)
                tainted.update(filter(None, [op.writes]))
    return active
