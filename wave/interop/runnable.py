"""What this package needs of a kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..tracing.signature import Signature
from .contract import Contract, Values


class Backward(NamedTuple):
    function: Callable[..., Any]
    parameters: tuple[str, ...]
    of: tuple[str, ...]
    """The kernel's parameters whose gradients it returns."""


class Changes(NamedTuple):
    """What a function that is being compiled has changed so far."""

    parts: set[tuple[int, str | None]]
    """An object's `id`, with the name of an attribute, or with None for its items."""
    globals: set[str]
    tensors: list[torch.Tensor]


class Runnable(ABC):
    _signature: Signature
    _backwards: dict[str, Backward]
    """By the parameter whose gradient it gives."""

    @abstractmethod
    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """On plain tensors, unseen by autograd."""

    @abstractmethod
    def _contract(self, values: Values) -> Contract:
        """Checks all of the arguments that can be checked without their sizes and values."""

    def _may_read(self, changes: Changes, constexprs: Values) -> bool:
        return False


def listed(results: Any) -> list[Any]:
    """What a kernel or an op returns, as a list."""
    return [] if results is None else list(results) if isinstance(results, tuple | list) else [results]
