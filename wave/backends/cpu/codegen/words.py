"""Words of narrow elements, and the dot products of them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from ....codegen.math.expr import Expr, fma
from ....codegen.mlir import Value, Writer, native_type_of, type_of
from ....ir.dtypes import f32, i32
from ....targets.dots import BF16_BY_FMA, DotInstruction


def words(out: Writer, parts: Sequence[Value]) -> Value:
    first, bits = parts[0], 8 * parts[0].dtype.itemsize
    if len(parts) == 1:
        width = first.width * bits // 32
        return out.op(f"llvm.bitcast {first} : {first.type} to {type_of(i32, width)}", i32, width)
    places = (Expr(out, part).convert("arith.extui", i32) << i * bits for i, part in enumerate(parts))
    return reduce(operator.or_, places).value


def dot(out: Writer, instruction: DotInstruction, a: Value, b: Value, total: Value) -> Value:
    if instruction == BF16_BY_FMA:
        left, right = Expr(out, a), Expr(out, b)
        upper = fma((left & -0x10000).bitcast(f32), (right & -0x10000).bitcast(f32), Expr(out, total))
        return fma((left << 16).bitcast(f32), (right << 16).bitcast(f32), upper).value
    narrow = native_type_of(instruction.factors[0], total.width * instruction.terms)
    factors = [out.op(f"llvm.bitcast {x} : {x.type} to {narrow}", i32, x.width).name for x in (a, b)]
    typed = [(total.name, total.type)] * instruction.accumulates + [(x, narrow) for x in factors]
    names, types = (", ".join(column) for column in zip(*typed))
    call = f'llvm.call_intrinsic "llvm.{instruction.intrinsic}"({names}) : ({types}) -> {total.type}'
    result = out.op(call, total.dtype, total.width)
    return result if instruction.accumulates else (Expr(out, total) + Expr(out, result)).value
