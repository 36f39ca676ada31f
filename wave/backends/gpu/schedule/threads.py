"""Hands a workgroup's threads out to dimensions.

A thread's number is a mixed-radix number too. Its smallest digits, here called bits, are what a
dimension is assigned. Threads that differ only in unassigned bits hold replicas.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import sympy

from ....ir.layout import Digit, Dim, Layout, Owner
from ....schedule.powers import power_of_two_below


def thread_bits(lanes: int, wave_counts: Iterable[int]) -> tuple[Digit, ...]:
    """From the fastest to the slowest. Each wave count is the product of consecutive bits."""
    bits = [Digit(Owner.LANE, 2, 1 << i) for i in range(lanes.bit_length() - 1)]
    stride = lanes
    for count in wave_counts:
        for factor in sympy.factorint(count, multiple=True):
            bits.append(Digit(Owner.WAVE, factor, stride))
            stride *= factor
    return tuple(bits)


class ThreadAllocation:
    """A unit layout in the making: the least that a register tile can be."""

    def __init__(self, bits: Sequence[Digit]) -> None:
        self.bits = bits
        self.free = list(bits)
        self.digits: dict[Dim, list[Digit]] = {}

    @property
    def has_vector(self) -> bool:
        return any(digit.owner == Owner.ELEMENT for digits in self.digits.values() for digit in digits)

    def extent(self, dim: Dim) -> int:
        return math.prod(digit.radix for digit in self.digits.get(dim, ()))

    def assign(self, dim: Dim, digits: Sequence[Digit]) -> bool:
        """Gives `dim` all of the digits, or none if another dimension has any. Returns which."""
        wanted = [bit for bit in self.bits if any(_covers(digit, bit) for digit in digits)]
        second_vector = self.has_vector and any(digit.owner == Owner.ELEMENT for digit in digits)
        if second_vector or any(bit not in self.free for bit in wanted):
            return False
        self.free = [bit for bit in self.free if bit not in wanted]
        self.digits[dim] = [*digits, *self.digits.get(dim, ())]
        return True

    def vectorize(self, dim: Dim, extent: int, width: int) -> None:
        width = min(width, power_of_two_below(extent))
        if width > 1:
            self.assign(dim, [Digit(Owner.ELEMENT, width)])

    def cover(self, dim: Dim, extent: int, owners: Sequence[Owner]) -> None:
        """Takes free bits, the fastest first, until there is a thread for all of `extent`."""
        for bit in [bit for bit in self.free if bit.owner in owners]:
            if self.extent(dim) < extent:
                self.assign(dim, [bit])

    def layout(self) -> Layout:
        return Layout.of({dim: _merged(digits) for dim, digits in self.digits.items()})


def _covers(digit: Digit, bit: Digit) -> bool:
    return digit.owner == bit.owner and digit.stride <= bit.stride < digit.stride * digit.radix


def _merged(digits: Sequence[Digit]) -> list[Digit]:
    """Waves go outermost, and neighbouring bits become one digit, which takes one division."""
    merged: list[Digit] = []
    for digit in sorted(digits, key=lambda digit: digit.owner != Owner.WAVE):
        last = merged[-1] if merged else None
        if (
            last
            and last.owner == digit.owner
            and digit.is_thread
            and last.stride == digit.stride * digit.radix
        ):
            merged[-1] = digit._replace(radix=digit.radix * last.radix)
        else:
            merged.append(digit)
    return merged
