"""Picks among sixteen values by a CPU's permutations."""

from __future__ import annotations

from ....codegen.math.expr import Expr, where
from ....codegen.mlir import Value, Writer


def lookup(out: Writer, intrinsic: str, table: Value, keys: Value) -> Value:
    """A permutation heeds as many of a key's bits as its width needs."""
    bits, width = out.reinterpret(table, keys.dtype), keys.width

    def permuted(first: int) -> Expr:
        part = out.shuffle(bits, bits, [(first + i) % table.width for i in range(width)])
        return Expr(out, part).call(f'llvm.call_intrinsic "llvm.{intrinsic}"', Expr(out, keys))

    found = permuted(0)
    if width < table.width:
        found = where((Expr(out, keys) & width).eq(0), found, permuted(width))
    return out.reinterpret(found.value, table.dtype)
