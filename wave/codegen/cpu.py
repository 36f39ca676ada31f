"""Wraps a kernel's body as an IREE module for the CPU.

IREE dispatches `@kernel` once, on the calling thread. It hands `@worker` to the thread team whose
entry point it finds in the workspace, and each worker draws workgroups from a counter until none
is left, so a slow core or a light tile leaves nobody idle.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..ir.core import Buffer, Op, Program
from ..ir.dtypes import DType, i64
from ..ir.launch import HEADER_BYTES, Interface, Source
from ..ops.leaves import Parameter, WorkerId, WorkgroupId
from ..targets.target import Target
from . import cpu_memory
from .emit import Access, Emitter
from .mlir import Value, Writer, quoted

_BYTES = "memref<?xi8>"
_TENSOR = "tensor<?xi8>"
_TEAM_ARGUMENTS = "!llvm.ptr, !llvm.ptr, i32, i32, i64"
_PRIVATE = 'no_inline, sym_visibility = "private"'
_UNBOUNDED = 1 << 60  # a memref's length only has to be an upper bound


class _Environment:
    """Binding 0 is the workspace, and the tensors follow."""

    def __init__(self, out: Writer, interface: Interface) -> None:
        self.out, self.bindings = out, interface.bindings
        self.slots = {source: slot for slot, (source, _) in enumerate(interface.parameters)}
        self.ids: dict[type[Op], Value] = {}
        for i in range(1 + len(self.bindings)):
            slot = cpu_memory.element(out, "%addresses", i64, out.constant(i, i64))
            out.line(f"%base{i} = llvm.load {slot} : !llvm.ptr -> !llvm.ptr")

    def load(self, buffer: Buffer, access: Access) -> Value:
        return cpu_memory.load(self.out, self._base(buffer), access)

    def store(self, buffer: Buffer, access: Access, value: Value) -> None:
        cpu_memory.store(self.out, self._base(buffer), access, value)

    def prefetch(self, buffer: Buffer, offset: Value) -> None:
        cpu_memory.prefetch(self.out, self._base(buffer), buffer.dtype, offset)

    def input(self, op: Op) -> Value:
        return self.parameter(op.source, op.dtype) if isinstance(op, Parameter) else self.ids[type(op)]

    def parameter(self, source: Source, dtype: DType) -> Value:
        offset = self.out.constant((HEADER_BYTES + 8 * self.slots[source]) // dtype.itemsize, i64)
        return cpu_memory.load(self.out, "%base0", Access(dtype, 1, offset, 1, None))

    def draw(self, counter: int) -> Value:
        out = self.out
        pointer = cpu_memory.element(out, "%base0", i64, out.constant(counter, i64))
        return out.op(
            f"llvm.atomicrmw add {pointer}, {out.constant(1, i64)} monotonic : !llvm.ptr, i64", i64, 1
        )

    def _base(self, buffer: Buffer) -> str:
        return f"%base{0 if buffer.is_scratch else 1 + self.bindings.index(buffer)}"


def emit_module(program: Program, interface: Interface, target: Target) -> str:
    worker, aliases = _worker(program, interface, target)
    tensors = [f"%binding{i}" for i in range(1 + len(interface.bindings))]
    contents = ", ".join(
        f"{name} is {quoted(buffer.name)}" for name, buffer in zip(tensors[1:], interface.bindings)
    )
    lines = [
        *aliases,
        f"// {quoted(program.name)}: {tensors[0]} is the workspace, {contents}",
        "stream.executable private @wave {",
        "  stream.executable.export public @kernel workgroups() -> (index, index, index) {",
        "    %one = arith.constant 1 : index",
        "    stream.return %one, %one, %one : index, index, index",
        "  }",
        "  builtin.module {",
        *(f"    {line}" for line in (*worker, *_start_team(target), *_entry(tensors, interface))),
        "  }",
        "}",
        *_main(tensors, interface),
    ]
    return "\n".join(lines) + "\n"


def _worker(program: Program, interface: Interface, target: Target) -> tuple[list[str], list[str]]:
    out = Writer()
    environment = _Environment(out, interface)
    with _flushing_subnormals(out, target):
        count = environment.parameter(Source("workgroups"), i64)
        environment.ids = {WorkerId: environment.draw(1), WorkgroupId: Value("%workgroup", i64, 1)}
        with out.region("scf.while : () -> i64 {"):
            drawn = environment.draw(0)
            out.line(f"%more = arith.cmpi slt, {drawn}, {count} : i64")
            out.line(f"scf.condition(%more) {drawn} : i64")
        with out.region("} do { ^next(%workgroup: i64):"):
            Emitter(out, environment).block(program.body)
            out.location = None
            out.line("scf.yield")
        out.line("}")
    head = f"llvm.func internal @worker(%addresses: !llvm.ptr) attributes {{{_PRIVATE}}} {{"
    lines = [head, *(f"  {line}" for line in (*out.body(), "llvm.return")), "}"]
    return lines, out.location_aliases()


@contextmanager
def _flushing_subnormals(out: Writer, target: Target) -> Iterator[None]:
    """IREE does this for the calling thread. The team's threads must compute the same numbers."""
    mode = target.assembly

    def assembly(text: str, constraints: str, operands: str, types: str) -> str:
        return f"llvm.inline_asm has_side_effects {quoted(text)}, {quoted(constraints)} {operands} : {types}"

    saved = out.op(assembly(mode.read_float_mode, "=r", "", "() -> i64"), i64, 1)
    flushing = out.op(f"arith.ori {saved}, {out.constant(mode.flush_bits, i64)} : i64", i64, 1)
    out.line(assembly(mode.write_float_mode, "r,~{memory}", flushing.name, "(i64) -> ()"))
    yield
    out.line(assembly(mode.write_float_mode, "r,~{memory}", saved.name, "(i64) -> ()"))


def _start_team(target: Target) -> list[str]:
    """Calls its last argument on the others. It is assembly because IREE rejects an indirect call."""
    arguments = ", ".join(f"%argument{i}: {type}" for i, type in enumerate(_TEAM_ARGUMENTS.split(", ")))
    naked, jump = f'{_PRIVATE}, passthrough = ["naked"]', quoted(target.assembly.jump_to_fifth_argument)
    return [
        f"llvm.func internal @start_team({arguments}) attributes {{{naked}}} {{",
        f'  llvm.inline_asm has_side_effects {jump}, "" : () -> ()',
        "  llvm.unreachable",
        "}",
    ]


def _entry(tensors: list[str], interface: Interface) -> list[str]:
    sources = [source for source, _ in interface.parameters]
    body = [
        "%zero = arith.constant 0 : index",
        f"%length = arith.constant {_UNBOUNDED} : index",
        f"%count = arith.constant {len(tensors)} : i64",
        "%addresses = llvm.alloca %count x i64 : (i64) -> !llvm.ptr",
        f"%words = stream.binding.subspan {tensors[0]}[%zero] : !stream.binding -> memref<?xi64>{{%length}}",
    ]
    for i, name in enumerate(tensors):
        body += [
            f"{name}_bytes = stream.binding.subspan {name}[%zero] : !stream.binding -> {_BYTES}{{%length}}",
            f"{name}_index = memref.extract_aligned_pointer_as_index {name}_bytes : {_BYTES} -> index",
            f"{name}_address = arith.index_cast {name}_index : index to i64",
            f"{name}_slot = llvm.getelementptr %addresses[{i}] : (!llvm.ptr) -> !llvm.ptr, i64",
            f"llvm.store {name}_address, {name}_slot : i64, !llvm.ptr",
        ]
    for kind in ("team", "workers"):
        body += [
            f"%{kind}_at = arith.constant {HEADER_BYTES // 8 + sources.index(Source(kind))} : index",
            f"%{kind} = memref.load %words[%{kind}_at] : memref<?xi64>",
        ]
    body += [
        "%one = arith.constant 1 : i64",
        "%alone = arith.cmpi eq, %workers, %one : i64",
        "scf.if %alone {",
        "  llvm.call @worker(%addresses) : (!llvm.ptr) -> ()",
        "} else {",
        "  %work = llvm.mlir.addressof @worker : !llvm.ptr",
        "  %threads = arith.trunci %workers : i64 to i32",
        "  %flags = arith.constant 0 : i32",
        f"  llvm.call @start_team(%work, %addresses, %threads, %flags, %team) : ({_TEAM_ARGUMENTS}) -> ()",
        "}",
        "return",
    ]
    return [
        f"func.func @kernel({', '.join(f'{name}: !stream.binding' for name in tensors)}) attributes {{",
        "    translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>} {",
        *(f"  {line}" for line in body),
        "}",
    ]


def _main(tensors: list[str], interface: Interface) -> list[str]:
    # IREE writes in place only to a result that is tied to its operand and then returned.
    tied = [
        tensors[0],
        *(name for name, buffer in zip(tensors[1:], interface.bindings) if buffer in interface.written),
    ]
    results = ", ".join([_TENSOR] * len(tied))
    return [
        f"func.func @main({', '.join(f'{name}: {_TENSOR}' for name in tensors)}) -> ({results}) {{",
        "  %zero = arith.constant 0 : index",
        *(f"  {name}_size = tensor.dim {name}, %zero : {_TENSOR}" for name in tensors),
        f"  %done:{len(tied)} = flow.dispatch @wave::@kernel({', '.join(tensors)})",
        f"      : ({', '.join(f'{_TENSOR}{{{name}_size}}' for name in tensors)})",
        f"      -> ({', '.join(f'{name}{{{name}_size}}' for name in tied)})",
        f"  return {', '.join(f'%done#{i}' for i in range(len(tied)))} : {results}",
        "}",
    ]
