"""Finds the loops of a plain formula."""

from __future__ import annotations

from ..ir.core import Program
from ..ir.shapes import Shapes
from ..schedule.constraints import Requests


def find_loops(program: Program, shapes: Shapes, requests: Requests) -> Program:
    return program
