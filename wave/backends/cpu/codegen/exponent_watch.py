"""Tells when x86's bf16 dot product may have taken a subnormal factor or sum for zero.

A workgroup keeps the least and the greatest exponent that it has seen on each side of its products.
They are in vectors on the stack, and LLVM drops those that nothing asks about.
"""

from __future__ import annotations

from ....codegen.math.expr import Expr
from ....codegen.mlir import Value, Writer, type_of
from ....ir.dtypes import i16, i64

_LANES = 32
_KEYS = type_of(i16, _LANES)
_IDENTITIES = {"minui": -1, "maxui": 0}
_BIAS = 127

# With biased exponents that add up to this, a product's last bit, and so every sum, is a normal number.
_LEAST_SUM_OF_EXPONENTS = 2 * (_BIAS + 7) - 126

# Against factors below 2**32, each term loses less than 2**-93. Even 2**28 of them are then under half
# a unit in the last place of a result of 2**-40.
_LARGE_EXPONENT, _SMALL_RESULT = _BIAS + 32, 2.0**-40


class ExponentWatch:
    def __init__(self, out: Writer) -> None:
        """`out` must be in the function's entry block."""
        self.out = out
        self.places = {(side, extreme): out.name() for side in (0, 1) for extreme in _IDENTITIES}
        for place in self.places.values():
            out.line(f"{place} = llvm.alloca {out.constant(1, i64)} x {_KEYS} : (i64) -> !llvm.ptr")

    def reset(self) -> None:
        for (_, extreme), place in self.places.items():
            self._store(Expr(self.out, self.out.constant(_IDENTITIES[extreme], i16, _LANES)), place)

    def note(self, side: int, words: Value) -> None:
        out, width = self.out, 2 * words.width
        halves = out.op(f"llvm.bitcast {words} : {words.type} to {type_of(i16, width)}", i16, width)
        factors = Expr(out, out.shuffle(halves, halves, [i % width for i in range(_LANES)]))
        # Doubling drops the sign. Taking one away makes a zero the greatest, so it is never the least.
        unsigned = factors + factors
        for extreme, keys in (("minui", unsigned - 1), ("maxui", unsigned)):
            place = self.places[side, extreme]
            self._store(keys.apply(f"arith.{extreme}", self._load(place)), place)

    def may_have_flushed(self, only_side: int | None, least_result: Value | None = None) -> Value:
        if only_side is None or least_result is None:
            left, right = (self._exponent(side, "minui") for side in (0, 1))
            doubt = left.eq(0) | right.eq(0) | (left + right < _LEAST_SUM_OF_EXPONENTS)
        else:
            least, greatest = (self._exponent(only_side, extreme) for extreme in ("minui", "maxui"))
            doubt = (
                least.eq(0) | (greatest >= _LARGE_EXPONENT) | ~(Expr(self.out, least_result) >= _SMALL_RESULT)
            )
        return doubt.convert("arith.extui", i64).value

    def _exponent(self, side: int, extreme: str) -> Expr:
        keys = self._load(self.places[side, extreme])
        return (
            Expr(self.out, self.out.op(f"vector.reduction <{extreme}>, {keys} : {_KEYS} into i16", i16, 1))
            >> 8
        )

    def _load(self, place: str) -> Expr:
        return Expr(self.out, self.out.op(f"llvm.load {place} : !llvm.ptr -> {_KEYS}", i16, _LANES))

    def _store(self, keys: Expr, place: str) -> None:
        self.out.line(f"llvm.store {keys}, {place} : {_KEYS}, !llvm.ptr")
