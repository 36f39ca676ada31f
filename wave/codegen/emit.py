"""One MLIR op, or a few, for each IR op."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ..analysis.multiples import Multiples
from ..ir.core import NO_VALUE, Block, Buffer, Op, Program
from ..ir.dtypes import DType, i64
from ..ir.launch import ALIGNMENT
from ..ops.elementwise import Bitcast, Broadcast, Cast, Elementwise
from ..ops.leaves import Constant, Index
from ..ops.loop import GetResult, Reduction
from ..ops.pieces import LoadPiece, Shuffle, StorePiece
from ..ops.reduce import Reduce
from . import elementwise
from .atomics import Atomics
from .math.control import State, if_any, repeat
from .math.expr import Expr
from .mlir import Value, Writer


class Access(NamedTuple):
    dtype: DType
    width: int
    offset: Value
    stride: int | Value
    """Between elements; or a vector of each element's distance from `offset`."""
    mask: Value | None
    multiple: int = 1
    """What the offset is sure to be a multiple of."""
    parts: tuple[Value, Value] | None = None
    """The offset as a sum: the part that all threads share, and the rest, which is not negative."""
    guard: Value | None = None
    """Whether to store at all."""

    def elements(self, out: Writer) -> list[tuple[Value, Value | None]]:
        """Each element's offset, and whether it is live."""
        width, offset, stride, mask = self.width, self.offset, self.stride, self.mask
        if isinstance(stride, Value) and stride.width > 1:
            offsets = [elementwise.lower(out, "add", [offset, out.element(stride, i)]) for i in range(width)]
        else:
            offsets = [offset]
            for _ in range(1, width):
                step = out.constant(stride, i64) if isinstance(stride, int) else stride
                offsets.append(elementwise.lower(out, "add", [offsets[-1], step]))
        return [(offset, mask and out.element(mask, i)) for i, offset in enumerate(offsets)]


class Emitter(ABC):
    """A back end's subclass spells accesses to memory, and its own ops."""

    loop_attributes = ""

    def __init__(self, out: Writer, program: Program, counter: DType = i64) -> None:
        """Loops count in `counter`."""
        self.out, self.counter = out, counter
        self.multiples = Multiples(program)
        self.values: dict[Op, Value] = {}
        self.results: dict[Op, list[Value]] = {}

    @abstractmethod
    def load(self, buffer: Buffer, access: Access) -> Value: ...

    @abstractmethod
    def store(self, buffer: Buffer, access: Access, value: Value) -> None: ...

    @abstractmethod
    def atomics_on(self, buffer: Buffer) -> Atomics: ...

    def update(self, buffer: Buffer, function: str, access: Access, *values: Value) -> None:
        """An atomic whose result is not used."""
        self.atomics_on(buffer).update(function, access.elements(self.out), *values)

    def block(self, block: Block) -> None:
        for op in block.ops:
            self.out.location = op.location
            if isinstance(op, Reduction):
                self._loop(op)
            elif isinstance(op, GetResult):
                self.values[op] = self.results[op.source][op.res_idx]
            elif isinstance(op, StorePiece):
                self._store(op)
            elif value := self.value(op, [self.values[operand] for operand in op.operands]):
                self.values[op] = value

    def value(self, op: Op, operands: Sequence[Value]) -> Value | None:
        """A back end overrides this for parameters, ids within the grid, and ops of its own."""
        out, width = self.out, op.type.layout.width
        match op:
            case Elementwise():
                return elementwise.lower(out, op.function, operands)
            case Constant():
                return out.constant(op.value, op.dtype)
            case Broadcast(source=Constant(value=value)):
                return out.constant(value, op.dtype, width)
            case Broadcast():
                return out.splat(self.values[op.source], width)
            case Cast():
                return elementwise.cast(out, self.values[op.source], op.dtype)
            case Bitcast():
                return out.reinterpret(self.values[op.source], op.dtype)
            case LoadPiece():
                return self.load(op.buffer, self._access(op, width))
            case Shuffle():
                a, b = operands
                if 1 in (a.width, width):
                    return out.vector_of([out.element(operands[i // a.width], i % a.width) for i in op.picks])
                return out.shuffle(a, b, op.picks)
            case Reduce():
                return elementwise.reduce_lanes(out, op.function, self.values[op.source])
            case Index():
                return out.positions(op.dtype, width)
        raise AssertionError(f"this target has no {type(op).__name__}")

    def _store(self, op: StorePiece) -> None:
        access, value = self._access(op, op.value.type.layout.width), self.values[op.value]
        guard = None if isinstance(op.guard, Constant) else self.values[op.guard]
        if op.atomic is None:
            return self.store(op.buffer, access._replace(guard=guard), value)
        values = [self.values[x] for x in (op.value, op.expected) if x]
        if op.type == NO_VALUE:
            with self.out.only_if(guard):
                return self.update(op.buffer, op.atomic, access, *values)
        atomics = self.atomics_on(op.buffer)
        self.values[op] = atomics.fetch_and_update(op.atomic, access.elements(self.out), guard, *values)
        return None

    def _access(self, op: LoadPiece | StorePiece, width: int) -> Access:
        stride = int(op.stride.value) if isinstance(op.stride, Constant) else self.values[op.stride]
        mask = self.values[op.mask] if op.mask.dims else None
        return self.run_at(op.offset, op.buffer.dtype, width)._replace(stride=stride, mask=mask)

    def run_at(self, offset: Op, dtype: DType, width: int) -> Access:
        """An access to neighbouring elements, with no mask."""
        multiple = math.gcd(self.multiples.of(offset), ALIGNMENT)
        return Access(dtype, width, self.values[offset], stride=1, mask=None, multiple=multiple)

    def _loop(self, loop: Reduction) -> None:
        out = self.out
        assert loop.step is not None
        inits = [self.values[init] for init in loop.init_args]
        start, stop = (elementwise.cast(out, self.values[x], self.counter) for x in (loop.start, loop.stop))
        if loop.early_exit:
            return self._loop_with_exit(loop, *(Expr(out, x) for x in (start, stop, *inits)))
        position, *iter_args = (Value(out.name(), x.dtype, x.width) for x in (start, *inits))
        name, types = out.name(), ", ".join(init.type for init in inits)
        self.results[loop] = [Value(f"{name}#{i}", init.dtype, init.width) for i, init in enumerate(inits)]
        head = f"scf.for {position} = {start} to {stop} step {out.constant(loop.step, self.counter)}"
        if inits:
            pairs = ", ".join(f"{argument} = {init}" for argument, init in zip(iter_args, inits))
            head = f"{name}:{len(inits)} = {head} iter_args({pairs}) -> ({types})"
        with out.region(f"{head} : {position.type} {{"):
            self.values.update(zip(loop.body.arguments, (elementwise.cast(out, position, i64), *iter_args)))
            self.block(loop.body)
            if inits:
                out.line(f"scf.yield {', '.join(self.values[x].name for x in loop.body.yields)} : {types}")
        out.location = loop.location
        return out.line("}" + self.loop_attributes)

    def _loop_with_exit(self, loop: Reduction, start: Expr, stop: Expr, *inits: Expr) -> None:
        """What follows the `While` is under an `scf.if`, whose other branch moves the position to the end."""
        out, ops, early_exit = self.out, loop.body.ops, loop.early_exit
        assert early_exit is not None

        def rest_of_trip() -> State:
            self.block(Block(ops[ops.index(early_exit) + 1 :]))
            out.location = loop.location
            return [Expr(out, self.values[x]) for x in loop.body.yields]

        def trip(position: Expr, *iter_args: Expr) -> tuple[Expr, State]:
            arguments = elementwise.cast(out, position.value, i64), *(x.value for x in iter_args)
            self.values.update(zip(loop.body.arguments, arguments))
            self.block(Block(ops[: ops.index(early_exit)]))
            goes_on, following = Expr(out, self.values[early_exit.unfinished]), position + (loop.step or 1)
            state = if_any(goes_on, lambda: [following, *rest_of_trip()], [stop, *iter_args])
            return state[0] < stop, state

        _, *results = if_any(start < stop, lambda: repeat(trip, [start, *inits]), [start, *inits])
        self.results[loop] = [x.value for x in results]
