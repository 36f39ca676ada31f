"""Moves reductions into a launch of their own, which leaves partial results for the next to combine.

The parts are a new dimension. The loop over the reduced dimension gets bounds that vary along it, and
from there the kernel is one like any other.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from ..analysis.dependents import dependents
from ..analysis.merges import Merge, Peak, merges
from ..ir.builder import Builder
from ..ir.core import Buffer, Op, Program, Type, postorder, union, without
from ..ir.dtypes import i1, i64
from ..ir.layout import Dim
from ..ops.elementwise import Elementwise, broadcast, elementwise, uniform_value
from ..ops.indexed import Take
from ..ops.leaves import constant, constant_value, index, size
from ..ops.loop import GetResult, Reduction, add_loop, add_results, get_result
from ..ops.memory import Stage, Write, read, write
from ..ops.reduce import Contraction, combining_function, identity, reduce
from .base import Pass
from .canonicalize import canonicalize


class Parts(NamedTuple):
    """`reduced` is cut into `number` parts along `dim`, at multiples of `granule`.

    Their lengths differ by one granule at most. With fewer granules than parts, the last parts are empty.
    """

    reduced: Dim
    dim: Dim
    number: int
    granule: int


def results_of(loop: Reduction) -> list[Op]:
    """Stand-ins for all of a loop's results, since a merge may need one that the program does not use."""
    return [get_result(loop, res_idx) for res_idx in range(len(loop.init_args))]


def computing(program: Program, values: Mapping[Op, Buffer], effects: Collection[Op] = ()) -> Program:
    """The program that writes `values` to their buffers. Of the old effects, only `effects` stay."""
    return canonicalize(_Computing(program, values, effects).run())


def contractions_in_parts(program: Program, parts: Parts, step: int | None) -> Program:
    """For a program that writes contractions over the reduced dimension."""
    return canonicalize(InOneLoop(program, parts, step).run())


def loop_in_parts(program: Program, parts: Parts, follows_bounds: bool) -> Program:
    """For a program that writes the results of its loop over the reduced dimension.

    With `follows_bounds`, each row's own range is divided, and not the whole dimension.
    """
    return canonicalize(_LoopInParts(program, parts, follows_bounds).run())


def resuming(program: Program, values: Mapping[Op, Buffer], done: Collection[Op] = ()) -> Program:
    """The program, with `values` taken from where an earlier launch left them, and without the ops `done`."""
    return canonicalize(_Resuming(program, values, done).run())


def with_parts(buffer: Buffer, parts: Parts) -> Buffer:
    return buffer._replace(dims=(parts.dim, *buffer.dims))


def bounds_of_parts(builder: Builder, parts: Parts, start: Op, stop: Op) -> tuple[Op, Op]:
    """Together they cover the granules that a range of positions touches."""
    part = builder.add(index(parts.dim))

    def apply(function: str, a: Op, b: Op | int) -> Op:
        return builder.add(
            elementwise(function, a, builder.add(constant(b, i64)) if isinstance(b, int) else b)
        )

    first = apply("quotient", start, parts.granule)
    end = apply("quotient", apply("add", stop, parts.granule - 1), parts.granule)
    granules = apply("maximum", apply("sub", end, first), parts.number)

    def beginning(part: Op) -> Op:
        before = apply("quotient", apply("mul", part, granules), parts.number)
        return apply("mul", apply("add", before, first), parts.granule)

    return beginning(part), beginning(apply("add", part, 1))


class _Computing(Pass):
    def __init__(self, program: Program, values: Mapping[Op, Buffer], effects: Collection[Op]) -> None:
        super().__init__(program)
        self.values, self.effects = values, effects

    def rewrite(self, op: Op) -> Op:
        if op.writes and op not in self.effects:
            return self.omitted()
        new = self.new[op] = self.copy(op)
        for value, buffer in self.values.items():
            if op is (value.source if isinstance(value, GetResult) else value):
                self.add(write(new if value is op else self.copy(value), self.constant(True, i1), buffer))
        return new


class _InParts(Pass):
    """A contraction over the reduced dimension gains the parts, and so does all that follows from it."""

    def __init__(self, program: Program, parts: Parts) -> None:
        super().__init__(program)
        self.parts = parts

    def rewrite(self, op: Op) -> Op:
        gains = any(self.parts.dim in self.new[operand].dims for operand in op.operands) or (
            isinstance(op, Contraction) and self.parts.reduced in op.contracted
        )
        return self.copy(op, type=self.widened(op.type) if gains and not op.has_effect else op.type)

    def widened(self, type: Type) -> Type:
        return type._replace(dims=union((self.parts.dim,), type.dims))

    def write_partial(self, value: Op, buffer: Buffer) -> Op:
        return self.add(write(value, self.constant(True, i1), with_parts(buffer, self.parts)))

    def divided(self, start: Op, stop: Op) -> tuple[Op, Op]:
        return bounds_of_parts(self.builder, self.parts, start, stop)


class InOneLoop(_InParts):
    """All that has the reduced dimension goes into a loop, whose first iter_args are the contractions."""

    def __init__(self, program: Program, parts: Parts, step: int | None) -> None:
        super().__init__(program, parts)
        self.step = step

    def run(self) -> Program:
        dim, ops = self.parts.reduced, self.program.body.ops
        inside = dependents(self.program.body, lambda op: dim in op.space)
        writes = [op for op in ops if isinstance(op, Write) and op in inside and dim not in op.space]
        terms = [
            (combining_function(op.value), op.value) for op in writes if isinstance(op.value, Contraction)
        ]

        def body(position: Op, *iter_args: Op) -> list[Op]:
            tile = [op for op in ops if op in inside and op not in writes]
            more = self.copy_tile(tile, position, iter_args[len(terms) :])
            return [*(self.apply(f, old, self.new[x]) for (f, x), old in zip(terms, iter_args)), *more]

        self.copy_ops([op for op in ops if op not in inside])
        self.bounds = self.divided(self.constant(0), self.add(size(dim)))
        inits = [self.filled(identity(f, x.dtype), self.widened(x.type)) for f, x in terms]
        loop = add_loop(self.builder, self.bounds, self.step, [*inits, *self.more_inits()], body, dim)
        self.write_results(add_results(self.builder, loop), [op.buffer for op in writes])
        return Program(self.program.name, self.builder.finish())

    def more_inits(self) -> list[Op]:
        return []

    def copy_tile(self, ops: Sequence[Op], position: Op, more: Sequence[Op]) -> list[Op]:
        """Adds the loop's body, and gives the next values of the iter_args that `more_inits` began."""
        self.copy_ops(ops)
        return []

    def write_results(self, results: Sequence[Op], buffers: Sequence[Buffer]) -> None:
        for result, buffer in zip(results, buffers):
            self.write_partial(result, buffer)


class _LoopInParts(_InParts):
    def __init__(self, program: Program, parts: Parts, follows_bounds: bool) -> None:
        super().__init__(program, parts)
        self.follows_bounds = follows_bounds
        self.moved: dict[int, int] = {}
        """For each peak that gains a second iter_arg, that one's `res_idx`."""

    def rewrite(self, op: Op) -> Op:
        reduced = self.parts.reduced
        if isinstance(op, Reduction) and op.body.dim == reduced:
            return self._loop(op)
        if isinstance(op, GetResult) and op.source.body.dim == reduced:
            return self.add(get_result(self.new[op.source], self.moved.get(op.res_idx, op.res_idx)))
        if (
            isinstance(op, Write)
            and op in self.program.body.ops
            and self.parts.dim in self.new[op.value].dims
        ):
            return self.write_partial(self.new[op.value], op.buffer)
        return super().rewrite(op)

    def _loop(self, loop: Reduction) -> Op:
        """Sums start from zero, since their init_args count once. A peak's may count in every part.

        A part may begin with scores of -inf that the whole loop would have met under a finite peak, and
        `exp(-inf - -inf)` is NaN. So its peak starts finite, and a second iter_arg keeps the true maximum.
        """
        found, count = merges(loop) or [], len(loop.init_args)
        inits = [self.constant(identity(x.function, y.dtype), y.dtype) for x, y in zip(found, loop.init_args)]
        types, doubled = [self.widened(x.type) for x in loop.init_args], list[Peak]()
        for peak in dict.fromkeys(merge.peak for merge in found if merge.peak):
            init = inits[peak.res_idx] = self.new[loop.init_args[peak.res_idx]]
            if uniform_value(init) in (None, -math.inf):
                lowest = self.constant(torch.finfo(init.dtype).min, init.dtype)
                inits[peak.res_idx], self.moved[peak.res_idx] = (
                    self.apply("maximum", init, lowest),
                    len(inits),
                )
                inits.append(init)
                types.append(types[peak.res_idx])
                doubled.append(peak)

        def shaped(values: Sequence[Op]) -> list[Op]:
            return [self.add(broadcast(value, type.dims)) for value, type in zip(values, types, strict=True)]

        def body(position: Op, *iter_args: Op) -> list[Op]:
            yields = self.copy_block(loop.body, position, *iter_args[:count])
            pairs = zip(doubled, iter_args[count:])
            return shaped([*yields, *(self.apply("maximum", old, self.new[x.term]) for x, old in pairs)])

        start, stop = self._bounds(loop)
        return self.copy_region(loop, body, start=start, stop=stop, init_args=shaped(inits))

    def _bounds(self, loop: Reduction) -> tuple[Op, Op]:
        zero, whole = self.constant(0), self.add(size(self.parts.reduced))
        if loop.covers_dim:
            return self.divided(zero, whole)
        first, end = _within(self, loop)
        start, stop = self.divided(first, end) if self.follows_bounds else self.divided(zero, whole)
        start = start if constant_value(loop.start) == 0 else self.apply("maximum", start, first)
        return start, self.apply("minimum", stop, end)


def _within(rewriter: Pass, loop: Reduction) -> list[Op]:
    """The loop's new bounds, clamped to its dimension."""
    zero, whole = rewriter.constant(0), rewriter.add(size(loop.body.dim or ""))
    bounds = (rewriter.apply("maximum", rewriter.new[x], zero) for x in loop.controls)
    return [x if x is zero else rewriter.apply("minimum", x, whole) for x in bounds]


class _Resuming(Pass):
    def __init__(self, program: Program, values: Mapping[Op, Buffer], done: Collection[Op]) -> None:
        super().__init__(program)
        self.values, self.done = values, done
        self.results = {(x.source, x.res_idx): y for x, y in values.items() if isinstance(x, GetResult)}
        self.taken_from = {op.source for op in program.body.walk() if isinstance(op, Take)}

    def rewrite(self, op: Op) -> Op:
        if op in self.done:
            return op
        if isinstance(op, GetResult) and isinstance(op.source, Reduction) and op.source in self.done:
            return self.add(broadcast(self._merged(op.source, op.res_idx), op.dims))
        if op not in self.values:
            return self.copy(op)
        value = self.add(read(self.values[op]))
        if isinstance(op, Contraction) and (parts := without(value.dims, op.dims)):
            return self.add(reduce(combining_function(op), value, parts))
        return (
            self.add(op.replace(operands=(value,)))
            if isinstance(op, Stage) and op in self.taken_from
            else value
        )

    def _merged(self, loop: Reduction, res_idx: int) -> Op:
        add, merge = self.add, (merges(loop) or [])[res_idx]
        init, partial = self.new[loop.init_args[res_idx]], add(read(self.results[loop, res_idx]))
        parts = without(partial.dims, init.dims)
        if merge.moved:
            inits = {old: self.new[x] for old, x in zip(loop.iter_args, loop.init_args)}
            partials = {old: add(read(self.results[loop, i])) for i, old in enumerate(loop.iter_args)}
            sums = [i for i, x in enumerate(merges(loop) or ()) if not x.moved]
            totals = {loop.body.yields[i]: self._merged(loop, i) for i in sums}
            first, rest = (self._redone(loop, merge.moved, olds | totals) for olds in (inits, partials))
            return self.apply("add", first, add(reduce("add", rest, parts)))
        if merge.peak is None:
            return self.apply(merge.function, init, add(reduce(merge.function, partial, parts)))
        at, top = merge.peak.res_idx, self._merged(loop, merge.peak.res_idx)
        pairs = (init, self.new[loop.init_args[at]]), (partial, add(read(self.results[loop, at])))
        first, rest = (self.apply("mul", x, self._decay(loop, merge, peak, top)) for x, peak in pairs)
        total = self.apply("add", first, add(reduce("add", rest, parts)))
        if loop.covers_dim:
            return total
        # A row with an empty range keeps its init_arg, even where the decay from a peak to itself is NaN.
        return self.apply("where", self.apply("lt", *_within(self, loop)), total, init)

    def _decay(self, loop: Reduction, merge: Merge, old: Op, top: Op) -> Op:
        """The loop's own factor, with its guards, from one peak to another."""
        assert merge.peak and merge.decay
        return self._redone(loop, merge.decay, {merge.peak.old: old, merge.peak.top: top})

    def _redone(self, loop: Reduction, root: Op, values: dict[Op, Op]) -> Op:
        """An elementwise value of the loop's body, from other `values`."""
        for op in postorder([root], lambda x: x in values or x not in loop.body.ops):
            if op in values:
                continue
            if op not in loop.body.ops:
                values[op] = self.new[op]
            else:
                operands = [values[x] for x in op.operands]
                values[op] = (
                    self.apply(op.function, *operands) if isinstance(op, Elementwise) else operands[0]
                )
        return values[root]
