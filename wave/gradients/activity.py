"""Which values lie between the wanted arguments and the results that have gradients. No other gets one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from ..analysis.sites import sites
from ..ir.core import Buffer, Op, Program, RegionOp
from ..ops.elementwise import Bitcast, Broadcast, Cast, Detach, Elementwise, is_call
from ..ops.indexed import Reshape, Take
from ..ops.leaves import Parameter
from ..ops.loop import GetResult
from ..ops.memory import Clear, Read, Stage, Write
from ..ops.reduce import Reduce

_MOVES = (Cast, Broadcast, Reshape, Stage, Take, Read, Parameter)


def late_reads(program: Program) -> set[Op]:
    """The reads that may see what the kernel has written: those after a write, or in a loop with one."""
    written, late = set[Buffer | None](), set[Op]()
    for top in program.body.ops:
        ops = [top, *top.body.walk()] if isinstance(top, RegionOp) else [top]
        written.update(op.writes for op in ops if op.writes and not isinstance(op, Clear))
        late.update(op for op in ops if op.reads in written)
    return late


def active_values(program: Program, wanted: Collection[str], seeded: Collection[Buffer]) -> set[Op]:
    """Also the writes of such values. An iter_arg that leads nowhere may hold NaN, so it must be left out."""
    varied, ops = _varied(program, wanted), list(program.body.walk())
    sources: defaultdict[Op | Buffer, list[Op | Buffer]] = defaultdict(list)
    for op in ops:
        if isinstance(op, RegionOp):
            for carried, *others in zip(op.iter_args, op.init_args, op.body.yields):
                sources[carried] += others
        elif isinstance(op, Write):
            sources[op.buffer].append(op)
            sources[op].append(op.value)
        elif isinstance(op, GetResult):
            sources[op].append(op.source.iter_args[op.res_idx])
        else:
            sources[op] += [op.reads] if op.reads else op.operands
    reached, pending = set[Op | Buffer](), list[Op | Buffer](seeded)
    while pending:
        if (x := pending.pop()) not in reached and (x in varied or isinstance(x, Buffer)):
            reached.add(x)
            pending += sources[x]
    return varied & reached


def exposed_values(program: Program, active: Collection[Op]) -> set[Op]:
    """Those whose gradient is multiplied by a value of the forward's on its way to an argument.

    There a zero might meet a NaN, so it has to be known where the gradient does not exist at all.
    """
    exposed, late = set[Op](), late_reads(program)
    for op in program.body.walk():
        if isinstance(op, RegionOp):
            exposed.update(x for x in op.iter_args if x in active)
        elif op in active and (
            op in late or not (_only_passes_on(op, active) and exposed.isdisjoint(op.operands))
        ):
            exposed.add(op)
    return exposed


def _only_passes_on(op: Op, active: Collection[Op]) -> bool:
    if is_call(op, "mul", "div"):
        first, second = op.operands
        factor = first if is_call(op, "mul") and first not in active else second
        return not factor.dims and factor not in active
    is_sum = is_call(op, "add", "sub", "neg", "where") or (isinstance(op, Reduce) and op.function == "add")
    return is_sum or isinstance(op, _MOVES)


def _varied(program: Program, wanted: Collection[str]) -> set[Op]:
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
