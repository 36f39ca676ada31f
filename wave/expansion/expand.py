"""Expansion: an op on a register tile becomes copies on instruction-sized pieces.

It is one forward walk with a map from (value, piece) to the new value. A piece is a coordinate per
dimension, so a value that lacks a dimension is expanded once and shared along it. Each loop has
one table from (res_idx, piece) to a slot of the new loop, which its init_args, iter_args, yields
and GetResults all consult: N iter_args take N expansions, and results cannot be confused.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from ..ir.builder import Builder
from ..ir.core import NO_VALUE, Block, Op, Program, Type
from ..ir.dtypes import DType, i1
from ..ir.layout import Digit, Dim, Layout, Owner, Piece
from ..ops.elementwise import Broadcast, Cast, Elementwise, elementwise
from ..ops.integers import Int, as_int, as_op, least
from ..ops.leaves import Index, constant, constant_value
from ..ops.loop import GetResult, Reduction, add_loop, get_result
from ..ops.mma import Mma
from ..ops.pieces import LoadPiece, Shuffle, StorePiece
from ..ops.reduce import Reduce
from ..ops.registers import Below, Load, Relayout, Store

Coordinates = Mapping[Dim, int]
Slots = dict[tuple[int, Piece], int]

ELEMENTS = "element"
"""The one dimension of a vector. What it was along no longer matters once a tile is in pieces."""


def expand(program: Program) -> Program:
    expansion = Expansion(program)
    expansion.block(program.body)
    return Program(program.name, expansion.builder.finish())


@cache
def piece_type(dtype: DType, width: int) -> Type:
    digits = {ELEMENTS: [Digit(Owner.ELEMENT, width)]} if width > 1 else {}
    return Type.laid_out(Layout.of(digits), dtype)


class Expansion:
    def __init__(self, program: Program) -> None:
        self.builder = Builder(program.written())
        self.pieces: dict[tuple[Op, Piece], Op] = {}
        self.loops: dict[Op, tuple[Op, Slots]] = {}

    def block(self, block: Block) -> None:
        for op in block.ops:
            self.builder.location = op.location
            if isinstance(op, Reduction):
                self._loop(op)
            elif isinstance(op, Store):
                self._store(op)
            elif isinstance(op, Relayout):
                self._transpose(op)
            else:
                for piece in op.type.layout.pieces():
                    self.pieces[op, piece] = self._piece(op, piece, dict(zip(op.dims, piece)))

    def _at(self, value: Op, at: Coordinates) -> Op:
        return self.pieces[value, tuple([at[dim] for dim in value.dims])]

    def _widened(self, value: Op, at: Coordinates, width: int) -> Op:
        piece = self._at(value, at)
        if width == 1 or piece.dims:
            return piece
        return self.builder.add(Broadcast(piece_type(piece.dtype, width), (piece,)))

    def _loop(self, loop: Reduction) -> None:
        keys = [
            (res_idx, piece)
            for res_idx, init in enumerate(loop.init_args)
            for piece in init.type.layout.pieces()
        ]
        slots: Slots = {key: slot for slot, key in enumerate(keys)}

        def body(position: Op, *iter_args: Op) -> list[Op]:
            self.pieces[loop.body.arguments[0], ()] = position
            for (res_idx, piece), slot in slots.items():
                self.pieces[loop.iter_args[res_idx], piece] = iter_args[slot]
            self.block(loop.body)
            return [self.pieces[loop.body.yields[res_idx], piece] for res_idx, piece in slots]

        bounds = [self.pieces[bound, ()] for bound in loop.bounds]
        inits = [self.pieces[loop.init_args[res_idx], piece] for res_idx, piece in slots]
        self.loops[loop] = add_loop(self.builder, bounds, loop.step, inits, body), slots

    def _piece(self, op: Op, piece: Piece, at: Coordinates) -> Op:
        add, layout = self.builder.add, op.type.layout
        width = layout.width
        type = piece_type(op.dtype, width)
        match op:
            case GetResult():
                loop, slots = self.loops[op.operands[0]]
                return add(get_result(loop, slots[op.res_idx, piece]))
            case Broadcast():
                return self._widened(op.operands[0], at, width)
            case Elementwise() | Cast():
                return add(
                    op.replace(type=type, operands=tuple(self._widened(x, at, width) for x in op.operands))
                )
            case Mma():
                return self._multiply_add(op, at)
            case Reduce():
                return self._reduce(op, at)
            case Load():
                offset, stride, mask, _ = self._address(layout, op.operands, at, clamp=True)
                return add(LoadPiece(type, (offset, stride, mask), op.buffer))
            case Below():
                return self._below(self._int(*op.operands) - _start(layout, op.dims[0], at), width)
            case Index():
                first = add(constant(_start(layout, op.dims[0], at), op.dtype))
                if width == 1:
                    return first
                return add(elementwise("add", add(Index(type, ())), add(Broadcast(type, (first,)))))
        assert not op.dims, f"{op.__class__.__name__} cannot be expanded"
        return add(op.replace(operands=tuple(self.pieces[x, ()] for x in op.operands)))

    def _multiply_add(self, op: Mma, at: Coordinates) -> Op:
        a, b, acc = op.operands
        total, width = self._at(acc, at), op.type.layout.width
        for inner in _along(a, op.contracted, at):
            factors = self._widened(a, inner, width), self._widened(b, inner, width)
            total = self.builder.add(elementwise("fma", *factors, total))
        return total

    def _reduce(self, op: Reduce, at: Coordinates) -> Op:
        """Pairwise, which keeps the chain of dependent instructions short."""
        (x,) = op.operands
        parts = [self._at(x, inner) for inner in _along(x, op.contracted, at)]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2])
            parts = [self.builder.add(elementwise(op.function, *pair)) for pair in pairs] + parts[
                len(parts) // 2 * 2 :
            ]
        if x.type.layout.vector_dim not in op.contracted:
            return parts[0]
        return self.builder.add(Reduce(piece_type(op.dtype, 1), (parts[0],), (ELEMENTS,), op.function))

    def _store(self, op: Store) -> None:
        (value, condition, *address), width = op.operands, op.layout.width
        for piece in op.layout.pieces():
            at = dict(zip(op.layout.dims, piece))
            offset, stride, mask, guard = self._address(op.layout, address, at, clamp=False)
            allowed = self._at(condition, at)
            if not allowed.dims:
                guard = self.builder.add(elementwise("and", guard, allowed))
            else:
                mask = self.builder.add(elementwise("and", mask, allowed)) if mask.dims else allowed
            if constant_value(guard) is not False:
                operands = offset, stride, mask, self._widened(value, at, width), guard
                self.builder.add(StorePiece(NO_VALUE, operands, op.buffer))

    def _address(
        self, layout: Layout, address: Sequence[Op], at: Coordinates, clamp: bool
    ) -> tuple[Op, Op, Op, Op]:
        """Offset, element stride, element mask, and whether the piece's row is inside its limits.

        With `clamp`, a row past its limit is the last row again, so that loading it needs no branch.
        """
        builder, rank = self.builder, len(layout.dims)
        base, *rest = map(self._int, address)
        mask = guard = builder.add(constant(True, i1))
        displacement: Int = 0
        element_stride: Int = 1
        for dim, stride, limit in zip(layout.dims, rest[:rank], rest[rank:]):
            start: Int = _start(layout, dim, at)
            if dim == layout.vector_dim:
                element_stride = stride
                if not (isinstance(limit, int) and limit >= start + layout.width):  # type: ignore[operator]
                    mask = self._below(limit - start, layout.width)
            elif clamp and start != 0:
                start = least(start, limit - 1)
            elif start != 0:
                guard = builder.add(elementwise("and", guard, self._below(limit - start, 1)))
            displacement = displacement + start * stride
        return as_op(builder, base + displacement), as_op(builder, element_stride), mask, guard

    def _below(self, limit: Int, width: int) -> Op:
        bound = as_op(self.builder, limit)
        if width == 1:
            return self.builder.add(elementwise("lt", as_op(self.builder, 0), bound))
        return self.builder.add(Below(piece_type(i1, width), (bound,)))

    def _transpose(self, op: Relayout) -> None:
        """Square by square: swap the off-diagonal halves, then the quarters within them, and so on."""
        (source,), width = op.operands, op.type.layout.width
        was, now = source.type.layout.vector_dim, op.type.layout.vector_dim
        assert was is not None and now is not None
        for piece in op.type.layout.pieces():
            at = dict(zip(op.dims, piece))
            if at[was] % width:
                continue
            rows = [
                self._at(source, at | {was: at[was] // width, now: at[now] * width + i}) for i in range(width)
            ]
            for block in (width >> level for level in range(1, width.bit_length())):
                low = [j + width - block if j & block else j for j in range(width)]
                rows = [
                    self.builder.add(
                        Shuffle(
                            row.type, (rows[i & ~block], rows[i | block]), tuple(j + (i & block) for j in low)
                        )
                    )
                    for i, row in enumerate(rows)
                ]
            for i, row in enumerate(rows):
                self.pieces[op, tuple((at | {was: at[was] + i}).values())] = row

    def _int(self, value: Op) -> Int:
        return as_int(self.builder, self.pieces[value, ()])


def _start(layout: Layout, dim: Dim, at: Coordinates) -> int:
    return layout.position(dim, {Owner.COPY: at[dim]})


def _along(value: Op, dims: Sequence[Dim], at: Coordinates) -> Iterator[Coordinates]:
    """The coordinates of each of the value's pieces along `dims`."""
    copies = (range(value.type.layout.among(dim, Owner.COPY)) for dim in dims)
    return ({**at, **dict(zip(dims, inner))} for inner in itertools.product(*copies))
