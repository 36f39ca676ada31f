"""Addresses as a GPU wants them: whole vectors, swizzled, and with a thread's own part kept apart."""

from __future__ import annotations

from collections.abc import Iterable

from ....expansion.addresses import Address, Addresses, Coordinates, Numbers
from ....ir.builder import Builder
from ....ir.core import Buffer, Op, Type, postorder
from ....ir.dtypes import i32, i64
from ....ir.layout import Digit, Dim, Layout, Owner
from ....ops.elementwise import Broadcast, Elementwise, cast, elementwise, is_call
from ....ops.integers import Int, Unknown, as_int, as_op, greatest, least
from ....ops.leaves import Parameter, constant, constant_value
from ....ops.pieces import assemble
from ....ops.registers import Load, Store
from ..ops import FromBase, ThreadId

Stores = Iterable[tuple[Coordinates, Address]]


class GpuAddresses(Addresses):
    def __init__(self, builder: Builder, threads: int) -> None:
        self.thread = as_int(builder, builder.add(ThreadId(Type((), i64), ())))
        super().__init__(builder)
        self.threads = threads
        self._thread_positions: dict[tuple[Digit, ...], Int] = {}
        self._never_carries = False
        """In the access at hand: whether each digit of a position has bits of the offset to itself."""
        self._registers: dict[Op, int] = {}
        """Swizzled offsets with the same number here differ only by an immediate."""

    def thread_position(self, layout: Layout, dim: Dim) -> Int:
        """Cached because every piece asks. It is computed outside all loops, so any block may use it."""
        digits = layout.along(dim)
        if digits not in self._thread_positions:
            self._thread_positions[digits] = layout.thread_position(dim, self.thread)
        return self._thread_positions[digits]

    def below(self, layout: Layout, dim: Dim, at: Coordinates, limit: Int) -> Op:
        """The limit moves instead of the positions, which are then immediates of 32 bits."""
        if isinstance(limit, int):
            return super().below(layout, dim, at, limit)
        add, first = self.builder.add, layout.position(dim, {Owner.COPY: at[dim]})
        left = least(greatest(limit - self.thread_position(layout, dim), 0), layout.extent(dim))
        bound, positions = add(cast(as_op(self.builder, left), i32)), add(constant(first, i32))
        if dim == layout.vector_dim and not self._cuts_between_vectors(layout, limit):
            positions = self.positions(layout, dim, first, i32)
        return add(elementwise("lt", positions, add(Broadcast(positions.type, (bound,)))))

    def is_first_replica(self, layout: Layout) -> Op:
        """Threads that differ only in digits that the layout lacks hold the same elements."""
        if layout.threads == self.threads:
            return self.true
        digits = [digit for _, digits in layout.digits for digit in digits if digit.is_thread]
        first = sum((self.thread // digit.stride % digit.radix * digit.stride for digit in digits), 0)
        return self.builder.add(elementwise("eq", *(as_op(self.builder, x) for x in (self.thread, first))))

    def in_order(self, buffer: Buffer, stores: Stores) -> Stores:
        """AMD's back end joins two stores that share a register, but only if they are neighbours."""
        if buffer.layout is None:
            return stores
        return sorted(stores, key=lambda store: self._registers.get(store[1].offset, 0))

    def of(self, op: Load | Store, layout: Layout, numbers: Numbers, at: Coordinates, clamp: bool) -> Address:
        self._never_carries = all(
            isinstance(stride, int) and (stride * layout.extent(dim)).bit_count() == 1
            for dim, stride in numbers.strides.items()
            if layout.extent(dim) > 1
        )
        address = super().of(op, layout, numbers, at, clamp)
        if isinstance(address.offset, FromBase) and not all(map(_is_stride, numbers.strides.values())):
            # A gather may run backwards.
            whole = Elementwise(address.offset.type, address.offset.operands, "add")
            return address._replace(offset=self.builder.add(whole))
        return address

    def _position_in_parts(
        self, buffer: Buffer, layout: Layout, dim: Dim, at: Coordinates
    ) -> tuple[Int, int]:
        own, copy = super()._position_in_parts(buffer, layout, dim, at)
        panels, share = buffer.panels, layout.extent(dim) // layout.among(dim, Owner.WAVE)
        # Where a wave's share ends inside a panel, only the whole position tells which panel it is in.
        straddles = panels and dim == panels.dim and share % panels.width and share.bit_count() > 1
        return (own + copy, 0) if straddles else (own, copy)

    def _cuts_between_vectors(self, layout: Layout, limit: Int) -> bool:
        return layout.element_step == 1 and limit != 0 and self.multiples.divides(layout.width, limit)

    def _sum(
        self, buffer: Buffer, layout: Layout, offset: Int, moving: Int, fixed: Int, stride: Int
    ) -> tuple[Op, Op]:
        builder = self.builder
        if buffer.layout is None:
            return self._from_base(offset, moving + fixed), as_op(builder, stride)
        swizzle = buffer.layout.swizzle
        inside, outside = (0, offset) if self.multiples.divides(swizzle.period, offset) else (offset, 0)

        def swizzled(fixed: Int) -> Op:
            assert isinstance(fixed, int)
            low = fixed & swizzle.bits if self._never_carries and inside == 0 else fixed % swizzle.period
            whole = self._from_base(outside, swizzle(moving + low + inside) + (fixed - low))
            self._registers[whole] = low
            return whole

        if layout.width == 1 or (stride == 1 and not swizzle.mask % layout.width):  # else it is torn apart
            return swizzled(fixed), as_op(builder, 1)
        each = [(swizzled(fixed + i * stride), 0) for i in range(layout.width)]
        return as_op(builder, 0), assemble(builder, each)

    def _from_base(self, base: Int, own: Int) -> Op:
        parts = as_op(self.builder, base), as_op(self.builder, own)
        return self.builder.add(FromBase(parts[0].type, parts, "add"))


def _is_stride(value: Int) -> bool:
    """Whether the value is made of strides, sizes and positive numbers, so that it is not negative."""
    if not isinstance(value, Unknown):
        return value >= 0
    return all(
        (isinstance(op, Parameter) and op.source.kind in ("stride", "size"))
        or is_call(op, "add", "mul", "quotient", "and")
        or (constant_value(op) or 0) > 0
        for op in postorder([value.op], lambda op: not isinstance(op, Elementwise))
    )
