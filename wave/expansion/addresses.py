"""Where this thread's elements of a piece are: in their register tile, and in memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..analysis.multiples import Multiples
from ..ir.builder import Builder
from ..ir.core import NO_VALUE, Buffer, Op, Type
from ..ir.dtypes import DType, i1, i32
from ..ir.layout import Dim, Layout, Owner
from ..ops.elementwise import Broadcast, cast, elementwise, unbroadcast
from ..ops.integers import Int, as_int, as_op, greatest, least
from ..ops.leaves import Index, constant, constant_value
from ..ops.pieces import LoadPiece, Shuffle, StorePiece, piece_type
from ..ops.registers import Load, Store

Coordinates = Mapping[Dim, int]


class Address(NamedTuple):
    offset: Op
    stride: Op
    """From one element to the next, or a vector: from the offset to each."""
    mask: Op
    """Which elements are inside their limit: a vector, or true."""
    guard: Op
    """Whether the piece's row is inside its limits."""


class Numbers(NamedTuple):
    """The scalar operands of a Load or a Store, in the expanded program."""

    offset: Int
    strides: Mapping[Dim, Int]
    limits: Mapping[Dim, Int]


class Addresses:
    """For one thread that holds whole register tiles. A back end with lanes overrides `thread_position`."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.multiples = builder, Multiples()
        self.true = builder.add(constant(True, i1))

    def thread_position(self, layout: Layout, dim: Dim) -> Int:
        return 0

    def start(self, layout: Layout, dim: Dim, at: Coordinates) -> Int:
        """The position of the piece's first element."""
        return self.thread_position(layout, dim) + layout.position(dim, {Owner.COPY: at[dim]})

    def positions(self, layout: Layout, dim: Dim, first: Int, dtype: DType) -> Op:
        """The positions of a piece's elements along `dim`, counted from `first`."""
        add, start = self.builder.add, self.builder.add(cast(as_op(self.builder, first), dtype))
        if dim != layout.vector_dim:
            return start
        type = piece_type(dtype, layout.width)
        steps = add(Index(type, ()))
        if layout.element_step != 1:
            steps = add(
                elementwise("mul", steps, add(Broadcast(type, (add(constant(layout.element_step, dtype)),))))
            )
        return steps if first == 0 else add(elementwise("add", steps, add(Broadcast(type, (start,)))))

    def below(self, layout: Layout, dim: Dim, at: Coordinates, limit: Int) -> Op:
        """Which of a piece's elements come before `limit` along `dim`."""
        add, start = self.builder.add, self.start(layout, dim, at)
        if dim != layout.vector_dim or self._cuts_between_vectors(layout, limit):
            return add(elementwise("lt", as_op(self.builder, start), as_op(self.builder, limit)))
        # A limit is within its register tile, so the comparison fits 32 bits.
        left = add(cast(as_op(self.builder, greatest(limit - start, 0)), i32))
        return add(
            elementwise(
                "lt",
                self.positions(layout, dim, 0, i32),
                add(Broadcast(piece_type(i32, layout.width), (left,))),
            )
        )

    def of(self, op: Load | Store, layout: Layout, numbers: Numbers, at: Coordinates, clamp: bool) -> Address:
        """With `clamp`, a row past its limit is the last row again, which takes no branch."""
        builder = self.builder
        mask = guard = self.true
        # The constant part of the offset is added last, so that it can be an instruction's immediate.
        moving: Int = 0
        fixed: Int = 0
        element_stride: Int = 1
        for dim in layout.dims:
            stride, limit = numbers.strides[dim], numbers.limits[dim]
            last = layout.last_position(dim, at[dim])
            inside = last == 0 or (isinstance(limit, int) and last < limit)
            is_vector = dim == layout.vector_dim
            element_stride = stride * layout.element_step if is_vector else element_stride
            if not inside and is_vector and not self._cuts_between_vectors(layout, limit):
                mask = self.below(layout, dim, at, limit)
            elif not inside and clamp:
                last_start = limit - (layout.width if is_vector else 1)
                clamped = least(self.start(layout, dim, at), last_start)
                moving = moving + op.buffer.distance(dim, clamped, stride)
                continue
            elif not inside:
                guard = builder.add(elementwise("and", guard, self.below(layout, dim, at, limit)))
            own, copy = self._position_in_parts(op.buffer, layout, dim, at)
            moving = moving + op.buffer.distance(dim, own, stride)
            fixed = fixed + op.buffer.distance(dim, copy, stride)
        return Address(
            *self._sum(op.buffer, layout, numbers.offset, moving, fixed, element_stride), mask, guard
        )

    def masked(self, address: Address, allowed: Op) -> Address:
        """The address without the elements for which `allowed`, a scalar or a vector, is false."""
        add = self.builder.add
        allowed = unbroadcast(allowed)
        if not allowed.dims:
            return address._replace(guard=add(elementwise("and", address.guard, allowed)))
        return address._replace(mask=self._both(address.mask, allowed))

    def displaced(self, address: Address, by: Op) -> Address:
        add = self.builder.add
        by = unbroadcast(by)
        if not by.dims:
            return address._replace(offset=add(elementwise("add", address.offset, by)))
        steps = add(elementwise("mul", add(Index(by.type, ())), add(Broadcast(by.type, (address.stride,)))))
        return address._replace(stride=add(elementwise("add", steps, by)))

    def load(self, buffer: Buffer, type: Type, address: Address) -> Op:
        add, is_reversed = self.builder.add, _is_reversed(address, type)
        offset, stride, mask, guard = self._forwards(address, type) if is_reversed else address
        is_needed = []
        if constant_value(guard) is not True:
            if not type.dims or (constant_value(stride) == 1 and not mask.dims):
                # A piece as long as this one lies at the buffer's start, and reading that takes no branch.
                offset = add(elementwise("where", guard, offset, as_op(self.builder, 0)))
                is_needed = [guard] if type.dims else []
            else:
                mask = self._both(mask, add(Broadcast(type.as_dtype(i1), (guard,))))
        value = add(LoadPiece(type, (offset, stride, mask, *is_needed), buffer))
        return self._reversed(value) if is_reversed else value

    def store(self, buffer: Buffer, value: Op, address: Address) -> None:
        if _is_reversed(address, value.type):
            address, value = self._forwards(address, value.type), self._reversed(value)
        offset, stride, mask, guard = address
        if constant_value(guard) is not False:
            self.builder.add(StorePiece(NO_VALUE, (offset, stride, mask, value, guard), buffer))

    def _position_in_parts(
        self, buffer: Buffer, layout: Layout, dim: Dim, at: Coordinates
    ) -> tuple[Int, int]:
        """`start`, as the thread's part and the copy's, whose distances in the buffer add up."""
        return self.thread_position(layout, dim), layout.position(dim, {Owner.COPY: at[dim]})

    def _cuts_between_vectors(self, layout: Layout, limit: Int) -> bool:
        """Whether each vector is inside the limit or outside it as a whole, and best taken so."""
        return False

    def _sum(
        self, buffer: Buffer, layout: Layout, offset: Int, moving: Int, fixed: Int, stride: Int
    ) -> tuple[Op, Op]:
        """An Address's offset and stride."""
        return as_op(self.builder, offset + moving + fixed), as_op(self.builder, stride)

    def _both(self, mask: Op, vector: Op) -> Op:
        return self.builder.add(elementwise("and", mask, vector)) if mask.dims else vector

    def _forwards(self, address: Address, type: Type) -> Address:
        offset = as_int(self.builder, address.offset) - (type.layout.width - 1)
        mask = self._reversed(address.mask) if address.mask.dims else address.mask
        return Address(as_op(self.builder, offset), as_op(self.builder, 1), mask, address.guard)

    def _reversed(self, x: Op) -> Op:
        return self.builder.add(Shuffle(x.type, (x, x), tuple(reversed(range(x.type.layout.width)))))


def _is_reversed(address: Address, type: Type) -> bool:
    return bool(type.dims) and constant_value(address.stride) == -1
