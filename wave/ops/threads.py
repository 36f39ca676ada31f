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
