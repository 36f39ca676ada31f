"""Matrix products over named dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..errors import WaveError
from ..ir.core import Op, Type, union, without
from ..ir.dtypes import DType, bf16, f16, f32, i8, i16, i32, u8
from ..ir.layout import Digit, Dim, Layout, Owner
from ..targets.dots import DotInstruction
from ..targets.matrix import MatrixInstruction
from .reduce import Contraction
from .words import Word

_ACCUMULATORS = {f16: f32, bf16: f32, i8: i32, u8: i32, i16: i32}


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
        """Those of A, B and C, by the kernel's own names."""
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


@dataclass(frozen=True, eq=False)
class Mma(Contraction):
    """The sum of `a * b`, computed in the op's dtype whatever the operands' are.

    A third operand is the accumulator. In a trace, adding one is an op apart.
    """

    use: MatrixUse | None = None

    dot: DotInstruction | None = None
    word: Word | None = None
    """With these two, the factors are `Words`, in the instruction's order."""

    reproducible: bool = False
    """Whether the order of its additions must be the same under every schedule."""

    def verify(self) -> None:
        a, b = self.operands[:2]
        assert set(self.contracted) <= set(a.dims) & set(b.dims)
        assert set(union(a.dims, b.dims)) <= set(self.space)


def word_of(op: Contraction) -> Word | None:
    return op.word if isinstance(op, Mma) else None


def is_reproducible(op: Op) -> bool:
    """Integers add up to the same in any order."""
    return isinstance(op, Mma) and op.reproducible and op.dtype.is_floating_point


def own_dims(op: Mma, operand: Op) -> list[Dim]:
    """The result's dimensions that this operand has and the other lacks."""
    other = op.operands[operand is op.operands[0]]
    return [dim for dim in op.dims if dim in operand.dims and dim not in other.dims]


def accumulator_dtype(dtype: DType) -> DType:
    return _ACCUMULATORS.get(dtype, dtype)


def mma(a: Op, b: Op, dims: Sequence[Dim], dtype: DType, gained: Sequence[Dim] = ()) -> Mma:
    """`gained` are the dimensions of the per-row bounds that limit `dims`."""
    for dim in dims:
        if dim not in a.dims or dim not in b.dims:
            raise WaveError(
                f"mma cannot contract {dim}: its operands have dimensions "
                f"[{', '.join(a.dims)}] and [{', '.join(b.dims)}]",
                "Contract a dimension that both operands have.",
            )
    return Mma(Type(without(union(a.dims, b.dims, gained), dims), dtype), (a, b), tuple(dims))


def reference(
    a: torch.Tensor, a_dims: Sequence[Dim], b: torch.Tensor, b_dims: Sequence[Dim], dims: Sequence[Dim]
) -> torch.Tensor:
    number = {dim: i for i, dim in enumerate(union(a_dims, b_dims))}
    axes = [[number[dim] for dim in group] for group in (a_dims, b_dims, dims)]
    # On a GPU, PyTorch has no integer product, and its f32 one may be TF32.
    return torch.einsum(a.cpu(), axes[0], b.cpu(), axes[1], axes[2]).to(a.device)


def reference_in_order(
    a: torch.Tensor, a_dims: Sequence[Dim], b: torch.Tensor, b_dims: Sequence[Dim], dims: Sequence[Dim]
) -> torch.Tensor:
    """Adds term by term. The order of `einsum`'s additions depends on the operands' shapes."""
    space = union(dims, a_dims, b_dims)

    def terms(x: torch.Tensor, own: Sequence[Dim]) -> torch.Tensor:
        order = [*own, *without(space, own)]
        laid_out = x[(..., *[None] * (len(space) - len(own)))].permute([*map(order.index, space)])
        return laid_out[..., None].flatten(len(dims)).double()

    left, right = terms(a, a_dims), terms(b, b_dims)
    total = (left[..., :0] * right[..., :0]).sum(-1)  # zeros of the result's shape
    for x, y in zip(left.unbind(-1), right.unbind(-1)):
        total += x * y
    return total.to(a.dtype)
