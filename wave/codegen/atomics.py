"""Atomic updates of memory: by one instruction where one is right, else by compare-and-swap.

Ordering is relaxed and the scope is the device. Elements go one at a time, so repeated addresses all count.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce

from ..errors import WaveError
from ..ir.dtypes import NAMES, DType, computed_in, i32, i64, u32
from ..ops.atomics import EXCHANGES
from . import elementwise
from .math.casts import cast
from .math.control import State, if_any, repeat
from .math.expr import Expr, where
from .mlir import BITS, Value, Writer

Elements = Sequence[tuple[Value, Value | None]]
"""Each element's offset, and whether it is live."""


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

    def update(self, function: str, elements: Elements, *values: Value) -> None:
        """`values` are what is sent, and for a compare_exchange what is expected."""
        out, dtype = self.out, values[0].dtype
        for i, (offset, live) in enumerate(elements):
            with out.only_if(live):
                if (function, dtype) == ("add", i64) and dtype.itemsize > max(self.sizes):
                    self._add_two_words(Expr(out, offset), Expr(out, out.element(values[0], i)))
                else:
                    self._update_element(function, offset, values, i)

    def fetch_and_update(
        self, function: str, elements: Elements, guard: Value | None, *values: Value
    ) -> Value:
        """`update`, which also gives what each element held, or 0 if it is not live or `guard` is false."""
        out, found = self.out, []
        for i, (offset, live) in enumerate(elements):
            conditions = [Expr(out, x) for x in (live, guard) if x]

            def fetch(offset: Value = offset, i: int = i) -> State:
                return [self._update_element(function, offset, values, i)]

            zero = Expr(out, out.constant(0, values[0].dtype))
            (old,) = if_any(reduce(operator.and_, conditions), fetch, [zero]) if conditions else fetch()
            found.append(old.value)
        return out.vector_of(found)

    def _update_element(self, function: str, offset: Value, values: Sequence[Value], i: int) -> Expr:
        out, dtype = self.out, values[0].dtype
        index, size = Expr(out, offset), dtype.itemsize
        x, *expected = (Expr(out, out.element(value, i)) for value in values)
        if size > max(self.sizes):
            raise WaveError(
                f"this device has no 64-bit atomics, which an atomic {function} of {NAMES[dtype]} needs"
                + " if its result is used" * ((function, dtype) == ("add", i64)),
                'Use a 32-bit dtype, or target="cpu".',
                out.location,
            )
        if function in EXCHANGES:
            x, *expected = (y.bitcast(BITS[size]) for y in (x, *expected))
        if size < min(self.sizes):
            old = self._update_within_word(size, index, lambda old: combined(function, old, x, *expected))
        elif expected:
            old = self.compare_and_swap(self.place(x.dtype, index), expected[0], x)
        elif self.has_instruction(function, x.dtype):
            old = self.modify(function, self.place(x.dtype, index), x)
        else:
            old = self._replace(BITS[size], index, lambda old: combined(function, old, x))
        return old.bitcast(dtype)

    def _update_within_word(self, size: int, index: Expr, changed: Callable[[Expr], Expr]) -> Expr:
        """The other bytes are put back as they were found, so they may be another tensor's, or padding."""
        per_word = 4 // size
        shift = cast(index & per_word - 1, u32) * (8 * size)

        def changed_word(word: Expr) -> Expr:
            old = cast(word >> shift, BITS[size])
            return word ^ (old ^ changed(old)).convert("arith.extui", u32) << shift

        return cast(self._replace(u32, index >> per_word.bit_length() - 1, changed_word) >> shift, BITS[size])

    def _add_two_words(self, index: Expr, x: Expr) -> None:
        """A 64-bit add as two 32-bit adds. The thread that wraps the low word adds the carry."""
        low = cast(x, u32)
        carry = self.modify("add", self.place(u32, index * 2), low) + low < low
        high = cast(x >> 32, i32) + cast(carry, i32)
        with self.out.only_if(high.ne(0).value):
            self.modify("add", self.place(i32, index * 2 + 1), high)

    def _replace(self, dtype: DType, index: Expr, changed: Callable[[Expr], Expr]) -> Expr:
        """A compare-and-swap loop, which gives what it replaced. It compares bits, to end on NaN too."""
        place = self.place(dtype, index)

        def attempt(old: Expr) -> tuple[Expr, State]:
            new = changed(old)
            # Most maxima change nothing, and then need not contend.
            (found,) = if_any(new.ne(old), lambda: [self.compare_and_swap(place, old, new)], [old])
            return found.ne(old), [found]

        return repeat(attempt, [self.load(place, dtype)])[0]


def combined(function: str, bits: Expr, x: Expr, expected: Expr | None = None) -> Expr:
    """`function(element, x)`, where the element and the result are given as their bits."""
    if function in EXCHANGES:
        return x if expected is None else where(bits.ne(expected), bits, x)
    operands = [cast(y, computed_in(x.dtype)).value for y in (bits.bitcast(x.dtype), x)]
    return cast(Expr(x.out, elementwise.lower(x.out, function, operands)), x.dtype).bitcast(bits.dtype)
