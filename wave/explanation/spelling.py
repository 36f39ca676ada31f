"""Dimensions and amounts, as an explanation writes them."""

from __future__ import annotations

import re

from ..ir.layout import Dim
from ..tracing.symbols import LEADING


def named(dim: Dim) -> str:
    """Those that the user gave no symbol are phrases, in brackets."""
    if dim.startswith(LEADING):
        return f"(axis {dim.removeprefix(LEADING)})"
    return f"({re.sub(' in launch [0-9]+$', '', dim)})" if " " in dim else dim


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def spelled_bytes(count: int) -> str:
    power = min(3, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.4g} {['B', 'KiB', 'MiB', 'GiB'][power]}"
