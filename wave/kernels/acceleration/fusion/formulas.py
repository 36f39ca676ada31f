"""Elementwise ops of a graph, as text that an op can carry and a kernel can compute.

A formula is a list of steps. Each has a name, and then the places of earlier steps or a literal.
"""

import json
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from .... import Memory, Register, erf, exp, i1, maximum, minimum, read, sigmoid, tanh, where
from ...activations import ACTIVATIONS

Step = tuple[Any, ...]

FUNCTIONS: dict[str, Callable[..., Register]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "neg": operator.neg, "erf": erf, "exp": exp, "sigmoid": sigmoid, "tanh": tanh, "where": where,
    "relu": ACTIVATIONS["relu"], "clamp_min": maximum, "clamp_max": minimum, "maximum": maximum,
    "minimum": minimum,
}  # fmt: skip
"""By the names that PyTorch's graphs have for them."""


def as_text(steps: Sequence[Step]) -> str:
    return json.dumps(steps)


@cache
def from_text(text: str) -> tuple[Step, ...]:
    return tuple(map(tuple, json.loads(text)))


def evaluate(formula: Sequence[Step], products: Sequence[Register], operands: Sequence[Any]) -> Register:
    """As in Inductor's own kernels, 16-bit floats are rounded only where a step says so."""
    wide, values = products[0].dtype, list[Register]()

    def loaded(x: Memory) -> Register:
        return read(x) if x.dtype == i1 else read(x).to(wide)

    for name, *given in formula:
        if name == "product":
            values.append(products[given[0]])
        elif name == "operand":
            values.append(loaded(operands[given[0]]))
        elif name == "number":
            values.append(Register[wide](given[0]))
        elif name == "round":
            values.append(values[given[0]].to(getattr(torch, given[1])).to(wide))
        else:
            values.append(FUNCTIONS[name](*(values[place] for place in given)))
    return values[-1]
