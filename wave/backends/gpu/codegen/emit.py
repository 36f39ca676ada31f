"""Wraps a kernel's body as an IREE module for a GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....codegen import elementwise
from ....codegen.atomics import Atomics
from ....codegen.emit import Access, Emitter
from ....codegen.mlir import BITS, Value, Writer
from ....codegen.module import module_text
from ....ir.core import Buffer, Op, Program
from ....ir.dtypes import DType, f32, i1, i32, i64, u32
from ....ir.launch import Interface, Scratch, Source
from ....ir.shapes import Shapes
from ....ops.leaves import Parameter, WorkerId, WorkgroupId
from ....ops.pieces import StorePiece
from ....targets.gpu import GpuTarget
from ...backend import interface_of
from ..ops import (
    Barrier,
    Exchange,
    FromBase,
    MatrixMultiply,
    ThreadId,
    Uniform,
)
from ..schedule.plan import GpuPlan
from . import memory
from .vendor import GLOBAL, Vendor


class GpuEmitter(Emitter):
    """Bindings are the tensors, a workspace for each dtype, perhaps the parameters, then the constants."""

    def __init__(
        self, out: Writer, program: Program, interface: Interface, shapes: Shapes, vendor: Vendor
    ) -> None:
        super().__init__(out, program, shapes.counter)
        self.interface, self.vendor, self.target, small = (
            interface,
            vendor,
            vendor.target,
            shapes.alignment.small,
        )
        self.numbers = interface.words()
        self.arrays: dict[Buffer, memory.Array] = {}
        self.atomics: dict[Buffer, Atomics] = {}
        self.bindings: list[str] = []
        updated = {op.buffer for op in program.body.walk() if isinstance(op, StorePiece) and op.atomic}
        for buffer in interface.tensors:
            if buffer in updated:
                self.arrays[buffer], self.atomics[buffer] = self.vendor.bind_for_atomics(
                    self._new_binding(), buffer.dtype
                )
            else:
                self.arrays[buffer] = self.vendor.bind(self._new_binding(), buffer.dtype, buffer in small)
        self.workspaces = {dtype: self._bind(dtype) for dtype in interface.workspace_dtypes}
        if any(isinstance(op, Barrier) and op.orders_global for op in program.body.walk()):
            for binding, dtype in _written_bindings(interface).items():
                self.vendor.expose_to_barriers(binding, dtype)
        self.words = self._bind(i32) if interface.binds_words else None
        self.constants: dict[str, Buffer] = {}
        for buffer in interface.constants:
            self.arrays[buffer] = self._bind(buffer.dtype)
            self.constants[self.bindings[-1]] = buffer
        self.arrays |= self.vendor.allocate_shared(interface.shared)

    def load(self, buffer: Buffer, access: Access) -> Value:
        return memory.load(self.out, self._array(buffer), access)

    def store(self, buffer: Buffer, access: Access, value: Value) -> None:
        memory.store(self.out, self._array(buffer), access, value)

    def atomics_on(self, buffer: Buffer) -> Atomics:
        return self.atomics[buffer]

    def value(self, op: Op, operands: Sequence[Value]) -> Value | None:
        if isinstance(op, self.vendor.own_ops):
            return self.vendor.emit(op, self.values, self._pointer)
        match op:
            case Parameter():
                return self._parameter(op.source, op.dtype)
            case WorkerId() | WorkgroupId():
                return self.vendor.id("gpu.block_id x")
            case ThreadId():
                return self.vendor.thread_id()
            case Exchange():
                return self.out.each_element(lambda x: self._exchange(x, op.distance), *operands)
            case MatrixMultiply():
                return self.vendor.matrix_multiply(op.instruction, *operands)
            case Barrier():
                self.vendor.barrier(op.orders_global)
                return None
            case Uniform():
                return self.vendor.uniform(*operands)
        return super().value(op, operands)

    def module(self, name: str) -> str:
        """What has been emitted, with all that IREE wants around it."""
        interface, bindings, constants = self.interface, self.bindings, self.constants
        words = [f"%word{i}" for i in range(interface.words_by_value)]
        arguments = ", ".join([*(f"{x}: !stream.binding" for x in bindings), *(f"{x}: i32" for x in words)])
        threads = thread_counts(interface.threads, self.target)
        kernel = [
            *self.vendor.variables(),
            f"func.func @kernel({arguments}) attributes {{",
            *(f"    {attribute}," for attribute in self.vendor.kernel_attributes),
            "    translation_info = #iree_codegen.translation_info<",
            f"      pipeline = #iree_codegen.no_pipeline {threads}{self.vendor.llvm_attributes()}>}} {{",
            *(f"  {line}" for line in (*self.out.body(), "return")),
            "}",
            *self.vendor.declarations(),
        ]
        written = [bindings[number] for number in _written_bindings(interface)]
        names = {x: buffer.name for x, buffer in (*zip(bindings, interface.tensors), *constants.items())}
        return module_text(
            name,
            names,
            self.out,
            kernel,
            [x for x in bindings if x not in constants],
            written,
            words,
            has_grid=True,
            attributes=self.target.module_attributes,
            constants=list(constants.items()),
        )

    def run_at(self, offset: Op, dtype: DType, width: int) -> Access:
        parts = (self.values[offset.base], self.values[offset.own]) if isinstance(offset, FromBase) else None
        return super().run_at(offset, dtype, width)._replace(parts=parts)

    def _pointer(self, buffer: Buffer, offset: Op) -> memory.Pointer:
        array = self.arrays[buffer]
        start = array.pointer(self.out, GLOBAL) if isinstance(array, memory.Memref) else array
        assert isinstance(start, memory.Pointer)
        return start.at(self.out, self.run_at(offset, buffer.dtype, 1))

    def _bind(self, dtype: DType) -> memory.Array:
        return self.vendor.bind(self._new_binding(), dtype, is_small=False)

    def _new_binding(self) -> int:
        self.bindings.append(f"%binding{len(self.bindings)}")
        return len(self.bindings) - 1

    def _array(self, buffer: Buffer) -> memory.Array:
        return self.workspaces[buffer.dtype] if buffer.address_space == "workspace" else self.arrays[buffer]

    def _parameter(self, source: Source, dtype: DType) -> Value:
        def word(number: int) -> Value:
            if self.words is None:
                return Value(f"%word{number}", u32, 1)
            return memory.load(self.out, self.words, Access(u32, 1, self.out.constant(number, i64), 1, None))

        return self._from_words(list(map(word, self.numbers[source])), dtype)

    def _exchange(self, x: Value, distance: int) -> Value:
        """Lanes exchange 32 bits at a time."""
        out = self.out
        operands = f"{out.constant(distance, i32)}, {out.constant(self.target.threads_per_wave, i32)}"

        def shuffled(word: Value) -> Value:
            name = out.name()
            out.line(f"{name}:2 = gpu.shuffle xor {word}, {operands} : {word.type}")
            return Value(f"{name}#0", word.dtype, 1)

        if x.dtype == f32:
            return shuffled(x)
        return self._from_words(list(map(shuffled, self._to_words(x))), x.dtype)

    def _to_words(self, x: Value) -> list[Value]:
        out, bits = self.out, x if x.dtype == i1 else self.out.reinterpret(x, BITS[x.dtype.itemsize])
        if x.dtype.itemsize < 8:
            return [elementwise.cast(out, bits, u32)]
        high = elementwise.lower(out, "shr", [bits, out.constant(32, i64)])
        return [elementwise.cast(out, half, u32) for half in (bits, high)]

    def _from_words(self, words: Sequence[Value], dtype: DType) -> Value:
        out, bits = self.out, words[0]
        if len(words) == 2:
            low, high = (elementwise.cast(out, word, i64) for word in words)
            bits = out.op(f"arith.shli {high}, {out.constant(32, i64)} : i64", i64, 1)
            bits = elementwise.lower(out, "or", [bits, low])
        if dtype == i1:
            return elementwise.cast(out, bits, i1)
        return out.reinterpret(elementwise.cast(out, bits, BITS[dtype.itemsize]), dtype)


def _written_bindings(interface: Interface) -> dict[int, DType]:
    tensors = {i: buffer.dtype for i, buffer in enumerate(interface.tensors) if buffer in interface.written}
    return tensors | dict(enumerate(interface.workspace_dtypes, len(interface.tensors)))


def thread_counts(threads: int, target: GpuTarget) -> str:
    """For a `translation_info`. On Vulkan, IREE demands its `subgroup_size` of the driver."""
    wave_size = f" subgroup_size = {target.threads_per_wave}" if target.requests_wave_size else ""
    return f"workgroup_size = [{threads}, 1, 1]{wave_size}"


def gpu_interface(
    program: Program,
    plan: GpuPlan,
    workspace: Sequence[Scratch],
    places: Mapping[Buffer, range],
    threads: int,
    **more: Any,
) -> Interface:
    used = program.buffers()
    shared = {buffer: place for buffer, place in places.items() if buffer in used}
    interface = interface_of(program, plan, workspace, threads=threads, shared=shared, work=(), **more)
    return replace(interface, binds_words=not plan.target.takes_by_value(interface))


def emit_module(
    program: Program, interface: Interface, target: GpuTarget, shapes: Shapes, vendor: type[Vendor]
) -> str:
    out = Writer()
    emitter = GpuEmitter(out, program, interface, shapes, vendor(out, target))
    emitter.block(program.body)
    return emitter.module(program.name)
