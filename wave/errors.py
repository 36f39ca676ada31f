"""The one exception for the user's mistakes, and where in their code it points."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

import torch

_PACKAGE = os.path.dirname(__file__) + os.sep


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def is_ours(file: str) -> bool:
    """A context manager of ours has a frame of contextlib's around it."""
    return file.startswith(_PACKAGE) or file == contextlib.__file__


def user_location() -> Location:
    """The innermost line on the stack that is not Wave's own."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)


class WaveError(Exception):
    """A mistake in a kernel, its constraints or a call: the cause, the user's line and a way out."""

    def __init__(self, cause: str, way_out: str, location: Location | None = None) -> None:
        if torch.compiler.is_dynamo_compiling():  # it has no frames, and may trace code that catches this
            location = Location("", 0)
        self.location = location or user_location()
        self.args = cause, way_out, self.location

    def at(self, location: Location | None, context: str = "") -> WaveError:
        """The same mistake, blamed on another line."""
        cause, way_out, _ = self.args
        return WaveError(context + cause, way_out, location)

    def __str__(self) -> str:
        cause, way_out, _ = self.args
        source = linecache.getline(*self.location).strip()
        return f"{cause}\n  {f'{self.location}    {source}'.rstrip()}\n  {way_out}"
