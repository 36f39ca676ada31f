"""Wraps a kernel's body as an IREE module for the CPU.

IREE dispatches `@kernel` once, on the calling thread, with the workspace, which holds the tensors'
addresses and the entry point of a thread team. The team runs `@worker`, and each worker draws
workgroups until none is left.
Only IREE knows where the module's constants are, so `@kernel` adds their addresses first.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

from ....codegen.emit import Access, Emitter
from ....codegen.llvm_atomics import LlvmAtomics, Spelling
from ....codegen.math.expr import Expr
from ....codegen.mlir import Value, Writer, quoted
from ....codegen.module import module_text
from ....ir.core import Buffer, Op, Program
from ....ir.dtypes import DType, i64
from ....ir.launch import CALLER_FLUSHES_AT, Interface, Source
from ....ops.leaves import Parameter, WorkerId, WorkgroupId
from ....targets.cpu import CpuTarget
from ..ops import Dot, IsNew, Lookup, MayHaveFlushed, Pinned, Prefetch, Watch, Words
from . import memory, team, words, x86
from .exponent_watch import ExponentWatch
from .lookup import lookup
from .streaming import StreamingStores, Streams

_WORDS = "memref<?xi64>"
_UNBOUNDED = 1 << 60  # a memref's length only has to be an upper bound


class _CpuEmitter(Emitter):
    def __init__(
        self,
        out: Writer,
        program: Program,
        interface: Interface,
        target: CpuTarget,
        streams: Streams | None,
        unshared: Container[Buffer],
        has_segments: bool,
    ) -> None:
        super().__init__(out, program)
        self.target, self.unshared = target, unshared
        if has_segments:
            # Unrolled, a loop whose length varies has several branches to guess wrong.
            self.loop_attributes = (
                " {llvm.loop_annotation = #llvm.loop_annotation<unroll = <disable = true>>}"
            )
        is_watched = any(isinstance(op, Watch | MayHaveFlushed) for op in program.body.walk())
        self.watch = ExponentWatch(out) if is_watched else None
        self.last_numbers = {op: self._on_stack(-1) for op in program.body.walk() if isinstance(op, IsNew)}
        self.offsets = interface.workspace_offsets()
        self.ids: dict[type[Op], Value] = {}
        self.bases = {buffer: out.name() for buffer in interface.bindings}
        for buffer, base in self.bases.items():
            address = self.parameter(Source("address", buffer.name), i64)
            out.line(f"{base} = llvm.inttoptr {address} : i64 to !llvm.ptr")
        self.streaming = streams and StreamingStores(out, streams, self.parameter)

    def load(self, buffer: Buffer, access: Access) -> Value:
        return memory.load(self.out, self._base(buffer), access)

    def store(self, buffer: Buffer, access: Access, value: Value) -> None:
        base = self._base(buffer)
        with self.out.only_if(access.guard):
            if self.streaming and self.streaming.takes(buffer, access):
                self.streaming.store(buffer, base, access, value)
            else:
                memory.store(self.out, base, access, value)

    def atomics_on(self, buffer: Buffer) -> LlvmAtomics:
        return LlvmAtomics(self.out, (1, 2, 4, 8), self._base(buffer), Spelling())

    def update(self, buffer: Buffer, function: str, access: Access, *values: Value) -> None:
        if buffer.is_scratch or buffer in self.unshared:
            memory.update(self.out, self._base(buffer), function, access, *values)
        else:
            super().update(buffer, function, access, *values)

    def value(self, op: Op, operands: Sequence[Value]) -> Value | None:
        match op:
            case Parameter():
                return self.parameter(op.source, op.dtype)
            case WorkerId() | WorkgroupId():
                return self.ids[type(op)]
            case Words():
                return words.words(self.out, operands)
            case Dot():
                return words.dot(self.out, op.instruction, *operands)
            case IsNew():
                return self._is_new(self.last_numbers[op], *operands)
            case Pinned():
                (x,) = operands
                text = f'llvm.inline_asm has_side_effects "", "=v,0" {x} : ({x.type}) -> {x.type}'
                return self.out.op(text, x.dtype, x.width)
            case Lookup():
                return lookup(
                    self.out, self.target.lookups[op.dtype.itemsize, op.type.layout.width], *operands
                )
            case MayHaveFlushed() if self.watch:
                return self.watch.may_have_flushed(op.only_side, *operands)
            case Watch() if self.watch:
                self.watch.note(op.side, *operands)
            case Prefetch():
                memory.prefetch(self.out, self._base(op.buffer), op.buffer.dtype, op.into_l1, *operands)
            case _:
                return super().value(op, operands)
        return None

    def parameter(self, source: Source, dtype: DType) -> Value:
        offset = self.out.constant(self.offsets[source] // dtype.itemsize, i64)
        return memory.load(self.out, "%workspace", Access(dtype, 1, offset, 1, None))

    def _on_stack(self, first: int) -> str:
        out, place = self.out, self.out.name()
        out.line(f"{place} = llvm.alloca {out.constant(1, i64)} x i64 : (i64) -> !llvm.ptr")
        out.line(f"llvm.store {out.constant(first, i64)}, {place} : i64, !llvm.ptr")
        return place

    def _is_new(self, place: str, number: Value) -> Value:
        last = Expr(self.out, self.out.op(f"llvm.load {place} : !llvm.ptr -> i64", i64, 1))
        self.out.line(f"llvm.store {number}, {place} : i64, !llvm.ptr")
        return last.compare("ne", Expr(self.out, number)).convert("arith.extui", i64).value

    def _base(self, buffer: Buffer) -> str:
        return "%workspace" if buffer.is_scratch else self.bases[buffer]


def emit_module(
    program: Program,
    interface: Interface,
    target: CpuTarget,
    streams: Streams | None = None,
    unshared: Container[Buffer] = (),
    has_segments: bool = False,
) -> str:
    out = Writer()
    out.overrides = x86.overrides(target.features)
    constants = [(f"%constant{i}", buffer) for i, buffer in enumerate(interface.constants)]
    functions = [
        *_worker(_CpuEmitter(out, program, interface, target, streams, unshared, has_segments), program),
        *team.functions(interface, target),
        *_entry(interface, constants, target),
    ]
    names = {"%binding": "the workspace"} | {binding: buffer.name for binding, buffer in constants}
    return module_text(program.name, names, out, functions, ["%binding"], ["%binding"], constants=constants)


def _worker(emitter: _CpuEmitter, program: Program) -> list[str]:
    out = emitter.out
    with _in_ieee_mode(out, emitter.target):
        worker = out.op("llvm.call @worker_number(%workspace) : (!llvm.ptr) -> i64", i64, 1)
        emitter.ids = {WorkerId: worker, WorkgroupId: Value("%workgroup", i64, 1)}
        with out.region("scf.while : () -> i64 {"):
            drawn = out.op(f"llvm.call @draw(%workspace, {worker}) : (!llvm.ptr, i64) -> i64", i64, 1)
            out.line(f"%more = arith.cmpi ne, {drawn}, {out.constant(team.NONE_LEFT, i64)} : i64")
            out.line(f"scf.condition(%more) {drawn} : i64")
        with out.region("} do { ^next(%workgroup: i64):"):
            if emitter.watch:
                emitter.watch.reset()
            emitter.block(program.body)
            out.location = None
            out.line("scf.yield")
        out.line("}")
        if emitter.streaming:
            emitter.streaming.finish()
    head = f"llvm.func internal @worker(%workspace: !llvm.ptr) attributes {{{team.PRIVATE}}} {{"
    return [head, *(f"  {line}" for line in (*out.body(), "llvm.return")), "}"]


@contextmanager
def _in_ieee_mode(out: Writer, target: CpuTarget) -> Iterator[None]:
    """IREE makes the calling thread flush subnormals, and the team's threads may be in any mode."""
    saved = out.op(_read_mode(target), i64, 1)
    out.line(_write_mode(target, out.constant(target.assembly.ieee_mode, i64).name))
    yield
    out.line(_write_mode(target, saved.name))


def _read_mode(target: CpuTarget) -> str:
    return f'llvm.inline_asm has_side_effects {quoted(target.assembly.read_float_mode)}, "=r" : () -> i64'


def _write_mode(target: CpuTarget, mode: str) -> str:
    text = quoted(target.assembly.write_float_mode)
    return f'llvm.inline_asm has_side_effects {text}, "r,~{{memory}}" {mode} : (i64) -> ()'


def _entry(interface: Interface, constants: Sequence[tuple[str, Buffer]], target: CpuTarget) -> list[str]:
    offsets = interface.workspace_offsets()
    body = [
        "%zero = arith.constant 0 : index",
        f"%length = arith.constant {_UNBOUNDED} : index",
        *_address("%binding"),
        "%workspace = llvm.inttoptr %binding_address : i64 to !llvm.ptr",
    ]
    for x, buffer in constants:
        body += [
            *_address(x),
            f"{x}_at = arith.constant {offsets[Source('address', buffer.name)] // 8} : index",
            f"memref.store {x}_address, %binding_words[{x}_at] : {_WORDS}",
        ]
    for kind in ("team", "workers"):
        body += [
            f"%{kind}_at = arith.constant {offsets[Source(kind)] // 8} : index",
            f"%{kind} = memref.load %binding_words[%{kind}_at] : {_WORDS}",
        ]
    body += [
        "%none = arith.constant 0 : i64",
        "%alone = arith.cmpi eq, %team, %none : i64",
        "scf.if %alone {",
        "  llvm.call @worker(%workspace) : (!llvm.ptr) -> ()",
        "} else {",
        "  %work = llvm.mlir.addressof @worker : !llvm.ptr",
        "  %threads = arith.trunci %workers : i64 to i32",
        "  %flags = arith.constant 0 : i32",
        # A thread that the team starts now inherits this one's mode for good, and will work for PyTorch too.
        # So it gets the mode that the caller had before IREE changed it.
        f"  %flushes_at = arith.constant {CALLER_FLUSHES_AT // 8} : index",
        f"  %flushes = memref.load %binding_words[%flushes_at] : {_WORDS}",
        f"  %flush_bits = arith.constant {target.assembly.flush_bits} : i64",
        f"  %ieee_mode = arith.constant {target.assembly.ieee_mode} : i64",
        "  %added_bits = arith.muli %flushes, %flush_bits : i64",
        "  %callers_mode = arith.ori %ieee_mode, %added_bits : i64",
        f"  %irees_mode = {_read_mode(target)}",
        f"  {_write_mode(target, '%callers_mode')}",
        f"  %void = llvm.call @start_team(%work, %workspace, %threads, %flags, %team) : {team.CALL_TYPE}",
        f"  {_write_mode(target, '%irees_mode')}",
        "}",
        "return",
    ]
    arguments = ", ".join(f"{x}: !stream.binding" for x in ("%binding", *dict(constants)))
    return [
        f"func.func @kernel({arguments}) attributes {{",
        "    translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>} {",
        *(f"  {line}" for line in body),
        "}",
    ]


def _address(x: str) -> list[str]:
    """Defines `{x}_words` and `{x}_address` for the binding `x`."""
    return [
        f"{x}_words = stream.binding.subspan {x}[%zero] : !stream.binding -> {_WORDS}{{%length}}",
        f"{x}_index = memref.extract_aligned_pointer_as_index {x}_words : {_WORDS} -> index",
        f"{x}_address = arith.index_cast {x}_index : index to i64",
    ]
