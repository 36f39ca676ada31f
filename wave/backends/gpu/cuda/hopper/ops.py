"""Hopper's ops. Each piece of asynchronous work is started by one op, and awaited by another."""

from __future__ import annotations

import math
from typing import ClassVar, NamedTuple

from .....ir.core import Buffer, Op, RegionOp
from .....ir.dtypes import DType
from .....ir.launch import TensorMap
from .....ir.layout import Dim
from .....ir.operands import Operand, Operands
from .....ir.shared_layout import Swizzle
from .....ops.memory import Stage
from .....ops.registers import Load, is_plain
from ...ops import MatrixMma

PANEL_BYTES = (128, 64, 32)
"""The widths of a panel that `wgmma` and TMA know."""
VECTOR_BYTES = 16


def panel_swizzle(width: int, dtype: DType) -> Swizzle:
    """The hardware's own: the bits of an address from 4 up are flipped by those from 7 up."""
    return Swizzle(width - VECTOR_BYTES // dtype.itemsize, (3,))


def panel_bytes(buffer: Buffer) -> int:
    """The width of the buffer's panels, which must be laid out as the hardware expects."""
    panels = buffer.panels
    assert buffer.layout and panels, f"{buffer} is not in panels"
    assert buffer.layout.swizzle == panel_swizzle(panels.width, buffer.dtype), f"{buffer} has another swizzle"
    assert panels.width * buffer.dtype.itemsize in PANEL_BYTES and panels.stride % (8 * panels.width) == 0
    return panels.width * buffer.dtype.itemsize


class PanelStage(Stage, kw_only=True):
    """A tile in shared memory, in swizzled panels along `along`."""

    room: tuple[tuple[Dim, int], ...]
    """Its length along each dimension, outermost first. The last two are its rows and `along`."""

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(length for _, length in self.room) * self.dtype.itemsize


class _Effect(Op):
    has_effect: ClassVar[bool] = True


class OnlyIf(RegionOp):
    """Runs its body once if the condition holds. All threads that meet at barriers must agree on that."""

    condition = Operand()


# Products.


class SharedFactor(Load):
    """A factor that stays in shared memory. Its product reads it from there, until that is awaited."""

    def verify(self) -> None:
        assert is_plain(self) and panel_bytes(self.buffer)


class WarpgroupMma(MatrixMma):
    """Starts a product. The result is in flight, and only another such product may add to it so."""

    has_effect: ClassVar[bool] = True

    @property
    def instruction(self) -> object:
        return f"wgmma 64x{self.columns}x{self.use.instruction.shape[2]}"

    @property
    def columns(self) -> int:
        """Those of one instruction. For integers, there is none with an odd number of eights past three."""
        layout, n = self.type.layout, self.use.n
        eights = layout.extent(n) // layout.select([n]).threads // 2
        # Three warpgroups start with 128 registers, and `ptxas` wants each instruction to fit in those.
        most = 24 if layout.threads > 256 else 32
        counts = (x for x in range(most, 0, -1) if self.dtype.is_floating_point or x < 4 or x % 2 == 0)
        return 8 * next(x for x in counts if eights % x == 0)

    @property
    def may_be_in_flight(self) -> tuple[Op, ...]:
        return self.operands[2:]

    def verify(self) -> None:
        super().verify()
        assert self.type.in_flight and isinstance(self.b, SharedFactor)


class AwaitProduct(_Effect):
    """The operand, once at most the last `pending` products are in flight. Its type may be NO_VALUE."""

    pending: int = 0

    @property
    def may_be_in_flight(self) -> tuple[Op, ...]:
        return self.operands


class PublishShared(_Effect):
    """After this and a barrier, `wgmma` and TMA see what this thread has written to shared memory."""


class Descriptor(Op):
    """Tells `wgmma` where a matrix is in a buffer of panels."""

    buffer: Buffer
    constant: int
    """A further offset, in elements."""
    offset = Operand()

    @property
    def reads(self) -> Buffer:
        return self.buffer


class WarpgroupMultiply(_Effect):
    """One instruction for each step along k, all adding to the same sums.

    A step takes a Descriptor or a fragment for A, and a Descriptor for B. With no sums, they start at 0.
    """

    formats: tuple[DType, DType]
    depth: int
    steps: int
    transposed: tuple[bool, bool]
    commits: bool
    """Whether it ends the group that AwaitProduct counts."""
    factors, sums = Operands(lambda op: 2 * op.steps), Operands()


class Renewed(Op):
    """A copy of a fragment, which no compiler can move out of the loop that has this position."""

    source, position = Operand(), Operand()


class Pair(Op):
    """Two of the sums that a WarpgroupMultiply or an AwaitProduct gives."""

    first: int
    source = Operand()


# Copies by TMA.


class TensorCopy(_Effect):
    """Moves a box between a tensor and a buffer of panels. The coordinates are those of the map's axes."""

    buffer: Buffer
    tensor_map: TensorMap
    panel_count: int
    offset, barrier = Operand(), Operand()
    """`barrier` is the number of the mbarrier that counts a load's bytes."""
    coordinates = Operands()

    @property
    def size(self) -> int:
        """In bytes."""
        assert self.buffer.panels
        return self.panel_count * self.buffer.panels.stride * self.buffer.dtype.itemsize

    def verify(self) -> None:
        assert self.tensor_map.swizzle == panel_bytes(self.buffer)


class TensorLoad(TensorCopy):
    """What lies past the tensor's ends arrives as zeros. Until there is a producer, it arrives at once."""

    @property
    def reads(self) -> Buffer:
        return self.tensor_map.buffer

    @property
    def writes(self) -> Buffer:
        return self.buffer


class TensorStore(TensorCopy):
    """What lies past the tensor's ends is dropped. It reads the buffer until AwaitStores."""

    @property
    def reads(self) -> Buffer:
        return self.buffer

    @property
    def writes(self) -> Buffer:
        return self.tensor_map.buffer


class AwaitStores(_Effect):
    """One thread waits here. For the others, it is the buffer's last read, which a barrier must follow."""

    buffer: Buffer

    @property
    def reads(self) -> Buffer:
        return self.buffer


# A producer and its consumers.


class Ring(NamedTuple):
    """Buffers whose slots the producer fills in turn. Each slot has two mbarriers: full, and empty."""

    buffers: tuple[Buffer, ...]
    slots: int
    size: int
    """The bytes that one turn brings."""
    first_barrier: int

    def __str__(self) -> str:
        return f"{self.slots} slots of {', '.join(f'@{x.name}' for x in self.buffers)}"


class RingOp(_Effect):
    ring: Ring
    slot = Operand()


class AwaitFull(RingOp):
    """Waits until the slot is filled. Its value is the slot, from which reads take their offsets."""

    phase = Operand()


class Release(RingOp):
    """This wave is done with the slot."""


class AwaitEmpty(RingOp):
    """Waits until all consumers have released the slot, and announces the bytes. Its value is the slot."""

    phase = Operand()


class SetUpRings(_Effect):
    """The last thing that all threads do together."""

    rings: tuple[Ring, ...]


class Role(RegionOp):
    """Only `threads` run the body. First `group`, which begins with them, takes or gives up registers."""

    threads: range
    group: range
    registers: int | None
