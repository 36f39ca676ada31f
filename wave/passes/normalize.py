"""Gives an expression one spelling, so that how a kernel is written does not decide how fast it is.

| Written                          | Becomes                                                   |
|----------------------------------|-----------------------------------------------------------|
| `2 * x`, `b + a`                 | The operand with more dimensions first, a constant last   |
| `a > b`, `a >= b`                | `b < a`, `b <= a`                                         |
| `i <= 3`, `~(i < j)` of integers | `i < 4`, `j <= i`                                         |
| `where(~c, a, b)`                | `where(c, b, a)`, and likewise for `!=` and integers' `<=` |
| `x - 1`, `x + -y`, `x / 4`       | `x + -1`, `x - y`, `x * 0.25`                             |

Each rule gives the same bits, but for a NaN's payload and which zero a maximum picks. Last, the ops are put
in the order in which the effects need them, whichever order Python evaluated them in.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence

import torch

from ..analysis.patterns import match_pattern
from ..ir.core import Block, Op, Program, RegionOp, Type, postorder, union
from ..ir.dtypes import DType, Number, i1, limits
from ..ir.layout import Dim
from ..ops.elementwise import (
    COMMUTATIVE,
    Bitcast,
    Broadcast,
    Cast,
    Elementwise,
    broadcast,
    broadcast_dims,
    elementwise,
    is_call,
    unbroadcast,
)
from ..ops.indexed import Gather, Reshape, Take, plain_indexing, reach
from ..ops.leaves import Constant
from ..ops.loop import GetResult, get_result
from ..ops.memory import Stage
from ..ops.reduce import Contraction
from ..ops.scan import Scan
from .base import Pass
from .canonicalize import remove_dead_code

_MIRRORED = {"gt": "lt", "ge": "le"}
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt"}


def normalize(program: Program) -> Program:
    respelled = _Respell(program)
    return remove_dead_code(_Reorder(respelled.run(), respelled.digest).run())


class _Respell(Pass):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        written = [op.writes for op in program.body.walk() if op.writes]
        buffers = (*written, *sorted(program.buffers(), key=lambda buffer: buffer.name))
        self.dim_ranks = {dim: i for i, dim in enumerate(union(*(buffer.dims for buffer in buffers)))}
        self.digests: dict[Op, int] = {}

    def rewrite(self, op: Op) -> Op:
        new = self._respelled(op)
        assert {*new.dims} == {*op.dims}, "a rule may change only the order of a value's dimensions"
        return new

    def _respelled(self, op: Op) -> Op:
        """A value's dimensions follow its operands', whose order may have changed."""
        new = self.on_new_operands(op)
        match new:
            case Elementwise():
                return self._call(new.function, *new.operands)
            case Broadcast() if len(new.source.dims) == len(new.dims):
                return new.source
            case Cast() | Bitcast() | Contraction() | Scan() | Stage():
                return self._with_dims_as_in(new, *(x.dims for x in new.operands))
            case Gather():
                return self._with_dims_as_in(new, reach(new), new.mask.dims)
            case Take():
                new = new.replace(indexing=plain_indexing(new.source.dims, new.indexing.at))
                return self._with_dims_as_in(new, reach(new))
            case Reshape(whole=whole, parts=parts):
                groups = ((whole, *parts) if dim in (whole, *parts) else (dim,) for dim in new.source.dims)
                return self._with_dims_as_in(new, *groups)
            case GetResult():
                return self.add(get_result(new.source, new.res_idx))
        return self.copy(op)

    def copy_block(self, block: Block, *arguments: Op) -> list[Op]:
        self.digests.update((x, zlib.crc32(f"{block.dim} {i}".encode())) for i, x in enumerate(arguments))
        yields = super().copy_block(block, *arguments)
        iter_args = arguments[len(arguments) - len(yields) :]
        return [self.add(broadcast(value, iter_arg.dims)) for value, iter_arg in zip(yields, iter_args)]

    def digest(self, value: Op) -> int:
        """A number that depends only on what a new value computes, and is the same in every process."""
        for op in postorder([value], self.digests.__contains__):
            if op not in self.digests:
                attributes = [str(x) for x in op.attributes().values() if not isinstance(x, Block)]
                parts = (
                    type(op).__name__,
                    sorted(op.dims),
                    op.dtype,
                    attributes,
                    [self.digests[x] for x in op.operands],
                )
                self.digests[op] = zlib.crc32(ascii(parts).encode())
        return self.digests[value]

    def _with_dims_as_in(self, op: Op, *groups: Sequence[Dim]) -> Op:
        dims = tuple(dim for dim in union(*groups, op.dims) if dim in op.dims)
        return self.add(op.replace(type=Type(dims, op.dtype)))

    def _call(self, function: str, *operands: Op) -> Op:
        operands = _without_needless_broadcasts(operands)
        if function in _MIRRORED:
            function, operands = _MIRRORED[function], operands[::-1]
        if function in COMMUTATIVE or function == "fma":
            operands = (*sorted(operands[:2], key=self._rank), *operands[2:])
        op = elementwise(function, *operands)
        if function == "where":  # the values' order of dimensions counts for more than the mask's
            op = op.replace(type=Type(broadcast_dims([*operands[1:], operands[0]]), op.dtype))
        return self._respelled_arithmetic(op) or self._respelled_condition(op) or self.add(op)

    def _rank(self, value: Op) -> tuple[object, ...]:
        """In `total * decay + sum(x)`, the short chain comes first, and its latency hides behind the sum."""
        dims = [self.dim_ranks.get(dim, len(self.dim_ranks)) for dim in value.dims]
        return (
            isinstance(value, Constant),
            -len(dims),
            dims,
            isinstance(value, Contraction),
            self.digest(value),
        )

    def _respelled_arithmetic(self, op: Elementwise) -> Op | None:
        if op.dtype == i1:
            return None
        if found := match_pattern(op, ("neg", ("neg", Op))):
            return found[0]
        for function, opposite in ("add", "sub"), ("sub", "add"):
            if found := match_pattern(op, (function, Op, ("neg", Op))):
                return self._call(opposite, *found)
        match op.function, op.operands:
            case "mul", (x, Constant(value=1)):
                return x
            case "mul", (x, Constant(value=-1)):
                return self._call("neg", x)
            case "sub", (x, Constant(value=value)):
                return self._call("add", x, self.constant(-value, op.dtype))
            case "div", (x, Constant(value=value)) if _has_exact_reciprocal(value, op.dtype):
                return self._call("mul", x, self.constant(1 / value, op.dtype))
        return None

    def _respelled_condition(self, op: Elementwise) -> Op | None:
        match op.function, op.operands:
            case "invert", (x,):
                return self._opposite(x)
            case "where", (condition, a, b) if _is_negative(condition):
                # A comparison with the dtype's limit has no positive spelling.
                if (opposite := self._opposite(condition)) and (
                    is_call(condition, "invert") or not _is_negative(opposite)
                ):
                    return self._call("where", opposite, b, a)
            case "le", (x, Constant(value=value)) if _is_integer(x) and value < limits(x.dtype)[1]:
                return self._call("lt", x, self.constant(value + 1, x.dtype))
            case "le", (Constant(value=value), x) if _is_integer(x) and value > limits(x.dtype)[0]:
                return self._call("lt", self.constant(value - 1, x.dtype), x)
        return None

    def _opposite(self, condition: Op) -> Op | None:
        """The negation, if it can be spelled without `invert`. With a NaN, `~(a < b)` is not `a >= b`."""
        match condition:
            case Elementwise(function="invert", operands=(x,)):
                return x
            case Elementwise(function=function, operands=(a, b)) if function in _OPPOSITES:
                if function in ("eq", "ne") or _is_integer(a):
                    return self._call(_OPPOSITES[function], a, b)
        return None


def _is_integer(value: Op) -> bool:
    return not value.dtype.is_floating_point and value.dtype != i1


def _is_negative(condition: Op) -> bool:
    """Of a condition and its opposite, whether this is the one that a `where` does not keep."""
    return is_call(condition, "invert", "ne", "le") or bool(
        match_pattern(condition, ("lt", Constant, _varies))
    )


def _varies(value: Op) -> bool:
    return not isinstance(value, Constant)


def _has_exact_reciprocal(value: Number, dtype: DType) -> bool:
    least = torch.finfo(dtype).tiny
    return abs(math.frexp(value)[0]) == 0.5 and least <= abs(value) <= 1 / least


def _without_needless_broadcasts(operands: tuple[Op, ...]) -> tuple[Op, ...]:
    """An elementwise op broadcasts by itself, as long as some operand has each dimension."""
    sources = tuple(map(unbroadcast, operands))
    return sources if len(broadcast_dims(sources)) == len(broadcast_dims(operands)) else operands


class _Reorder(Pass):
    """Effects and regions keep their order. Every other op goes before the first of those to need it."""

    def __init__(self, program: Program, digest: Callable[[Op], int]) -> None:
        super().__init__(program)
        self.digest, self.ranks = digest, dict[Op, int]()
        self._rank_ops(program.body)

    def copy_ops(self, ops: Sequence[Op]) -> None:
        super().copy_ops(sorted((op for op in ops if op in self.ranks), key=self.ranks.__getitem__))

    def _rank_ops(self, block: Block) -> list[Op]:
        """Gives the values from outside that the block uses, in the order in which it needs them."""
        roots, reads, own = list[Op](), list[Op](), set(block.ops)
        for op in block.ops:
            if op.has_effect or isinstance(op, RegionOp):
                captured = self._rank_ops(op.body) if isinstance(op, RegionOp) else []
                # A read of what the kernel writes must stay before the next effect, needed by that or not.
                roots += *op.operands, *captured, *sorted(reads, key=self.digest), op
                reads.clear()
            elif self.builder.is_pinned(op):
                reads.append(op)
        ordered = postorder([*roots, *block.yields], lambda op: op not in own)
        self.ranks.update((op, i) for i, op in enumerate(ordered) if op in own)
        return [op for op in ordered if op not in own and op not in block.arguments]
