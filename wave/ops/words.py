"""Narrow elements side by side in 32-bit words, as a CPU's dot-product instructions take them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..ir.core import Op
from ..ir.launch import ceil_div
from ..ir.layout import Dim
from ..targets.dots import DotInstruction


class Word(NamedTuple):
    """So many neighbours along a dimension."""

    dim: Dim
    terms: int

    def __str__(self) -> str:
        return f"{self.terms} of {self.dim}"


def in_words(extents: Mapping[Dim, int], word: Word | None) -> Mapping[Dim, int]:
    return extents if word is None else {**extents, word.dim: ceil_div(extents[word.dim], word.terms)}


@dataclass(frozen=True, eq=False)
class Words(Op):
    """Its positions along the word's dimension count words. Zeros fill the last one of a tile.

    Only a product uses it, directly or through a Stage. As a piece it has one operand, whose
    neighbouring elements it joins, or one for each place in the word.
    """

    word: Word

    watched_side: int | None = None
    """Which factor it is, if it is to be watched for an instruction that flushes subnormals."""


@dataclass(frozen=True, eq=False)
class Watch(Op):
    """Notes the range of exponents in the operand, which is words of bf16 on that side of a product."""

    side: int

    has_effect: ClassVar[bool] = True


@dataclass(frozen=True, eq=False)
class MayHaveFlushed(Op):
    """1 if a subnormal could come up in a product of what this workgroup has watched so far, else 0.

    Where only one side is watched, the operand is the least magnitude among the product's results,
    and the question is whether a subnormal could show in those.
    """

    only_side: int | None = None

    has_effect: ClassVar[bool] = True


@dataclass(frozen=True, eq=False)
class Dot(Op):
    """One instruction. Operands: two vectors of words, and the accumulator."""

    instruction: DotInstruction
