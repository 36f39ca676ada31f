"""Ops that only GPUs have: those by which the threads of a workgroup work together."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

from ...analysis.patterns import match_pattern
from ...ir.core import Buffer, Op, union
from ...ir.layout import Digit, Dim, Layout, Owner
from ...ir.operands import Operand
from ...ops.elementwise import Elementwise
from ...ops.mma import Mma
from ...ops.pieces import LoadPiece
from ...ops.registers import Below, Load, Store
from ...targets.matrix import MatrixInstruction


class ThreadId(Op):
    """The thread's number in its workgroup: its wave's times the lanes in a wave, plus its lane's."""


class Barrier(Op):
    """All threads wait here, and then see what the others wrote to shared memory."""

    orders_global: bool

    has_effect: ClassVar[bool] = True


class Exchange(Op):
    """The operand's value in the lane whose number differs from this lane's in the bit `distance`."""

    distance: int


class MatrixUse(NamedTuple):
    """A matrix instruction, and the dimensions that its m, n and k run along."""

    instruction: MatrixInstruction
    m: Dim
    n: Dim
    k: Dim

    depth: tuple[Digit, ...]
    """The operands' digits along k. A sum does not mind its order, so only their lanes are prescribed."""

    @property
    def fragments(self) -> list[Layout]:
        """The layouts of A, B and C, by the kernel's own names."""
        layouts = self.instruction.a, self.instruction.b, self.instruction.c
        return [Layout(tuple((getattr(self, axis), digits) for axis, digits in x.digits)) for x in layouts]

    def operand_unit(self, fragment: Layout, result: Layout) -> Layout:
        """The waves divide an operand as they divide the result; the lanes, as the instruction wants."""
        waves = {
            dim: [digit for digit in digits if digit.owner == Owner.WAVE] for dim, digits in result.digits
        }
        lanes = dict(fragment.digits) | {self.k: self.depth}
        return Layout.of(
            {dim: [*waves.get(dim, ()), *lanes.get(dim, ())] for dim in union(result.dims, fragment.dims)}
        )

    def __str__(self) -> str:
        return f"{self.instruction} on {self.m} x {self.n} x {self.k}"


class MatrixMma(Mma, kw_only=True):
    """A product of register tiles by matrix instructions."""

    use: MatrixUse

    @property
    def instruction(self) -> object:
        return self.use.instruction


class MatrixMultiply(Op):
    """One matrix instruction. Each operand is this lane's elements, as one vector."""

    instruction: MatrixInstruction
    a, b, c = Operand(), Operand(), Operand()


class FromBase(Elementwise):
    """An offset, as a base that all threads share plus this thread's part, which is not negative."""

    base, own = Operand(), Operand()


class Uniform(Op):
    """Declares that all lanes of a wave hold the operand alike, so that it can live in a scalar register."""


class AsyncStore(Store):
    """A copy that goes past the registers, of a value that `as_copy` takes. It ends by `AwaitCopies`."""


def as_copy(value: Op) -> tuple[Load, Below | None] | None:
    """Takes apart a value that is a load, or a load with zeros past a limit."""
    match match_pattern(value, ("where", Below, Load, 0)):
        case [Below() as live, Load() as load, _]:
            return load, live
    return (value, None) if isinstance(value, Load) else None


class CopyPiece(Op):
    """Starts a copy into shared memory, if the guard is true. Unless `is_live` is too, it writes zeros."""

    source: Buffer
    target: Buffer
    width: int
    source_offset, target_offset, guard, is_live = Operand(), Operand(), Operand(), Operand()
    has_effect: ClassVar[bool] = True

    @property
    def reads(self) -> Buffer:
        return self.source

    @property
    def writes(self) -> Buffer:
        return self.target


class CommitCopies(Op):
    """Makes a group of the asynchronous copies that this thread has started since the last."""

    has_effect: ClassVar[bool] = True


class AwaitCopies(Op):
    """Waits until no more than the last `pending` of this thread's groups of copies are in flight."""

    pending: int

    has_effect: ClassVar[bool] = True


class LoadsIssued(Op):
    """The back end may not put off the reads of shared memory that come before this."""

    has_effect: ClassVar[bool] = True


class LoadFragments(Load):
    """A matrix instruction's operand, which a wave loads from shared memory in matrices of eight rows."""

    rows: Layout
    """The row of 16 bytes that each lane points to."""
    across: tuple[Dim, ...]
    """For each bit of a matrix's number within one instruction, the dimension that it moves along."""


class LoadMatrices(LoadPiece):
    """Eight lanes each point to a row of 16 bytes, and the wave shares that matrix out, four bytes a lane.

    The next eight point to the next matrix, for as many as the type holds.
    """

    transposed: bool


def bytes_per_thread(value: Op) -> int:
    layout = value.type.layout
    return len([*layout.pieces()]) * layout.width * value.dtype.itemsize
