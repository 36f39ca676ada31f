"""Moves reductions into a launch of their own, which leaves partial results for the next to combine.

The parts are a new dimension. The loop over the reduced dimension gets bounds that vary along it, and
from there the kernel is one like any other.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..analysis.patterns import match_pattern
from ..ir.core import Buffer, Op, Program, Type, union, uses, without
from ..ir.dtypes import i1
from ..ir.layout import Dim
from ..ops.elementwise import unbroadcast
from ..ops.leaves import index, size
from ..ops.loop import GetResult, Reduction, add_loop, add_results
from ..ops.memory import Stage, Write, read, write
from ..ops.reduce import REFERENCES, Contraction, combining_function, identity, reduce
from .base import Pass
from .canonicalize import canonicalize


class Parts(NamedTuple):
    """`reduced` is cut into `number` parts along `dim`, each a multiple of `granule` long."""

    reduced: Dim
    dim: Dim
    number: int
    granule: int


def carried_functions(loop: Reduction) -> list[str] | None:
    """The function that joins each iter_arg to a tile's term. None if some iter_arg is used otherwise."""
    counts = uses(loop.body)
    functions = []
    for iter_arg, yielded in zip(loop.iter_args, loop.body.yields):
        step = unbroadcast(yielded)
        function = next((name for name in REFERENCES if match_pattern(step, (name, iter_arg, Op))), None)
        function = "add" if match_pattern(step, ("sub", iter_arg, Op)) else function
        if function is None or {counts[iter_arg], counts[step], counts[yielded]} != {1}:
            return None
        functions.append(function)
    return functions


def computing(program: Program, values: Mapping[Op, Buffer], loop: Reduction | None = None) -> Program:
    """The program that writes `values` to their buffers. Of the old effects, only those in `loop` stay."""
    return canonicalize(_Computing(program, values, set(loop.body.walk()) if loop else ()).run())


def in_one_loop(program: Program, dim: Dim, step: int | None) -> Program:
    """For a program that only writes contractions over `dim`: the same, as the results of a loop."""
    return canonicalize(_InOneLoop(program, dim, step).run())


def in_parts(program: Program, parts: Parts) -> Program:
    """For a program that only writes the results of its loop over the reduced dimension."""
    return canonicalize(_InParts(program, parts).run())


def resuming(program: Program, values: Mapping[Op, Buffer], loop: Reduction | None = None) -> Program:
    """The program, with `values` taken from the buffers in which an earlier launch left them."""
    return canonicalize(_Resuming(program, values, loop).run())


def with_parts(buffer: Buffer, parts: Parts) -> Buffer:
    return buffer._replace(dims=(parts.dim, *buffer.dims))


class _Computing(Pass):
    def __init__(self, program: Program, values: Mapping[Op, Buffer], kept: Collection[Op]) -> None:
        super().__init__(program)
        self.values, self.kept = values, kept

    def rewrite(self, op: Op) -> Op:
        if op.has_effect and op not in self.kept:
            return op
        new = self.copy(op)
        if op in self.values:
            self.add(write(new, self.constant(True, i1), self.values[op]))
        return new


class _InOneLoop(Pass):
    def __init__(self, program: Program, dim: Dim, step: int | None) -> None:
        super().__init__(program)
        self.dim, self.step = dim, step

    def run(self) -> Program:
        add, ops = self.add, self.program.body.ops
        writes = [op for op in ops if isinstance(op, Write)]
        values = [op.value for op in writes]
        functions = [combining_function(value) for value in values if isinstance(value, Contraction)]

        def body(_: Op, *iter_args: Op) -> list[Op]:
            self.copy_ops([op for op in ops if op not in writes])
            return [
                self.apply(f, iter_arg, self.new[x]) for f, iter_arg, x in zip(functions, iter_args, values)
            ]

        inits = [self.filled(identity(f, x.dtype), x.type) for f, x in zip(functions, values)]
        bounds = self.constant(0), add(size(self.dim))
        loop = add_loop(self.builder, bounds, self.step, inits, body, self.dim)
        for op, result in zip(writes, add_results(self.builder, loop)):
            add(write(result, self.constant(True, i1), op.buffer))
        return Program(self.program.name, self.builder.finish())


class _InParts(Pass):
    def __init__(self, program: Program, parts: Parts) -> None:
        super().__init__(program)
        self.parts = parts

    def rewrite(self, op: Op) -> Op:
        parts = self.parts
        if isinstance(op, Reduction) and op.body.dim == parts.reduced:
            return self._loop(op)
        if isinstance(op, Write):
            buffer = with_parts(op.buffer, parts) if op in self.program.body.ops else op.buffer
            return self.copy(op, buffer=buffer)
        gains = (
            any(parts.dim in self.new[operand].dims for operand in op.operands)
            or (isinstance(op, Contraction) and parts.reduced in op.contracted)
            or (isinstance(op, GetResult) and op.source.body.dim == parts.reduced)
        )
        return self.copy(op, type=self._widened(op.type) if gains else op.type)

    def _loop(self, loop: Reduction) -> Op:
        add, (reduced, dim, count, granule) = self.add, self.parts

        def apply(function: str, a: Op, b: Op | int) -> Op:
            return self.apply(function, a, self.constant(b) if isinstance(b, int) else b)

        granules = apply("quotient", apply("add", add(size(reduced)), count * granule - 1), count * granule)
        length = apply("mul", granules, granule)
        start = apply("mul", add(index(dim)), length)
        carried = zip(carried_functions(loop) or [], loop.iter_args)
        inits = [self.filled(identity(f, x.dtype), self._widened(x.type)) for f, x in carried]
        return self.copy(loop, start=start, stop=apply("add", start, length), init_args=inits)

    def _widened(self, type: Type) -> Type:
        return type._replace(dims=union((self.parts.dim,), type.dims))


class _Resuming(Pass):
    def __init__(self, program: Program, values: Mapping[Op, Buffer], loop: Reduction | None) -> None:
        super().__init__(program)
        self.values, self.loop = values, loop

    def rewrite(self, op: Op) -> Op:
        add = self.add
        if op is self.loop:
            return op
        if op not in self.values:
            return self.copy(op)
        value = add(read(self.values[op]))
        parts = without(value.dims, op.dims)
        if isinstance(op, GetResult) and self.loop is not None:
            function, init = (carried_functions(self.loop) or [])[op.res_idx], self.loop.init_args[op.res_idx]
            return self.apply(function, self.new[init], add(reduce(function, value, parts)))
        if isinstance(op, Contraction) and parts:
            return add(reduce(combining_function(op), value, parts))
        return add(op.replace(operands=(value,))) if isinstance(op, Stage) else value
