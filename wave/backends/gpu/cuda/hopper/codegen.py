"""Spells Hopper's ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from .....codegen.mlir import Value, Writer
from .....ir.core import Buffer, Op, Program
from .....ir.dtypes import DType, i1, i8, i32, i64
from .....ir.launch import Interface
from .....ir.shapes import Shapes
from .....targets.gpu import GpuTarget
from ...codegen import memory
from ...codegen.emit import GpuEmitter
from ...codegen.vendor import SHARED
from ..codegen import Cuda
from . import wgmma
from .assembly import assembly, integer, intrinsic, low_word, shared_address
from .module import POINTER, executable_text
from .ops import (
    AwaitEmpty,
    AwaitFull,
    AwaitProduct,
    AwaitStores,
    Descriptor,
    OnlyIf,
    Pair,
    PublishShared,
    Release,
    Renewed,
    Ring,
    Role,
    SetUpRings,
    TensorCopy,
    TensorLoad,
    WarpgroupMultiply,
)
from .plan import LANES, SWIZZLE_PERIOD

_MBARRIER_BYTES = 8
_CONSUMERS_BARRIER = 1  # number 0 is that of all threads
_SPIN = "{ .reg .pred ok; again: mbarrier.try_wait.parity.shared::cta.b64 ok, [$0], $1; @!ok bra again; }"


def emit_for_warpgroups(program: Program, interface: Interface, target: GpuTarget, shapes: Shapes) -> str:
    out = Writer()
    emitter = _Emitter(out, program, interface, shapes, _Hopper(out, target, program, interface))
    emitter.block(program.body)
    if interface.tensor_maps:
        return executable_text(program.name, interface, target, out, emitter.vendor.kernel_attributes)
    return emitter.module(program.name)


class _Hopper(Cuda):
    mbarriers: memory.Pointer

    def __init__(self, out: Writer, target: GpuTarget, program: Program, interface: Interface) -> None:
        super().__init__(out, target)
        self.takes_pointers = bool(interface.tensor_maps)
        roles = [op for op in program.body.ops if isinstance(op, Role)]
        self.consumers = len(roles[-1].threads) if roles else None
        rings = (ring for op in program.body.ops if isinstance(op, SetUpRings) for ring in op.rings)
        self._mbarrier_count = sum(2 * ring.slots for ring in rings)

    def bind(self, binding: int, dtype: DType, is_small: bool) -> memory.Array:
        if self.takes_pointers:
            return self.start_of(binding, dtype)
        return super().bind(binding, dtype, is_small)

    def start_of(self, binding: int, dtype: DType) -> memory.Pointer:
        if self.takes_pointers:
            return memory.Pointer(f"%binding{binding}", POINTER)
        return super().start_of(binding, dtype)

    def allocate_shared(self, places: Mapping[Buffer, range]) -> dict[Buffer, memory.Array]:
        """The hardware swizzles by an address's own bits, and IREE aligns shared memory only to 16 bytes."""
        out, end = self.out, max((place.stop for place in places.values()), default=0)
        size = SWIZZLE_PERIOD + end + self._mbarrier_count * _MBARRIER_BYTES
        start = memory.allocate_shared(out, i8, size).pointer(out, SHARED)
        negated = integer(out, "subi", out.constant(0, i32), shared_address(out, start))
        base = start.moved(out, integer(out, "andi", negated, SWIZZLE_PERIOD - 1), i8)
        self.mbarriers = base.moved(out, out.constant(end, i32), i8)
        return {buffer: base.moved(out, out.constant(x.start, i32), i8) for buffer, x in places.items()}

    def barrier(self, orders_global: bool) -> None:
        if self.consumers is None:
            return super().barrier(orders_global)
        return intrinsic(self.out, "barrier.cta.sync.aligned.count", _CONSUMERS_BARRIER, self.consumers)

    def uniform(self, x: Value) -> Value:
        """`ptxas` keeps what comes from one lane in the registers that `wgmma` takes its descriptors from."""
        if x.dtype != i32:
            return x
        mask, lane, clamp = (self.out.constant(n, i32) for n in (-1, 0, LANES - 1))
        call = f'llvm.call_intrinsic "llvm.nvvm.shfl.sync.idx.i32"({mask}, {x}, {lane}, {clamp})'
        return self.out.op(f"{call} : (i32, i32, i32, i32) -> i32", i32, 1)


class _Emitter(GpuEmitter):
    vendor: _Hopper

    def value(self, op: Op, operands: Sequence[Value]) -> Value | None:
        out = self.out
        match op:
            case Descriptor():
                return wgmma.descriptor(out, op, self._start(op.buffer), *operands)
            case WarpgroupMultiply():
                return wgmma.multiply(out, op, operands[: len(op.factors)], operands[len(op.factors) :])
            case AwaitProduct():
                return wgmma.wait(out, op, operands)
            case Renewed():
                return wgmma.renewed(out, *operands)
            case Pair():
                return wgmma.pair(out, op, *operands)
            case AwaitFull() | AwaitEmpty():
                return self._await_slot(op, *operands)
            case Release():
                is_first = integer(out, "cmpi eq,", integer(out, "andi", self._thread(), LANES - 1), 0)
                empty = self._address(op.ring, operands[0], is_full=False)
                assembly(out, "@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", "rb", empty, is_first)
            case PublishShared():
                intrinsic(out, "fence.proxy.async.shared_cta")
            case TensorCopy():
                self._copy(op, *operands)
            case AwaitStores():
                intrinsic(out, "cp.async.bulk.wait.group.read", 0)
            case SetUpRings():
                self._set_up(op.rings)
            case Role():
                self._role(op)
            case OnlyIf():
                self._only_if(op, *operands)
            case _:
                return super().value(op, operands)
        return None

    def _start(self, buffer: Buffer) -> memory.Pointer:
        start = self.arrays[buffer]
        assert isinstance(start, memory.Pointer)
        return start

    def _thread(self) -> Value:
        return low_word(self.out, self.vendor.thread_id())

    def _is_elected(self) -> Value:
        """True in one lane of a wave. `ptxas` knows that, and needs no loop over lanes for a copy."""
        return self.out.op("nvvm.elect.sync -> i1", i1, 1)

    def _mbarrier(self, number: Value) -> memory.Pointer:
        return self.vendor.mbarriers.moved(self.out, number, i64)

    def _address(self, ring: Ring, slot: Value, is_full: bool) -> Value:
        number = integer(self.out, "addi", slot, ring.first_barrier + ring.slots * (not is_full))
        return shared_address(self.out, self._mbarrier(number))

    def _await_slot(self, op: AwaitFull | AwaitEmpty, slot: Value, phase: Value) -> Value:
        out, full = self.out, self._address(op.ring, slot, is_full=True)
        if isinstance(op, AwaitFull):
            assembly(out, _SPIN, "rr", full, phase)
            return slot
        # A new mbarrier counts as having finished the phase before its first, so every slot starts empty.
        empty = self._address(op.ring, slot, is_full=False)
        assembly(out, _SPIN, "rr", empty, integer(out, "xori", phase, 1))
        text = f"@$1 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {op.ring.size};"
        assembly(out, text, "rb", full, self._is_elected())
        return slot

    def _copy(self, op: TensorCopy, offset: Value, barrier: Value, *coordinates: Value) -> None:
        """A box is one panel wide."""
        out, panels, is_load = self.out, op.buffer.panels, isinstance(op, TensorLoad)
        assert panels
        tensor_map = f"%map{self.interface.tensor_maps.index(op.tensor_map)}"
        first, *others = (low_word(out, x) for x in coordinates)
        slot = self._start(op.buffer).moved(out, offset, op.buffer.dtype)
        with out.only_if(self._is_elected() if is_load else integer(out, "cmpi eq,", self._thread(), 0)):
            for i in range(op.panel_count):
                panel = slot.moved(out, out.constant(i * panels.stride, i32), op.buffer.dtype)
                box = ", ".join(x.name for x in (integer(out, "addi", first, i * panels.width), *others))
                if is_load:
                    operands = f"{panel.name}, {tensor_map}, {self._mbarrier(barrier).name}, box[{box}]"
                    text = f"shared.cluster.global {operands} cta_only = true : {panel.type}, !llvm.ptr"
                else:
                    text = (
                        f"global.shared.cta {tensor_map}, {panel.name}, box[{box}] : !llvm.ptr, {panel.type}"
                    )
                out.line(f"nvvm.cp.async.bulk.tensor.{text}")
            if not is_load:
                intrinsic(out, "cp.async.bulk.commit.group")

    def _set_up(self, rings: Sequence[Ring]) -> None:
        """A slot is full once the producer and its bytes have arrived, and empty once all consumers have."""
        out, waves = self.out, (self.vendor.consumers or 0) // LANES
        with out.only_if(integer(out, "cmpi eq,", self._thread(), 0)):
            for ring in rings:
                for number, count in enumerate([1] * ring.slots + [waves] * ring.slots, ring.first_barrier):
                    at = self._mbarrier(out.constant(number, i32))
                    out.line(f"nvvm.mbarrier.init {at.name}, {out.constant(count, i32)} : {at.type}, i32")
            intrinsic(out, "fence.proxy.async.shared_cta")
        out.line("gpu.barrier")

    def _role(self, op: Role) -> None:
        out, apply = self.out, partial(integer, self.out)
        wave = self.vendor.uniform(apply("divui", self._thread(), LANES))

        def is_among(threads: range) -> Value:
            return apply("cmpi ult,", apply("subi", wave, threads.start // LANES), len(threads) // LANES)

        with out.only_if(is_among(op.group)):
            if op.registers:
                change = "inc" if op.group.start == 0 else "dec"
                intrinsic(out, f"setmaxnreg.{change}.sync.aligned.u32", op.registers)
            with out.only_if(None if op.threads == op.group else is_among(op.threads)):
                self.block(op.body)

    def _only_if(self, op: OnlyIf, condition: Value, *inits: Value) -> None:
        out, name, types = self.out, self.out.name(), ", ".join(x.type for x in inits)
        self.values.update(zip(op.iter_args, inits))
        self.results[op] = [Value(f"{name}#{i}", x.dtype, x.width) for i, x in enumerate(inits)]
        if not inits:
            with out.only_if(condition):
                return self.block(op.body)
        with out.region(f"{name}:{len(inits)} = scf.if {condition} -> ({types}) {{"):
            self.block(op.body)
            out.line(f"scf.yield {', '.join(self.values[x].name for x in op.body.yields)} : {types}")
        return out.line(f"}} else {{ scf.yield {', '.join(map(str, inits))} : {types} }}")
