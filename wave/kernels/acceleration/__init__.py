"""`accelerate()`, which changes nothing about an unmodified model but its speed.

Each function of PyTorch's that the library has gets a *substitute*. A substitute gives PyTorch's values and
layout, and saves for the backward pass the tensors that PyTorch saves. Where it cannot, it raises
`Declined`, and PyTorch makes the call. So every error that the model sees is PyTorch's own.
"""

from .mode import accelerate

__all__ = ["accelerate"]
