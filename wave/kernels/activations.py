"""Activation functions of registers, and their derivatives."""

from collections.abc import Callable
from math import pi, sqrt

from .. import Register, erf, exp, maximum, sigmoid, where

_CUBIC = 0.044715  # in GELU's approximation by tanh

ACTIVATIONS: dict[str | None, Callable[[Register], Register]] = {
    None: lambda y: y,
    "relu": lambda y: maximum(y, 0),
    "gelu": lambda y: 0.5 * y * (1 + erf(y * sqrt(0.5))),
    "gelu_tanh": lambda y: y * sigmoid(sqrt(8 / pi) * y * (1 + _CUBIC * y * y)),
    "silu": lambda y: y * sigmoid(y),
}


def _gated_derivative(y: Register, gate: Register, gate_derivative: Register | float) -> Register:
    """The derivative of `y * sigmoid(gate)` with respect to `y`."""
    s = sigmoid(gate)
    return s + y * (s * (1 - s)) * gate_derivative


DERIVATIVES: dict[str, Callable[[Register], Register]] = {
    "relu": lambda y: where(y <= 0, 0, 1).to(y.dtype),
    "gelu": lambda y: 0.5 * (1 + erf(y * sqrt(0.5))) + y * exp(-0.5 * y * y) * sqrt(0.5 / pi),
    "gelu_tanh": lambda y: _gated_derivative(
        y, sqrt(8 / pi) * y * (1 + _CUBIC * y * y), sqrt(8 / pi) * (1 + 3 * _CUBIC * y * y)
    ),
    "silu": lambda y: _gated_derivative(y, y, 1.0),
}
