"""Ops by which the threads of a workgroup work together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ..ir.core import Op
from ..targets.matrix import MatrixInstruction


@dataclass(frozen=True, eq=False)
class ThreadId(Op):
    """The thread's number in its workgroup: its wave's times the lanes in a wave, plus its lane's."""


@dataclass(frozen=True, eq=False)
class Barrier(Op):
    """All threads wait here, and then see what the others wrote to shared memory."""

    orders_global: bool

    has_effect: ClassVar[bool] = True


@dataclass(frozen=True, eq=False)
class Exchange(Op):
    """The operand as the lane has it whose number differs from ours in the bit `distance`."""

    distance: int


@dataclass(frozen=True, eq=False)
class MatrixMultiply(Op):
    """One matrix instruction. Operands: this lane's elements of A, B and C, each as one vector."""

    instruction: MatrixInstruction


@dataclass(frozen=True, eq=False)
class Uniform(Op):
    """The operand, which all lanes of a wave hold alike. Said so, it can live in a scalar register."""


@dataclass(frozen=True, eq=False)
class CommitCopies(Op):
    """Makes a group of the asynchronous copies that this thread has started since the last."""

    has_effect: ClassVar[bool] = True


@dataclass(frozen=True, eq=False)
class AwaitCopies(Op):
    """Waits until no more than the last `pending` of this thread's groups of copies are in flight."""

    pending: int

    has_effect: ClassVar[bool] = True


@dataclass(frozen=True, eq=False)
class LoadsIssued(Op):
    """The back end may not put off the reads of shared memory that come before this."""

    has_effect: ClassVar[bool] = True
