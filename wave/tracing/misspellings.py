"""Tells a slip of the fingers from the name of a function that Wave lacks."""

from __future__ import annotations

import builtins
import math
import re
from collections.abc import Collection

import numpy
import torch

_LIBRARIES = (builtins, math, numpy, torch, torch.Tensor, torch.special, torch.linalg, torch.nn.functional)
_SHORTEST_WITH_ROOM = 5  # among shorter words, one other letter makes another function: cos and cot


def meant_by(name: str, public: Collection[str]) -> str | None:
    """The one public name of which `name` can only be a misspelling, if there is one."""
    functions = {*public, *(x for library in _LIBRARIES for x in dir(library) if x.islower())}
    if name in functions:
        return None
    near = [x for x in public if x.lower() == name.lower()] or [x for x in functions if _is_slip(name, x)]
    return near[0] if len(near) == 1 and near[0] in public else None


def _is_slip(typed: str, name: str) -> bool:
    """Numbers and first letters carry meaning, as in log2 and rsqrt, so they must agree."""
    if typed.replace("_", "") == name.replace("_", ""):
        return typed.strip("_") == typed and name.strip("_") == name  # PyTorch's `abs_` works in place
    words, wanted = (re.split(r"(_|\d+)", x) for x in (typed, name))
    different = [(a, b) for a, b in zip(words, wanted) if a != b]
    return len(words) == len(wanted) and len(different) == 1 and _is_one_edit(*different[0])


def _is_one_edit(typed: str, word: str) -> bool:
    """Whether two neighbouring letters are swapped, or in a long word one is missing, added or wrong."""
    if typed[:1] != word[:1] or not word.isalpha():
        return False
    at = next(i for i, (a, b) in enumerate(zip(typed + " ", word + " ")) if a != b)
    rest, wanted = typed[at:], word[at:]
    is_edited = rest[1:] in (wanted, wanted[1:]) or rest == wanted[1:]
    return rest[1::-1] + rest[2:] == wanted or (is_edited and len(word) >= _SHORTEST_WITH_ROOM)
