"""Writes the loop for a group of reductions, and what mends their results after it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from ...analysis.dependents import cone, varies
from ...ir.core import Argument, Op, Program, postorder, union, without
from ...ir.dtypes import i1, i32, i64
from ...ir.layout import Dim
from ...ops.elementwise import broadcast, is_call
from ...ops.indexed import Indexed
from ...ops.leaves import constant, size
from ...ops.loop import add_loop, add_results
from ...ops.reduce import Contraction, Reduce, combining_function, identity, reduce
from ..base import Pass
from .conditions import knowing, truths
from .expressions import Carried, as_dtype, call
from .groups import Group
from .intervals import Interval, intersection
from .masks import Mask
from .repairs import Linear, Peak, Term


def with_loop(program: Program, group: Group) -> Program:
    return _WithLoop(program, group).run()


class _WithLoop(Pass):
    def __init__(self, program: Program, group: Group) -> None:
        super().__init__(program)
        self.group, self.dims = group, (*group.outer, group.dim)
        self.interval = functools.reduce(intersection, (mask.interval for mask in group.masks), Interval())
        self.known = knowing(mask.fact for mask in group.masks if mask.interval.is_exact)
        """What holds everywhere within the bounds."""
        self.carried: dict[object, Carried] = {}
        for peak in group.peaks:
            # It starts finite, so that a tile of -inf gives no NaN.
            self.carried[peak] = Carried(torch.finfo(peak.old.dtype).min, peak.old, peak.top)
            self._result(peak.total, peak)
        self.results = {op: self._finished(op, term) for op, term in group.terms.items()}
        self.has_loop = False

    def rewrite(self, op: Op) -> Op:
        if op not in self.results:
            return self.copy(op)
        if not self.has_loop:
            self._add_loops()
        return self.add(broadcast(self._computed([self.results[op]], self.new)[0], op.dims))

    # What the loop carries, and what becomes of that.

    def _result(self, op: Contraction, peak: Peak | None = None) -> Op:
        """The reduction of all tiles. With a peak it is a sum, and measured from that."""
        if op.key() not in self.carried:
            old, function = Argument(op.type, ()), combining_function(op)
            decay = peak and as_dtype(peak.exponential(peak.old, peak.top), op.dtype)
            new = call(function, call("mul", old, decay) if decay else old, op)
            self.carried[op.key()] = Carried(identity(function, op.dtype), old, new)
        return self._with_skipped(op, self.carried[op.key()].old)

    def _with_skipped(self, op: Contraction, result: Op) -> Op:
        function = combining_function(op)
        for mask in (mask for mask in self.group.masks if op in mask.skipped):
            term = call("where", self._skips(mask), mask.skipped[op], identity(function, op.dtype))
            result = call(function, result, term)
        return result

    def _skips(self, mask: Mask) -> Op:
        start, stop = self._ends(mask.interval)
        return call("or", call("lt", 0, start), call("lt", stop, size(self.group.dim)))

    def _ends(self, interval: Interval) -> tuple[Op, Op]:
        return interval.start or constant(0, i64), interval.stop or size(self.group.dim)

    def _maximum(self, peak: Peak) -> Op:
        """The greatest score weighs 1, so a total of 0 says that the peak is still what it began as."""
        is_empty = call("eq", self._result(peak.total, peak), 0)
        return call("where", is_empty, -math.inf, peak.old)

    def _finished(self, op: Contraction, term: Term) -> Op:
        tile, repair, summary = term
        peak = next((peak for peak in self.group.peaks if peak.of_tile.key() == tile.key()), None)
        if summary:
            self.carried.update((x.old, x) for x in summary.carried)
            result = summary.result
        elif peak:
            result = self._with_skipped(peak.of_tile, self._maximum(peak))
        else:
            result = self._result(tile, repair and repair.peak)
        if repair:
            result = self._repaired(result, repair, tile)
        rest = without(op.contracted, tile.contracted)
        return reduce(op.function, result, rest) if rest and isinstance(op, Reduce) else result

    def _repaired(self, result: Op, repair: Linear, tile: Contraction) -> Op:
        if repair.peak and repair.shift:
            maximum = self._maximum(repair.peak)
            weighs_all = not any(isinstance(step, Op) for step in repair.steps)
            if weighs_all:
                maximum = self._with_skipped(repair.peak.of_tile, maximum)
            factor = as_dtype(repair.peak.exponential(maximum, repair.shift), result.dtype)
            result = call("mul", result, factor)
            if not repair.overflows_alike:
                result = call("where", call("eq", maximum, math.inf), factor, result)
        for step in repair.steps:
            if isinstance(step, Op):
                result = call("where", self._somewhere(step, tile), result, 0)
            else:
                result = step(result)
        return result

    def _somewhere(self, selected: Op, tile: Contraction) -> Op:
        """Whether the condition holds at some position within the row's bounds."""
        parts, (start, stop) = postorder([selected], lambda x: x.dtype != i1), self._ends(self.interval)
        if truths(parts, self.known).get(selected):
            return call("lt", call("maximum", start, 0), call("minimum", stop, size(self.group.dim)))
        dims = union(selected.dims, tile.contracted, start.dims, stop.dims)
        flags = broadcast(as_dtype(selected, i32), dims)
        return call("lt", 0, self._result(reduce("maximum", flags, tile.contracted)))

    # The loop itself.

    def _add_loops(self) -> None:
        carried, ops = list(self.carried.values()), set(self.program.body.ops)
        location = self.builder.location

        def is_steady(x: Op) -> bool:
            return x in ops and not varies(x, self.dims)

        bounds = self._ends(self.interval)
        steady = list(filter(is_steady, postorder([*bounds, *(x.new for x in carried)], is_steady)))
        self.copy_ops([op for op in postorder(steady, self.new.__contains__) if op not in self.new])
        self.builder.location = location
        outside = {op: self.new[op] for op in steady}

        def tile(_: Op, *iter_args: Op) -> list[Op]:
            values = outside | {x.old: iter_arg for x, iter_arg in zip(carried, iter_args)}
            yields = self._computed([x.new for x in carried], values, is_within_bounds=True)
            return [self.add(broadcast(x, iter_arg.dims)) for x, iter_arg in zip(yields, iter_args)]

        def loops(outer: Sequence[Dim], inits: Sequence[Op]) -> list[Op]:
            if not outer:
                ends = self._computed(bounds, dict(outside))
                return add_results(
                    self.builder, add_loop(self.builder, ends, None, inits, tile, self.group.dim)
                )
            ends = [self.constant(0), self.add(size(outer[0]))]
            loop = add_loop(self.builder, ends, 1, inits, lambda _, *rest: loops(outer[1:], rest), outer[0])
            return add_results(self.builder, loop)

        results = loops(self.group.outer, [self.filled(x.init, x.old.type) for x in carried])
        self.new.update(zip((x.old for x in carried), results))
        self.has_loop = True

    def _computed(
        self, roots: Sequence[Op], values: dict[Op, Op], is_within_bounds: bool = False
    ) -> list[Op]:
        """Adds the expressions where the builder stands. `values` has what is there already."""
        ops = [op for op in postorder(roots, values.__contains__) if op not in values]
        settled = truths(postorder(roots, lambda _: False), self.known) if is_within_bounds else {}
        # A tile reaches past a row's bounds, and there too an address must be safe.
        addressing = set(cone([x for op in ops if isinstance(op, Indexed) for x in op.operands], self.dims))
        for op in ops:
            operands = [values[x] for x in op.operands]
            if op not in addressing and is_call(op, "where", "and", "or"):
                for i, x in enumerate(op.operands[: 1 if is_call(op, "where") else 2]):
                    if x in settled:
                        operands[i] = self.add(broadcast(self.constant(settled[x], i1), x.dims))
            values[op] = self.add(op.replace(operands=tuple(operands)))
        return [values[x] for x in roots]
