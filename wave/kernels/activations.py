"""Activation functions of registers."""

from collections.abc import Callable
from math import pi, sqrt

from .. import Register, erf, sigmoid, where

_CUBIC = 0.044715  # in GELU's approximation by tanh

ACTIVATIONS: dict[str, Callable[[Register], Register]] = {
    "relu": lambda y: where(y <= 0, 0, y),  # at 0, `maximum` would pass half of a gradient
    "gelu": lambda y: 0.5 * y * (1 + erf(y * sqrt(0.5))),
    "gelu_tanh": lambda y: y * sigmoid(sqrt(8 / pi) * y * (1 + _CUBIC * y * y)),
    "silu": lambda y: y * sigmoid(y),
}
