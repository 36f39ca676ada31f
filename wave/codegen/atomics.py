"""Atomic updates of memory: by one instruction where one is right, else by compare-and-swap.

Ordering is relaxed and the scope is the device. Elements go one at a time, so repeated addresses all count.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from ..errors import WaveError
from ..ir.dtypes import NAMES, DType, computed_in, i32, i64, u32
from . import elementwise
from .emit import Access
from .math.casts import cast
from .math.control import State, if_any, repeat
from .math.expr import Expr
from .mlir import BITS, Value, Writer


class Atomics(ABC):
    """Atomic updates of one buffer. A subclass spells the instructions, on addresses that `place` gives."""

    def __init__(self, out: Writer, sizes: tuple[int, ...]) -> None:
        """`sizes` are the bytes that an instruction can work on."""
        self.out, self.sizes = out, sizes

    @abstractmethod
    def place(self, dtype: DType, index: Expr) -> str:
        """The address of element `index` of the buffer, seen as an array of `dtype`."""

    @abstractmethod
    def load(self, place: str, dtype: DType) -> Expr: ...

    @abstractmethod
    def compare_and_swap(self, place: str, expected: Expr, new: Expr) -> Expr:
        """Stores `new` if `place` holds `expected`. Returns the old value."""

    @abstractmethod
    def modify(self, function: str, place: str, x: Expr) -> Expr:
        """Combines `x` with the element at `place` by `function`. Returns the old value."""

    def has_instruction(self, function: str, dtype: DType) -> bool:
        """Whether `modify` can do this update. No machine's float maximum keeps NaN."""
        return not dtype.is_floating_point

    def update(self, function: str, access: Access, value: Value) -> None:
        out = self.out
        for i, (offset, live) in enumerate(access.elements(out)):
            with out.only_if(live):
                self._update_element(function, Expr(out, offset), Expr(out, out.element(value, i)))

    def _update_element(self, function: str, index: Expr, x: Expr) -> None:
        size = x.dtype.itemsize
        if size < min(self.sizes):
            self._update_within_word(function, index, x)
        elif size > max(self.sizes):
            self._update_two_words(function, index, x)
        elif self.has_instruction(function, x.dtype):
            self.modify(function, self.place(x.dtype, index), x)
        else:
            self._replace(BITS[size], index, lambda old: _combined(function, old, x))

    def _update_within_word(self, function: str, index: Expr, x: Expr) -> None:
        """The other bytes are put back as they were found, so they may be another tensor's, or padding."""
        size, per_word = x.dtype.itemsize, 4 // x.dtype.itemsize
        shift = cast(index & per_word - 1, u32) * (8 * size)

        def changed(word: Expr) -> Expr:
            old = cast(word >> shift, BITS[size])
            return word ^ (old ^ _combined(function, old, x)).convert("arith.extui", u32) << shift

        self._replace(u32, index >> per_word.bit_length() - 1, changed)

    def _update_two_words(self, function: str, index: Expr, x: Expr) -> None:
        """A 64-bit add as two 32-bit adds. The thread that wraps the low word adds the carry."""
        if (function, x.dtype) != ("add", i64):
            raise WaveError(
                f"this device has no 64-bit atomics, which an atomic {function} of {NAMES[x.dtype]} needs",
                'Use a 32-bit dtype, or target="cpu".',
                self.out.location,
            )
        low = cast(x, u32)
        carry = self.modify("add", self.place(u32, index * 2), low) + low < low
        high = cast(x >> 32, i32) + cast(carry, i32)
        with self.out.only_if(high.ne(0).value):
            self.modify("add", self.place(i32, index * 2 + 1), high)

    def _replace(self, dtype: DType, index: Expr, changed: Callable[[Expr], Expr]) -> None:
        """A compare-and-swap loop. It compares bits, so that it ends on NaN too."""
        place = self.place(dtype, index)

        def attempt(old: Expr) -> tuple[Expr, State]:
            new = changed(old)
            # Most maxima change nothing, and then need not contend.
            (found,) = if_any(new.ne(old), lambda: [self.compare_and_swap(place, old, new)], [old])
            return found.ne(old), [found]

        repeat(attempt, [self.load(place, dtype)])


def _combined(function: str, bits: Expr, x: Expr) -> Expr:
    """`function(element, x)`, where the element and the result are given as their bits."""
    operands = [cast(y, computed_in(x.dtype)).value for y in (bits.bitcast(x.dtype), x)]
    return cast(Expr(x.out, elementwise.lower(x.out, function, operands)), x.dtype).bitcast(bits.dtype)
