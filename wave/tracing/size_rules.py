"""What a trace asks of sizes. The rules run again for each new set of them, without tracing again."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..errors import Location, WaveError
from ..ir.core import Op
from ..ir.dtypes import Number
from ..ir.launch import Source
from ..ir.layout import Dim
from ..ops.elementwise import is_call
from .requirements import Requirement
from .scalar_expressions import evaluate, evaluate_steps, sources

LARGEST_SIZE = 1 << 62


class Sizes(dict[Dim, int]):
    """Each dimension's size, and for error messages the argument or call that it comes from."""

    def __init__(self) -> None:
        self.origins: dict[Dim, str] = {}

    def give(self, dim: Dim, size: int, origin: str, location: Location | None = None) -> None:
        if self.setdefault(dim, size) != size:
            raise WaveError(
                f"dimension {dim} has size {self[dim]} in {self.origins[dim]} but {size} in {origin}",
                "Tensors with `...` must have the same shape there."
                if dim.startswith("...")
                else f"Pass tensors that agree on {dim}, or give the two dimensions different symbols.",
                location,
            )
        self.origins.setdefault(dim, origin)

    def copy(self) -> Sizes:
        other = Sizes()
        other.update(self)
        other.origins.update(self.origins)
        return other


class Definition(NamedTuple):
    """Gives `dim` a `size`, which is computed from constants and parameters alone."""

    dim: Dim
    size: Op
    origin: str
    location: Location

    @property
    def sources(self) -> list[Source]:
        return sources(self.size)

    def apply(self, sizes: Sizes, scalars: Mapping[str, Number]) -> None:
        values = evaluate_steps(self.size, sizes, scalars)
        if any(is_call(op, "div", "floordiv", "mod") and not values[op.operands[1]] for op in values):
            raise WaveError(
                f"the size of {self.dim} is divided by zero",
                "Pass sizes and arguments for which the divisor is not 0.",
                self.location,
            )
        size = int(values[self.size])
        if not 0 <= size <= LARGEST_SIZE:
            raise WaveError(
                f"dimension {self.dim} would have size {size}",
                "Pass sizes for which it is from 0 to 2**62.",
                self.location,
            )
        sizes.give(self.dim, size, self.origin, self.location)


class Factoring(NamedTuple):
    whole: Dim
    parts: tuple[Dim, ...]
    location: Location

    def apply(self, sizes: Sizes, scalars: Mapping[str, Number]) -> None:
        product = math.prod(sizes[part] for part in self.parts)
        if product != sizes[self.whole] and len(self.parts) == 1:
            raise WaveError(
                f"{self.whole} has size {sizes[self.whole]}, so it cannot be renamed to {self.parts[0]}, "
                f"which has size {product}",
                f'Pass sizes that agree, or make a twin with wave.dim("twin", {self.whole}).',
                self.location,
            )
        if product != sizes[self.whole]:
            raise WaveError(
                f"{self.whole} has size {sizes[self.whole]}, but its factors {' x '.join(self.parts)} "
                f"make {' x '.join(str(sizes[part]) for part in self.parts)} = {product}",
                "Pass sizes that divide evenly.",
                self.location,
            )


class Selection(NamedTuple):
    """As many elements as `into` has, or one if that is None, are picked along `dim`."""

    dim: Dim
    into: Dim | None
    location: Location

    def apply(self, sizes: Sizes, scalars: Mapping[str, Number]) -> None:
        count = 1 if self.into is None else sizes[self.into]
        if count > sizes[self.dim]:
            raise WaveError(
                f"cannot pick {count} of the {sizes[self.dim]} elements along {self.dim}",
                "Ask for no more than there are.",
                self.location,
            )


Rule = Definition | Factoring | Selection | Requirement


def all_sizes(rules: Sequence[Rule], given: Sizes, scalars: Mapping[str, Number]) -> Sizes:
    sizes = given.copy()
    for rule in rules:
        rule.apply(sizes, scalars)
    return sizes


def sizing_scalars(rules: Sequence[Rule]) -> tuple[str, ...]:
    """The scalar arguments that some size depends on."""
    sources = (source for rule in rules if isinstance(rule, Definition) for source in rule.sources)
    return tuple(sorted({source.name for source in sources if source.kind == "scalar"}))


def fixed_sizes(rules: Sequence[Rule]) -> dict[Dim, int]:
    """The sizes that the kernel gives as numbers."""
    fixed = (rule for rule in rules if isinstance(rule, Definition) and not rule.sources)
    return {rule.dim: int(evaluate(rule.size, {}, {})) for rule in fixed}


def varying_dims(rules: Sequence[Rule], given: Collection[Dim], varying: Collection[Dim]) -> set[Dim]:
    """`varying`, and the dimensions not in `given` whose sizes depend on them or on a scalar argument."""
    dims = set(varying)
    for rule in (rule for rule in rules if isinstance(rule, Definition) and rule.dim not in given):
        if any(source.kind == "scalar" or source.name in dims for source in rule.sources):
            dims.add(rule.dim)
    return dims
