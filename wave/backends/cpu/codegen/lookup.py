"""Picks from a table in registers by a CPU's permutations."""

from __future__ import annotations

from ....codegen.math.expr import Expr, where
from ....codegen.mlir import Value, Writer


def lookup(out: Writer, intrinsic: str, table: Value, keys: Value) -> Value:
    """A permutation heeds as many of a key's bits as its width needs. Each higher bit takes a choice."""
    bits, width = out.reinterpret(table, keys.dtype), keys.width

    def among(first: int, count: int) -> Expr:
        if count > width:
            half = count // 2
            return where((Expr(out, keys) & half).eq(0), among(first, half), among(first + half, half))
        part = out.shuffle(bits, bits, [(first + i) % table.width for i in range(width)])
        return Expr(out, part).call(f'llvm.call_intrinsic "llvm.{intrinsic}"', Expr(out, keys))

    return out.reinterpret(among(0, table.width).value, table.dtype)
