"""Expansion: an op on a register tile becomes copies on instruction-sized pieces.

It is one forward walk with a map from (value, piece) to the new value. A piece is a coordinate per
dimension, so a value that lacks a dimension is expanded once and shared along it. Each loop has
one table from (res_idx, piece) to an iter_arg of the new loop, which its init_args, iter_args, yields
and GetResults all consult: N iter_args take N expansions, and results cannot be confused.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..ir.builder import Builder
from ..ir.core import Block, Op, Program, RegionOp
from ..ir.layout import Digit, Dim, Layout, Owner, Piece
from ..ops.elementwise import Bitcast, Broadcast, Cast, Elementwise, elementwise
from ..ops.integers import Int, as_int
from ..ops.leaves import Index, constant, constant_value
from ..ops.loop import GetResult, Reduction, get_result
from ..ops.mma import Mma
from ..ops.pieces import ELEMENTS, Shuffle, StorePiece, piece_type
from ..ops.reduce import Reduce
from ..ops.registers import Below, Load, Store, Swap, is_plain
from .addresses import Address, Addresses, Coordinates, Numbers


class Expansion:
    """A back end's subclass adds its own ops, in `expand` or `piece`."""

    def __init__(self, program: Program, addresses: Callable[[Builder], Addresses] = Addresses) -> None:
        self.program, self.builder = program, Builder(program.written(), program.location)
        self.add, self.addresses = self.builder.add, addresses(self.builder)
        self.pieces: dict[tuple[Op, Piece], Op] = {}
        self.regions: dict[Op, tuple[Op, dict[tuple[int, Piece], int]]] = {}
        """For each region, the new one, and its table from `(res_idx, piece)` to a new `res_idx`."""

    def run(self) -> Program:
        self._block(self.program.body)
        return Program(self.program.name, self.builder.finish())

    def expand(self, op: Op) -> None:
        if isinstance(op, RegionOp):
            self._region(op)
        elif isinstance(op, Store):
            for at in coordinates(op.layout):
                self.store(op, at, self.address(op, at))
        else:
            for piece in op.type.layout.pieces():
                self.pieces[op, piece] = self.piece(op, dict(zip(op.dims, piece)))

    def piece(self, op: Op, at: Coordinates) -> Op:
        add, layout = self.add, op.type.layout
        width = layout.width
        type = piece_type(op.dtype, width)
        match op:
            case GetResult():
                region, table = self.regions[op.source]
                return add(get_result(region, table[op.res_idx, tuple(at.values())]))
            case Broadcast():
                return self.widened(op.source, at, width)
            case Elementwise() | Cast() | Bitcast():
                operands = tuple(self.widened(x, at, width) for x in op.operands)
                return add(op.replace(type=type, operands=operands))
            case Mma(accumulator=Op() as accumulator):
                total = self.at(accumulator, at)
                for inner in _along(op.a, op.contracted, at):
                    total = add(
                        self.multiply_add(op, *(self.widened(x, inner, width) for x in op.inputs), total)
                    )
                return total
            case Reduce():
                return self.reduce(op, [self.at(op.source, x) for x in _along(op.source, op.contracted, at)])
            case Load():
                return self.addresses.load(op.buffer, type, self.address(op, at))
            case Swap():
                return self._swap(op, at)
            case Below(dims=(dim,)):
                return add(Broadcast(type, (self.addresses.below(layout, dim, at, self._int(op.limit)),)))
            case Index(dims=(dim,)):
                return self.addresses.positions(layout, dim, self.addresses.start(layout, dim, at), op.dtype)
        assert not op.dims, f"{op.__class__.__name__} cannot be expanded"
        return add(op.replace(operands=tuple(self.pieces[x, ()] for x in op.operands)))

    def keep(self, op: Op, pieces: Iterable[tuple[Coordinates, Op]]) -> None:
        self.pieces.update(((op, tuple(at[dim] for dim in op.dims)), piece) for at, piece in pieces)

    def at(self, value: Op, at: Coordinates) -> Op:
        return self.pieces[value, tuple([at[dim] for dim in value.dims])]

    def widened(self, value: Op, at: Coordinates, width: int) -> Op:
        piece = self.at(value, at)
        return (
            piece
            if width == 1 or piece.dims
            else self.add(Broadcast(piece_type(piece.dtype, width), (piece,)))
        )

    def multiply_add(self, op: Mma, *pieces: Op) -> Op:
        return elementwise("fma", *pieces)

    def reduce(self, op: Reduce, parts: list[Op]) -> Op:
        """Joins a thread's pieces pairwise, to keep the chain short, and then the last one's elements."""
        while len(parts) > 1:
            odd_one = parts[len(parts) // 2 * 2 :]
            parts = [
                self.add(elementwise(op.function, *pair)) for pair in zip(parts[::2], parts[1::2])
            ] + odd_one
        (total,) = parts
        if op.source.type.layout.vector_dim in op.contracted and total.dims:
            return self.add(Reduce(piece_type(op.dtype, 1), (total,), (ELEMENTS,), op.function))
        return total

    def swap_among_threads(self, piece: Op, digit: Digit, distance: int) -> Op:
        raise AssertionError("only a back end with lanes can swap among threads")

    def store(self, op: Store, at: Coordinates, address: Address) -> None:
        width = op.layout.width
        value, *expected = (self.widened(x, at, width) for x in (op.value, op.expected) if x)
        if op.atomic is None:
            self.addresses.store(op.buffer, value, address)
            return
        type, (offset, stride, mask, guard) = piece_type(op.dtype, op.type.layout.width), address
        if constant_value(guard) is False:
            found = Broadcast(type, (self.add(constant(0, op.dtype)),))
            self.keep(op, [(at, self.add(found))])
        else:
            operands = offset, stride, mask, value, guard, *expected
            self.keep(op, [(at, self.add(StorePiece(type, operands, op.buffer, op.atomic)))])

    def numbers(self, op: Load | Store) -> Numbers:
        strides, limits = (
            {dim: self._int(x) for dim, x in group.items()} for group in (op.strides, op.limits)
        )
        return Numbers(self._int(op.offset), strides, limits)

    def address(self, op: Load | Store, at: Coordinates) -> Address:
        # A mask or a displacement is that of the row itself, and says nothing of the last one.
        plain = is_plain(op)
        address = self.addresses.of(op, op.tile, self.numbers(op), at, clamp=plain and isinstance(op, Load))
        if plain:
            return address
        address = self.addresses.masked(address, self.at(op.mask, at))
        return self.addresses.displaced(address, self.at(op.displacement, at))

    def _block(self, block: Block) -> None:
        for op in block.ops:
            self.builder.location = op.location
            self.expand(op)

    def _region(self, op: RegionOp) -> None:
        keys = [
            (res_idx, piece) for res_idx, x in enumerate(op.init_args) for piece in x.type.layout.pieces()
        ]
        controls = [self.pieces[x, ()] for x in op.controls]
        inits = [self.pieces[op.init_args[res_idx], piece] for res_idx, piece in keys]

        def body(*arguments: Op) -> list[Op]:
            iter_args = ((op.iter_args[res_idx], piece) for res_idx, piece in keys)
            self.pieces.update(zip([*((counter, ()) for counter in op.counters), *iter_args], arguments))
            if isinstance(op, Reduction):
                start, position = self.pieces[op.start, ()], self.pieces[op.position, ()]
                self.addresses.multiples.enter_loop(position, start, op.step or 1)
            self._block(op.body)
            return [self.pieces[op.body.yields[res_idx], piece] for res_idx, piece in keys]

        block = self.builder.block([x.type for x in (*op.counters, *inits)], body)
        new = self.add(op.replace(operands=(*controls, *inits), body=block))
        self.regions[op] = new, {key: new_idx for new_idx, key in enumerate(keys)}

    def _swap(self, op: Swap, at: Coordinates) -> Op:
        piece, distance = self.at(op.source, at), op.distance
        for digit in reversed(op.type.layout.along(op.dim)):
            if distance >= digit.radix:
                distance //= digit.radix
            elif digit.owner == Owner.ELEMENT:
                return self.add(
                    Shuffle(piece.type, (piece, piece), tuple(i ^ distance for i in range(digit.radix)))
                )
            elif digit.owner == Owner.COPY:
                return self.at(op.source, {**at, op.dim: at[op.dim] ^ distance})
            else:
                return self.swap_among_threads(piece, digit, distance)
        raise AssertionError("the distance is outside the register tile")

    def _int(self, value: Op) -> Int:
        return as_int(self.builder, self.pieces[value, ()])


def coordinates(layout: Layout) -> Iterator[dict[Dim, int]]:
    return (dict(zip(layout.dims, piece)) for piece in layout.pieces())


def _along(value: Op, dims: Sequence[Dim], at: Coordinates) -> Iterator[Coordinates]:
    """The coordinates of each of the value's pieces along `dims`."""
    copies = (range(value.type.layout.among(dim, Owner.COPY)) for dim in dims)
    return ({**at, **dict(zip(dims, inner))} for inner in itertools.product(*copies))
