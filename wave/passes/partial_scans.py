"""Scans a long row in parts, by three launches: each part's total, a scan of the totals, and each part again.

The last launch goes through its part tile by tile, from the carry that the second has left. What the program
computes from the scan position by position is done there too, so that the scan itself need not be stored.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ..analysis.dependents import inputs
from ..analysis.patterns import match_pattern
from ..ir.core import Buffer, Op, Program, Type, without
from ..ir.dtypes import i1
from ..ops.elementwise import POINTWISE, broadcast, broadcast_dims
from ..ops.indexed import Gather, Take, plain_indexing
from ..ops.leaves import index, size
from ..ops.memory import Stage, Write, read, write
from ..ops.mma import is_reproducible
from ..ops.reduce import REFERENCES, Contraction, reduce
from ..ops.scan import Scan
from .base import Pass
from .canonicalize import canonicalize
from .partials import InOneLoop, Parts, computing, contractions_in_parts


class Consumers(NamedTuple):
    """What the last launch does with a scan."""

    writes: list[Op]
    contractions: list[Op]
    stored: list[Op]
    """The scan's own results, where the program needs them for more than those two."""


def results_of_scan(program: Program, scan: Scan) -> list[Scan]:
    """Each result that the program uses is an op of its own."""
    return [op for op in program.body.ops if isinstance(op, Scan) and op.combiner is scan.combiner]


def consumers(program: Program, scan: Scan, late: set[Op]) -> Consumers:
    """`late` are the values that the last launch cannot compute."""
    ops, results = program.body.ops, results_of_scan(program, scan)
    streamed, writes, contractions = set[Op](results), list[Op](), list[Op]()
    touched = [op.reads or op.writes for op in program.body.walk()]
    for op in (op for op in ops if not streamed.isdisjoint(inputs(op))):
        is_ready = late.isdisjoint(op.operands)
        if is_ready and isinstance(op, (*POINTWISE, Stage)):
            streamed.add(op)
        elif is_ready and type(op) is Write and touched.count(op.buffer) == 1:
            writes.append(op)
        elif (
            is_ready and isinstance(op, Contraction) and scan.dim in op.contracted and not is_reproducible(op)
        ):
            contractions.append(op)
        else:
            return Consumers([], [], [op for op in ops if isinstance(op, Stage) and op.source in results])
    return Consumers(writes, contractions, [])


def totalling(program: Program, scan: Scan, parts: Parts, totals: Sequence[Buffer]) -> Program:
    """The first launch. It adds the parts to the dimensions of `totals`."""
    if functions := _plain_functions(scan):
        reducing = canonicalize(_Reducing(program, scan, functions, totals).run())
        return contractions_in_parts(reducing, parts, parts.granule)
    alone = computing(program, {scan: Buffer("unwritten", scan.dims, scan.dtype)})
    return canonicalize(_Totalling(alone, scan, parts, totals).run())


def carrying(program: Program, scan: Scan, totals: Sequence[Buffer], carries: Sequence[Buffer]) -> Program:
    """The second launch: `carries` are the scan of `totals`."""
    return canonicalize(_Carrying(program, scan, totals, carries).run())


def finishing(program: Program, scan: Scan, parts: Parts, carries: Sequence[Buffer]) -> Program:
    """The last launch, from a program that computes only the scan's consumers."""
    return canonicalize(_Finishing(program, scan, parts, carries).run())


def _plain_functions(scan: Scan) -> list[str] | None:
    """The function that joins each value, if a part's total is an ordinary reduction."""
    arguments, functions = scan.combiner.arguments, []
    for left, right, joined in zip(arguments, arguments[scan.count :], scan.combiner.yields):
        functions += [name for name in REFERENCES if match_pattern(joined, (name, left, right))]
    return functions if len(functions) == scan.count and all(x.dtype != i1 for x in scan.values) else None


class _Reducing(Pass):
    def __init__(
        self, program: Program, scan: Scan, functions: Sequence[str], totals: Sequence[Buffer]
    ) -> None:
        super().__init__(program)
        self.scan, self.functions, self.totals = scan, functions, totals

    def rewrite(self, op: Op) -> Op:
        if op is self.scan:
            for function, value, buffer in zip(self.functions, self.scan.values, self.totals):
                terms = self.add(broadcast(self.new[value], op.dims))
                total = self.add(reduce(function, terms, [self.scan.dim]))
                self.add(write(total, self.constant(True, i1), buffer))
        return self.omitted() if op.writes else self.copy(op)


class _Carrying(Pass):
    def __init__(
        self, program: Program, scan: Scan, totals: Sequence[Buffer], carries: Sequence[Buffer]
    ) -> None:
        super().__init__(program)
        self.scan, self.totals, self.carries = scan, totals, carries

    def rewrite(self, op: Op) -> Op:
        if op is self.scan:
            totals = [self.add(read(buffer)) for buffer in self.totals]
            for res_idx, (total, buffer) in enumerate(zip(totals, self.carries)):
                carry = self.copy(op, values=totals, type=total.type, dim=total.dims[0], res_idx=res_idx)
                self.add(write(self.add(Stage(carry.type, (carry,))), self.constant(True, i1), buffer))
        return self.omitted() if op.writes else self.copy(op)


class _ScanInLoop(InOneLoop, ABC):
    """The loop carries all that precedes a tile, and for a sum also what rounding has left out of that."""

    def __init__(self, program: Program, scan: Scan, parts: Parts, buffers: Sequence[Buffer]) -> None:
        super().__init__(program, parts, parts.granule)
        self.results, self.buffers = results_of_scan(program, scan), buffers

    @abstractmethod
    def first_carry(self) -> list[Op]: ...

    @abstractmethod
    def origin(self) -> Op:
        """Where the scan begins. Its function need not have an identity, so that tile takes no carry."""

    def more_inits(self) -> list[Op]:
        carry = self.first_carry()
        return [*carry, *(self.filled(0, x.type) for x in carry if self.results[0].is_float_sum)]

    def copy_tile(self, ops: Sequence[Op], position: Op, more: Sequence[Op]) -> list[Op]:
        self.position, self.carried, self.yields = position, more, list[Op]()
        self.copy_ops(ops)
        return self.yields

    def rewrite(self, op: Op) -> Op:
        if isinstance(op, Stage) and op.source in self.results:
            return self.new[op.source]
        if not (isinstance(op, Scan) and op in self.results):
            return super().rewrite(op)
        new, carry = self.on_new_operands(op), self.carried[: op.count]
        types = [Type(op.dims, x.dtype) for x in op.values]
        tiles = [self.add(Stage(x, (self.copy(op, type=x, res_idx=i),))) for i, x in enumerate(types)]
        has_carry = self.apply("lt", self.origin(), self.position)
        self.yields = self.yields or self._next_carry(new, [*map(self._last, tiles)], has_carry)
        joined = new.combine(carry, tiles, new.captured, self._replayed)
        return self.apply("where", has_carry, joined[op.res_idx], tiles[op.res_idx])

    def _next_carry(self, scan: Scan, total: list[Op], has_carry: Op) -> list[Op]:
        if scan.is_float_sum:
            exact = [(x, self.constant(0, x.dtype)) for x in (*total, *scan.captured)]
            joined = scan.combine_compensated(self.builder, self.carried, exact, self._replayed)
            total = [*total, *(nothing for _, nothing in exact[: scan.count])]
        else:
            joined = scan.combine(self.carried, total, scan.captured, self._replayed)
        chosen = (self.apply("where", has_carry, *pair) for pair in zip(joined, total))
        return [self.add(broadcast(x, old.dims)) for x, old in zip(chosen, self.carried)]

    def _last(self, tile: Op) -> Op:
        dim, end = self.parts.reduced, self.apply("add", self.position, self.constant(self.parts.granule))
        last = self.apply("add", self.apply("minimum", end, self.add(size(dim))), self.constant(-1))
        type = Type(without(tile.dims, [dim]), tile.dtype)
        return self.add(Take(type, (tile, self.constant(True, i1), last), plain_indexing(tile.dims, [dim])))

    def _replayed(self, op: Op, operands: Sequence[Op]) -> Op:
        return self.add(op.replace(type=Type(broadcast_dims(operands), op.dtype), operands=tuple(operands)))


class _Totalling(_ScanInLoop):
    def first_carry(self) -> list[Op]:
        return [self.filled(0, self.widened(Type(x.dims, x.dtype))) for x in self.buffers]

    def origin(self) -> Op:
        return self.bounds[0]

    def rewrite(self, op: Op) -> Op:
        return self.omitted() if op.writes else super().rewrite(op)

    def write_results(self, results: Sequence[Op], buffers: Sequence[Buffer]) -> None:
        super().write_results(results, self.buffers)


class _Finishing(_ScanInLoop):
    def first_carry(self) -> list[Op]:
        before = self.apply("add", self.add(index(self.parts.dim)), self.constant(-1))
        operands = self.apply("lt", self.constant(-1), before), before
        return [
            self.add(Gather(Type(x.dims, x.dtype), operands, x, plain_indexing(x.dims, [self.parts.dim])))
            for x in self.buffers
        ]

    def origin(self) -> Op:
        return self.constant(0)
