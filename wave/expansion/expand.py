"""Expansion: an op on a register tile becomes copies on instruction-sized pieces.

It is one forward walk with a map from (value, piece) to the new value. A piece is a coordinate per
dimension, so a value that lacks a dimension is expanded once and shared along it. Each loop has
one table from (res_idx, piece) to a slot of the new loop, which its init_args, iter_args, yields
and GetResults all consult: N iter_args take N expansions, and results cannot be confused.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce

from ..ir.builder import Builder
from ..ir.core import NO_VALUE, Block, Op, Program, without
from ..ir.dtypes import i32, i64
from ..ir.layout import Dim, Owner, Piece
from ..ops.elementwise import Bitcast, Broadcast, Cast, Elementwise, cast, elementwise, unbroadcast
from ..ops.integers import Int, as_int, as_op
from ..ops.leaves import Index, constant
from ..ops.loop import GetResult, Reduction, add_loop, get_result
from ..ops.mma import Mma
from ..ops.pieces import ELEMENTS, CopyPiece, Shuffle, assemble, piece_type
from ..ops.reduce import Reduce
from ..ops.registers import Below, Load, LoadFragments, Place, Relayout, Store, Swap, as_copy
from ..ops.threads import Exchange, Uniform
from ..ops.words import Dot, Watch, Words
from .addresses import Address, Addresses, Coordinates
from .fragments import fragment_pieces
from .matrix import matrix_pieces, own_elements, regrouped
from .transpose import transposed

Slots = dict[tuple[int, Piece], int]


def expand(program: Program, addresses: Callable[[Builder], Addresses] = Addresses) -> Program:
    expansion = Expansion(program, addresses)
    expansion.block(program.body)
    return Program(program.name, expansion.builder.finish())


class Expansion:
    def __init__(self, program: Program, addresses: Callable[[Builder], Addresses] = Addresses) -> None:
        self.builder = Builder(program.written(), program.location)
        self.addresses = addresses(self.builder)
        self.pieces: dict[tuple[Op, Piece], Op] = {}
        self.loops: dict[Op, tuple[Op, Slots]] = {}

    def block(self, block: Block) -> None:
        for op in block.ops:
            self.builder.location = op.location
            if isinstance(op, Reduction):
                self._loop(op)
            elif isinstance(op, Store):
                self._store(op)
            elif isinstance(op, Watch):
                for piece in op.operands[0].type.layout.pieces():
                    self.builder.add(op.replace(operands=(self.pieces[op.operands[0], piece],)))
            elif isinstance(op, Relayout) and self.addresses.threads == 1:
                self._transpose(op)
            elif isinstance(op, Mma) and op.use is not None:
                self._keep(op, matrix_pieces(self.builder, op, op.use, self._at))
            elif isinstance(op, LoadFragments):
                self._keep(op, fragment_pieces(self.addresses, op, [*map(self._int, op.operands[2:])]))
            else:
                for piece in op.type.layout.pieces():
                    self.pieces[op, piece] = self._piece(op, piece, dict(zip(op.dims, piece)))

    def _keep(self, op: Op, pieces: Iterable[tuple[Coordinates, Op]]) -> None:
        self.pieces.update(((op, tuple(at[dim] for dim in op.dims)), piece) for at, piece in pieces)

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
            self.addresses.multiples.enter(position, bounds[0], loop.step or 1)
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
            case Elementwise(function="lt" | "le" | "gt" | "ge") if _compared_index(op) is not None:
                return self._compare_position(op, at)
            case Elementwise() | Cast() | Bitcast():
                return add(
                    op.replace(type=type, operands=tuple(self._widened(x, at, width) for x in op.operands))
                )
            case Mma():
                return self._multiply_add(op, at)
            case Words(operands=(x,), word=(dim, terms)):
                copies = 1 if x.type.layout.vector_dim == dim else terms
                parts = (self._at(x, {**at, dim: at[dim] * copies + i}) for i in range(copies))
                return add(op.replace(type=type, operands=tuple(parts)))
            case Reduce():
                return self._reduce(op, at)
            case Load():
                return self.addresses.load(op.buffer, type, self._address(op, at))
            case Relayout(operands=(source,)):
                return regrouped(self.builder, source, own_elements(layout, at), self._at)
            case Swap():
                return self._swap(op, at)
            case Below():
                live = self.addresses.below(layout, op.dims[0], at, self._int(*op.operands))
                return add(Broadcast(type, (live,)))
            case Index(dims=(dim,), operands=(first,)):
                start = add(Broadcast(type, (self._first_position(op, first),)))
                copy = layout.position(dim, {Owner.COPY: at[dim]})
                return add(elementwise("add", start, self.addresses.positions(layout, dim, copy, op.dtype)))
            case Index(dims=(dim,)):
                return self.addresses.positions(layout, dim, self.addresses.start(layout, dim, at), op.dtype)
        assert not op.dims, f"{op.__class__.__name__} cannot be expanded"
        return add(op.replace(operands=tuple(self.pieces[x, ()] for x in op.operands)))

    def _first_position(self, index: Op, first: Op) -> Op:
        """This thread's."""
        (dim,), add = index.dims, self.builder.add
        own = as_op(self.builder, self.addresses.start(index.type.layout, dim, {dim: 0}))
        return add(elementwise("add", add(cast(own, index.dtype)), self.pieces[first, ()]))

    def _compare_position(self, op: Elementwise, at: Coordinates) -> Op:
        """The bound moves instead of the positions, which are then immediates and take no registers."""
        add, side, layout = self.builder.add, _compared_index(op) or 0, op.type.layout
        index, bound = op.operands[side], self._at(op.operands[1 - side], at)
        (dim,), type = index.dims, piece_type(index.dtype, layout.width)
        first = add(Broadcast(bound.type, (self._first_position(index, *index.operands),)))
        # No position is negative, so the clamp changes no answer. It keeps the difference from wrapping.
        floor = add(Broadcast(bound.type, (add(constant(-1, index.dtype)),)))
        bound = add(elementwise("sub", add(elementwise("maximum", bound, floor)), first))
        own = self.addresses.positions(layout, dim, layout.position(dim, {Owner.COPY: at[dim]}), index.dtype)
        sides = [add(Broadcast(type, (x,))) for x in (own, bound)]
        return add(elementwise(op.function, sides[side], sides[1 - side]))

    def _multiply_add(self, op: Mma, at: Coordinates) -> Op:
        a, b, acc = op.operands
        total, width = self._at(acc, at), op.type.layout.width
        for inner in _along(a, op.contracted, at):
            factors = self._widened(a, inner, width), self._widened(b, inner, width)
            operands = *factors, total
            total = self.builder.add(
                Dot(total.type, operands, op.dot) if op.dot else elementwise("fma", *operands)
            )
        return total

    def _reduce(self, op: Reduce, at: Coordinates) -> Op:
        """Over copies, pairwise to keep the chain short; then over elements; then over lanes."""
        add, (x,) = self.builder.add, op.operands
        parts = [self._at(x, inner) for inner in _along(x, op.contracted, at)]
        if op.function == "fmax" and x.type.layout.vector_dim in op.contracted:
            # In one chain, two steps make one instruction of three operands.
            elements = (
                assemble(self.builder, [(part, i)]) for part in parts for i in range(x.type.layout.width)
            )
            parts = [reduce(lambda a, b: add(elementwise("fmax", a, b)), elements)]
        while len(parts) > 1:
            odd_one = parts[len(parts) // 2 * 2 :]
            parts = [add(elementwise(op.function, *pair)) for pair in zip(parts[::2], parts[1::2])] + odd_one
        (total,) = parts
        if x.type.layout.vector_dim in op.contracted and total.dims:
            total = add(Reduce(piece_type(op.dtype, 1), (total,), (ELEMENTS,), op.function))
        met = without(op.contracted, op.dims)
        for owner, radix, stride in (digit for dim in met for digit in x.type.layout.along(dim)):
            # A butterfly: every lane ends with the same bits.
            for level in range(radix.bit_length() - 1 if owner == Owner.LANE else 0):
                total = add(
                    elementwise(op.function, total, add(Exchange(total.type, (total,), stride << level)))
                )
        has_lanes = any(op.type.layout.among(dim, Owner.LANE) > 1 for dim in op.dims)
        if self.addresses.threads > 1 and op.dtype in (i32, i64) and not has_lanes and not total.dims:
            return add(Uniform(total.type, (total,)))
        return total

    def _store(self, op: Store) -> None:
        value, layout = op.operands[0], op.layout
        is_first = self.addresses.is_first_replica(layout)
        pieces = (dict(zip(layout.dims, piece)) for piece in layout.pieces())
        places = ((at, self.addresses.narrowed(self._address(op, at), is_first)) for at in pieces)
        for at, place in self.addresses.in_order(op.buffer, places):
            if op.is_async:
                self._copy(op, at, place)
            else:
                self.addresses.store(op.buffer, self._widened(value, at, layout.width), place, op.atomic)

    def _copy(self, op: Store, at: Coordinates, target: Address) -> None:
        load, live = as_copy(op.operands[0]) or (None, None)
        assert load is not None
        reads = self._at(live, at) if live else self.addresses.true
        reads = unbroadcast(reads)
        operands = self._address(load, at).offset, target.offset, target.guard, reads
        self.builder.add(CopyPiece(NO_VALUE, operands, load.buffer, op.buffer, op.layout.width))

    def _address(self, op: Load | Store, at: Coordinates) -> Address:
        place = Place.of(op)
        # A mask or a displacement is that of the row itself, and says nothing of the last one.
        clamp = place.is_plain and isinstance(op, Load)
        address = self.addresses.of(op.buffer, place.layout, [*map(self._int, place.operands[2:])], at, clamp)
        if place.is_plain:
            return address
        address = self.addresses.narrowed(address, self._at(place.mask, at))
        return self.addresses.displaced(address, self._at(place.displacement, at))

    def _swap(self, op: Swap, at: Coordinates) -> Op:
        (source,), add, left = op.operands, self.builder.add, op.distance
        piece = self._at(source, at)
        for owner, radix, stride in reversed(op.type.layout.along(op.dim)):
            if left >= radix:
                left //= radix
            elif owner == Owner.ELEMENT:
                return add(Shuffle(piece.type, (piece, piece), tuple(i ^ left for i in range(radix))))
            elif owner == Owner.LANE:
                return add(Exchange(piece.type, (piece,), stride * left))
            elif owner == Owner.COPY:
                return self._at(source, {**at, op.dim: at[op.dim] ^ left})
        raise AssertionError("waves cannot swap their values")

    def _transpose(self, op: Relayout) -> None:
        """Square by square."""
        (source,), width = op.operands, op.type.layout.width
        was, now = source.type.layout.vector_dim, op.type.layout.vector_dim
        assert was is not None and now is not None
        for piece in op.type.layout.pieces():
            at = dict(zip(op.dims, piece))
            if at[was] % width == 0:
                rows = [
                    self._at(source, at | {was: at[was] // width, now: at[now] * width + i})
                    for i in range(width)
                ]
                for i, row in enumerate(transposed(self.builder, rows)):
                    self.pieces[op, tuple((at | {was: at[was] + i}).values())] = row

    def _int(self, value: Op) -> Int:
        return as_int(self.builder, self.pieces[value, ()])


def _along(value: Op, dims: Sequence[Dim], at: Coordinates) -> Iterator[Coordinates]:
    """The coordinates of each of the value's pieces along `dims`."""
    copies = (range(value.type.layout.among(dim, Owner.COPY)) for dim in dims)
    return ({**at, **dict(zip(dims, inner))} for inner in itertools.product(*copies))


def _compared_index(op: Elementwise) -> int | None:
    """Which operand is a GPU's positions, if the other is the same along them."""
    for side, (index, other) in enumerate((op.operands, op.operands[::-1])):
        if isinstance(index, Index) and index.operands and set(index.dims).isdisjoint(other.dims):
            return side
    return None
