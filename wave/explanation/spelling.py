"""Dimensions, as an explanation writes them."""

from __future__ import annotations

import re

from ..ir.layout import Dim
from ..tracing.symbols import LEADING


def named(dim: Dim) -> str:
    """A dimension's name. One that the user gave no symbol is a phrase, in brackets."""
    if dim.startswith(LEADING):
        return f"(axis {dim.removeprefix(LEADING)})"
    return f"({re.sub(' in launch [0-9]+$', '', dim)})" if " " in dim else dim
