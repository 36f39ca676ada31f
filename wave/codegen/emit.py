"""One MLIR op, or a few, for each IR op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ..ir.core import Block, Buffer, Op
from ..ir.dtypes import DType, i32, i64
from ..ops.elementwise import Broadcast, Cast, Elementwise
from ..ops.leaves import Constant, Index
from ..ops.loop import GetResult, Reduction
from ..ops.pieces import LoadPiece, Shuffle, StorePiece
from ..ops.reduce import Reduce
from ..ops.registers import Below, Prefetch
from . import elementwise
from .mlir import Value, Writer


class Access(NamedTuple):
    dtype: DType
    width: int
    offset: Value
    stride: int | Value
    mask: Value | None


class Environment(Protocol):
    """What differs between targets."""

    def load(self, buffer: Buffer, access: Access) -> Value: ...

    def store(self, buffer: Buffer, access: Access, value: Value) -> None: ...

    def prefetch(self, buffer: Buffer, offset: Value) -> None: ...

    def input(self, op: Op) -> Value:
        """The value of a parameter, or of an id within the grid."""


class Emitter:
    def __init__(self, out: Writer, environment: Environment) -> None:
        self.out, self.environment = out, environment
        self.values: dict[Op, Value] = {}
        self.results: dict[Op, list[Value]] = {}

    def block(self, block: Block) -> None:
        for op in block.ops:
            self.out.location = op.location
            if isinstance(op, Reduction):
                self._loop(op)
            elif isinstance(op, GetResult):
                self.values[op] = self.results[op.operands[0]][op.res_idx]
            elif op.has_effect:
                self._effect(op, [self.values[operand] for operand in op.operands])
            else:
                self.values[op] = self._value(op, [self.values[operand] for operand in op.operands])

    def _value(self, op: Op, operands: Sequence[Value]) -> Value:
        out, width = self.out, op.type.layout.width
        match op:
            case Elementwise():
                return elementwise.lower(out, op.function, operands)
            case Constant():
                return out.constant(op.value, op.dtype)
            case Broadcast(operands=(Constant(value=value),)):
                return out.constant(value, op.dtype, width)
            case Broadcast():
                return out.splat(operands[0], width)
            case Cast():
                return elementwise.cast(out, operands[0], op.dtype)
            case LoadPiece():
                return self.environment.load(op.buffer, self._access(op, op.buffer, width))
            case Shuffle():
                a, b = operands
                return out.op(
                    f"vector.shuffle {a}, {b} {list(op.picks)} : {a.type}, {b.type}", op.dtype, width
                )
            case Reduce():
                return elementwise.reduce_lanes(out, op.function, operands[0])
            case Index():
                return out.positions(op.dtype, width)
            case Below():
                # A limit can be far outside 32 bits on either side, but the positions are not.
                limit = elementwise.lower(out, "maximum", [operands[0], out.constant(0, i64)])
                limit = elementwise.lower(out, "minimum", [limit, out.constant(width, i64)])
                limits = out.splat(elementwise.cast(out, limit, i32), width)
                return elementwise.lower(out, "lt", [out.positions(i32, width), limits])
        return self.environment.input(op)

    def _effect(self, op: Op, operands: Sequence[Value]) -> None:
        if isinstance(op, Prefetch):
            self.environment.prefetch(op.buffer, operands[0])
            return
        assert isinstance(op, StorePiece)
        value, guard = operands[3:]
        access = self._access(op, op.buffer, value.width)
        if isinstance(op.operands[4], Constant):
            self.environment.store(op.buffer, access, value)
            return
        with self.out.region(f"scf.if {guard} {{"):
            self.environment.store(op.buffer, access, value)
        self.out.line("}")

    def _access(self, op: Op, buffer: Buffer, width: int) -> Access:
        offset, stride, mask = op.operands[:3]
        known = int(stride.value) if isinstance(stride, Constant) else self.values[stride]
        return Access(
            buffer.dtype, width, self.values[offset], known, self.values[mask] if mask.dims else None
        )

    def _loop(self, loop: Reduction) -> None:
        out = self.out
        assert loop.step is not None
        start, stop, *inits = (self.values[operand] for operand in loop.operands)
        position, *iter_args = (Value(out.name(), x.dtype, x.width) for x in (start, *inits))
        self.values.update(zip(loop.body.arguments, (position, *iter_args)))
        name, types = out.name(), ", ".join(init.type for init in inits)
        self.results[loop] = [Value(f"{name}#{i}", init.dtype, init.width) for i, init in enumerate(inits)]
        head = f"scf.for {position} = {start} to {stop} step {out.constant(loop.step, i64)}"
        if inits:
            pairs = ", ".join(f"{argument} = {init}" for argument, init in zip(iter_args, inits))
            head = f"{name}:{len(inits)} = {head} iter_args({pairs}) -> ({types})"
        with out.region(f"{head} : i64 {{"):
            self.block(loop.body)
            if inits:
                out.line(f"scf.yield {', '.join(self.values[x].name for x in loop.body.yields)} : {types}")
        out.location = loop.location
        out.line("}")
