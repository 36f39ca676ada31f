"""Spells `wgmma` as inline assembly, since LLVM has no intrinsic for it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from .....codegen.mlir import Value, Writer, type_of
from .....ir.core import Op
from .....ir.dtypes import DType, bf16, f16, i8, i32, i64
from ...codegen.memory import Pointer
from ...codegen.vendor import unknown_zero
from ..codegen import FP8_NAMES
from .assembly import assembly, integer, low_word, shared_address
from .ops import VECTOR_BYTES, AwaitProduct, Descriptor, Pair, WarpgroupMultiply, panel_bytes

_FORMATS = {f16: "f16", bf16: "bf16", i8: "s8", **FP8_NAMES}
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_ADDRESS_BITS = 0x3FFFF


def descriptor(out: Writer, op: Descriptor, start: Pointer, offset: Value) -> Value:
    """Its fields count in units of 16 bytes. Only the low word varies, so only that takes arithmetic."""
    width, itemsize, apply = panel_bytes(op.buffer), op.buffer.dtype.itemsize, partial(integer, out)
    assert op.buffer.panels
    between_panels, between_eight_rows = op.buffer.panels.stride * itemsize, 8 * width
    first = apply("divui", apply("andi", shared_address(out, start), _ADDRESS_BITS), VECTOR_BYTES)
    moved = apply("divui", low_word(out, offset), VECTOR_BYTES // itemsize)
    further = op.constant * itemsize // VECTOR_BYTES + (between_panels // VECTOR_BYTES << 16)
    high = out.constant(_SWIZZLE_CODES[width] << 30 | between_eight_rows // VECTOR_BYTES, i32)
    words = out.vector_of([apply("addi", apply("addi", first, moved), further), high])
    return out.op(f"llvm.bitcast {words} : {words.type} to i64", i64, 1)


def multiply(out: Writer, op: WarpgroupMultiply, factors: Sequence[Value], sums: Sequence[Value]) -> Value:
    """One statement with its fence, so that LLVM cannot put the arithmetic on its registers in between."""
    count, is_float, operands = op.type.layout.width, op.dtype.is_floating_point, _elements(out, sums)
    constraints = [f"={_constraint(op.dtype)}"] * count + [*map(str, range(len(operands)))]

    def operand(x: Value) -> str:
        words = [x] if x.dtype == i64 else _elements(out, [_as_words(out, x)])
        places = ", ".join(f"${len(constraints) + i}" for i in range(len(words)))
        operands.extend(words)
        constraints.extend("l" if word.dtype == i64 else "r" for word in words)
        return places if x.dtype == i64 else f"{{{places}}}"

    formats = ".".join(["f32" if is_float else "s32", *(_FORMATS[x] for x in op.formats)])
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{op.depth}.{formats}"
    results, lines = ", ".join(f"${i}" for i in range(count)), ["wgmma.fence.sync.aligned;"]
    for step, (a, b) in enumerate(zip(factors[::2], factors[1::2])):
        # Whether to add to the sums; the factors' signs; whether those in shared memory are transposed.
        flags = [bool(step or sums), *[True, True] * is_float]
        flags += op.transposed[a.dtype != i64 :] if op.formats[0].itemsize == 2 else ()
        arguments = [f"{{{results}}}", operand(a), operand(b), *(str(int(flag)) for flag in flags)]
        lines.append(f"{name} {', '.join(arguments)};")
    lines += ["wgmma.commit_group.sync.aligned;"] * op.commits
    result = assembly(out, "\\0A\\09".join(lines), constraints, *operands, result=_struct(op))
    return Value(result, op.dtype, count)


def wait(out: Writer, op: AwaitProduct, sums: Sequence[Value]) -> Value:
    """It takes the sums and gives them back, so that no use of them moves above it."""
    operands = _elements(out, sums)
    constraints = [f"={_constraint(op.dtype)}"] * len(operands) + [*map(str, range(len(operands)))]
    text, result = f"wgmma.wait_group.sync.aligned {op.pending};", _struct(op) if sums else ""
    return Value(assembly(out, text, constraints, *operands, result=result), op.dtype, len(operands))


def renewed(out: Writer, fragment: Value, position: Value) -> Value:
    zero = integer(out, "andi", unknown_zero(out, i32), low_word(out, position))
    words = _elements(out, [_as_words(out, fragment)])
    return out.vector_of([integer(out, "xori", word, zero) for word in words])


def pair(out: Writer, op: Pair, sums: Value) -> Value:
    texts = (f"llvm.extractvalue {sums}[{op.first + i}] : {_struct(op.source)}" for i in range(2))
    return out.vector_of([out.op(text, op.dtype, 1) for text in texts])


def _struct(op: Op) -> str:
    return f"!llvm.struct<({', '.join([type_of(op.dtype, 1)] * op.type.layout.width)})>"


def _constraint(dtype: DType) -> str:
    return "f" if dtype.is_floating_point else "r"


def _elements(out: Writer, vectors: Sequence[Value]) -> list[Value]:
    return [out.element(x, i) for x in vectors for i in range(x.width)]


def _as_words(out: Writer, x: Value) -> Value:
    width = x.width * x.dtype.itemsize // 4
    return out.op(f"llvm.bitcast {x} : {x.type} to {type_of(i32, width)}", i32, width)
