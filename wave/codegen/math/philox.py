"""One word of a block of Philox in each lane. Neighbouring lanes that want the same block share its cost."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.dtypes import i64, u32
from ...ops.philox import WORDS, block, pick
from .casts import cast
from .control import State, any_lane, either
from .expr import Expr, where


def philox(key: Expr, low: Expr, high: Expr, number: Expr) -> Expr:
    """Whether lanes share blocks is asked as the kernel runs, so the answer never changes a value."""
    inputs, width, group = (key, low, high), key.width, min(key.width, WORDS)
    groups = [lane // group for lane in range(width)]

    def words_of(key: Expr, low: Expr, high: Expr) -> list[Expr]:
        return [cast(word, u32) for word in block(key, low, high, _low_half)]

    def one_block_each() -> State:
        return [pick(words_of(*inputs), cast(number, u32), where)]

    def one_block_a_group() -> State:
        return [pick([_lanes(word, groups) for word in words_of(*leaders)], cast(number, u32), where)]

    if width == 1:
        return cast(one_block_each()[0], i64)
    leaders = [_lanes(x, range(0, width, group)) for x in inputs]
    differences = [x ^ _lanes(leader, groups) for x, leader in zip(inputs, leaders)]
    differs = any_lane((differences[0] | differences[1] | differences[2]).ne(0))
    return cast(either(differs, one_block_each, one_block_a_group, [cast(number, u32)])[0], i64)


def _low_half(x: Expr) -> Expr:
    """By casts, since a mask of 64 bits crashes lavapipe with subgroups of 16."""
    return cast(cast(x, u32), i64)


def _lanes(x: Expr, picks: Sequence[int]) -> Expr:
    out, value = x.out, x.value
    if 1 in (x.width, len(picks)):
        return Expr(out, out.vector_of([out.element(value, lane) for lane in picks]))
    return Expr(out, out.shuffle(value, value, picks))
