"""Streaming stores, which go past the caches. A plain store first reads its cache line from memory.

They serve an elementwise launch that moves so many bytes that its results would not stay in the caches.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....codegen.emit import Access
from ....codegen.math.expr import Expr, where
from ....codegen.mlir import Value, Writer, quoted, type_of
from ....ir.core import Buffer, Program
from ....ir.dtypes import DType, i1, i64
from ....ir.launch import Source, Work
from ....ir.layout import Dim
from ....ops.pieces import StorePiece
from ....tiling.lists import ListShapes
from ..schedule.plan import CpuPlan
from . import memory

# A virtual machine reports the L3 of a whole socket, so these are the usual sizes.
_L3_BYTES, _L3_BYTES_PER_THREAD = 32 << 20, 4 << 20
_LEAST_ROW_BYTES = 1 << 10  # at a row's ends, a line may get both kinds of store, which is slow
_LEAST_VECTOR_BYTES = 32
_MOST_WORK_PER_BYTE = 0.3  # with more, arithmetic sets the pace, and choosing among stores only slows it


class Streams(NamedTuple):
    results: frozenset[Buffer]
    """The tensors that may be written by streaming stores."""
    swept: Sequence[Buffer]
    """The tensors that the launch goes through whole."""
    plan: CpuPlan


def find_streams(program: Program, plan: CpuPlan, work: Work) -> Streams | None:
    shapes, spread = plan.shapes, plan.waves.keys()
    if "avx2" not in plan.target.features or plan.steps or not plan.grid or isinstance(shapes, ListShapes):
        return None
    along = plan.grid[-1].dim
    tensors = [x for x in program.buffers() if not x.is_scratch]
    swept = [x for x in tensors if all(dim in spread or shapes.largest(dim) == 1 for dim in x.dims)]

    def moved(size: Callable[[Dim], int]) -> int:
        return sum(x.dtype.itemsize * math.prod(map(size, x.dims)) for x in swept)

    typical = shapes.sizes.__getitem__
    cycles = sum(cost * math.prod(map(typical, space)) for cost, space in work)
    if moved(shapes.largest) <= _L3_BYTES or cycles > _MOST_WORK_PER_BYTE * moved(typical):
        return None
    if any(along in x.dims and shapes.unit_dim(x) != along for x in swept):
        return None
    ops = list(program.body.walk())
    cached = {op.reads for op in ops} | {op.buffer for op in ops if isinstance(op, StorePiece) and op.atomic}
    results = frozenset(x for x in swept if along in x.dims and x.dtype != i1) & program.written() - cached
    return Streams(results, swept, plan) if results else None


class StreamingStores:
    """Each store chooses as it runs, since the instruction faults on an address that is not aligned."""

    def __init__(self, out: Writer, streams: Streams, parameter: Callable[[Source, DType], Value]) -> None:
        self.out, self.widest, shapes = out, streams.plan.target.vector_bytes, streams.plan.shapes

        def number(value: int) -> Expr:
            return Expr(out, out.constant(value, i64))

        def size(dim: Dim) -> Expr:
            known = shapes.static_size(dim)
            return Expr(out, parameter(Source("size", dim), i64)) if known is None else number(known)

        each = (math.prod(map(size, x.dims), start=number(x.dtype.itemsize)) for x in streams.swept)
        moved = sum(each, number(0))
        workers = Expr(out, parameter(Source("workers"), i64))
        is_large = (moved > _L3_BYTES) & (moved > workers * _L3_BYTES_PER_THREAD)
        self.objections: dict[Buffer, Expr] = {}
        """0 if the result is to be streamed, and else 1, which makes every address look misaligned."""
        for buffer in streams.swept:
            if buffer in streams.results and (along := shapes.unit_dim(buffer)):
                is_wide = size(along) * buffer.dtype.itemsize >= _LEAST_ROW_BYTES
                self.objections[buffer] = where(is_large & is_wide, number(0), 1)

    def takes(self, buffer: Buffer, access: Access) -> bool:
        is_whole = access.mask is None and access.stride == 1
        is_register = access.width * access.dtype.itemsize in (_LEAST_VECTOR_BYTES, self.widest)
        return buffer in self.objections and is_whole and is_register

    def store(self, buffer: Buffer, base: str, access: Access, value: Value) -> None:
        out, vector_bytes = self.out, access.width * access.dtype.itemsize
        pointer = memory.element(out, base, access.dtype, access.offset)
        address = Expr(out, out.op(f"llvm.ptrtoint {pointer} : !llvm.ptr to i64", i64, 1))
        is_streamed = ((address & (vector_bytes - 1)) | self.objections[buffer]).compare("eq", 0)
        with out.region(f"scf.if {is_streamed} {{"):
            # It is assembly because LLVM would merge the two stores into a plain one.
            # And it takes words, because LLVM would hand it a vector of f16 as f32.
            type = type_of(i64, vector_bytes // 8)
            words = out.op(f"llvm.bitcast {value} : {value.type} to {type}", i64, vector_bytes // 8)
            text, operands = quoted("vmovntdq $1, ($0)"), f'"r,v,~{{memory}}" {pointer}, {words}'
            out.line(f"llvm.inline_asm has_side_effects {text}, {operands} : (!llvm.ptr, {type}) -> ()")
        with out.region("} else {"):
            memory.store(out, base, access, value)
        out.line("}")

    def finish(self) -> None:
        """Other threads are sure to see streaming stores only after this."""
        self.out.line('llvm.inline_asm has_side_effects "sfence", "~{memory}" : () -> ()')
