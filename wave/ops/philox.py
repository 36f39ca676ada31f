"""Philox4x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".

It turns a key of 64 bits and a counter of 128 into a block of four random words of 32 bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

WORDS = 4
_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LOW_WORD = 0xFFFFFFFF


def _masked(x: Any) -> Any:
    return x & _LOW_WORD


def block(key: Any, low: Any, high: Any, low_half: Callable[[Any], Any] = _masked) -> list[Any]:
    """The words for the counter with these halves. It takes i64 values of any kind that has operators.

    Each word is the low half of its value, and the high half holds anything. That keeps a vector of words
    in the form that a CPU's widening multiplication takes.
    """
    keys, words = [key, key >> 32], [low, low >> 32, high, high >> 32]
    for _ in range(_ROUNDS):
        first, second = (low_half(word) * factor for word, factor in zip(words[::2], _MULTIPLIERS))
        words = [second >> 32 ^ words[1] ^ keys[0], second, first >> 32 ^ words[3] ^ keys[1], first]
        keys = [key + step for key, step in zip(keys, _KEY_STEPS)]
    return words


def pick(words: list[Any], number: Any, where: Callable[[Any, Any, Any], Any]) -> Any:
    """The word that the last two bits of `number` name."""
    is_odd = (number & 1) > 0
    return where((number & 2) > 0, where(is_odd, words[3], words[2]), where(is_odd, words[1], words[0]))


def reference(key: torch.Tensor, low: torch.Tensor, high: torch.Tensor, number: torch.Tensor) -> torch.Tensor:
    return _masked(pick(block(key, low, high), number, torch.where))  # type: ignore[no-any-return]
