"""Ops that only CPUs have. Most serve dot products, which take narrow elements in 32-bit words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from ...ir.core import Buffer, Op
from ...ir.launch import ceil_div
from ...ir.layout import Dim
from ...ir.operands import Operand, OptionalOperand
from ...ops.mma import Mma
from ...targets.dots import DotInstruction


class Word(NamedTuple):
    """The `terms` neighbours along `dim` that share a word."""

    dim: Dim
    terms: int

    def __str__(self) -> str:
        return f"{self.terms} of {self.dim}"


def in_words(extents: Mapping[Dim, int], word: Word | None) -> Mapping[Dim, int]:
    return extents if word is None else {**extents, word.dim: ceil_div(extents[word.dim], word.terms)}


class Words(Op):
    """Its positions along the word's dimension count words. Zeros fill the last one of a tile.

    Only a product uses it, directly or through a Stage. As a piece it has one operand, whose
    neighbouring elements it joins, or one for each place in the word.
    """

    word: Word

    watched_side: int | None = None
    """Which factor it is, if it is to be watched for an instruction that flushes subnormals."""


class DotMma(Mma, kw_only=True):
    """A product by a dot-product instruction. Its factors are `Words`, in the instruction's order."""

    dot: DotInstruction
    word: Word

    @property
    def instruction(self) -> object:
        return self.dot


def word_of(op: Op) -> Word | None:
    return op.word if isinstance(op, DotMma) else None


class Watch(Op):
    """Notes the range of exponents in words of bf16, on that side of a product."""

    side: int
    words = Operand()
    has_effect: ClassVar[bool] = True
    is_hint: ClassVar[bool] = True


class MayHaveFlushed(Op):
    """1 if a subnormal could come up in a product of what this workgroup has watched so far, else 0.

    Where only one side is watched, it asks whether a subnormal could show in results of that least magnitude.
    """

    only_side: int | None = None
    least_result = OptionalOperand()
    has_effect: ClassVar[bool] = True


class Dot(Op):
    """One dot-product instruction, on two vectors of words."""

    instruction: DotInstruction
    a, b, accumulator = Operand(), Operand(), Operand()


class IsNew(Op):
    """0 if this worker last came here, in this launch, with the same `number`, else 1. No number is -1."""

    number = Operand()
    has_effect: ClassVar[bool] = True


class Pinned(Op):
    """Its operand, which the compiler must compute before any load that follows."""

    has_effect: ClassVar[bool] = True
    is_hint: ClassVar[bool] = True


ENTRIES = "entries"
"""The dimension of a register tile along which a `Lookup` picks."""


class Lookup(Op):
    """Picks from a vector of a power of two values, at least sixteen, by the low bits of each key."""

    table, keys = Operand(), Operand()


class Prefetch(Op):
    """Asks for the cache line at the offset, which need not be valid."""

    buffer: Buffer
    into_l1: bool = False
    """If not, it goes no further than L2, and leaves L1 to what is in use."""
    offset = Operand()
    has_effect: ClassVar[bool] = True
    is_hint: ClassVar[bool] = True

    @property
    def reads(self) -> Buffer:
        return self.buffer
