"""What one measurement is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

# Relative to the largest element of the result.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@dataclass
class Case:
    name: str
    goal: float
    ours: Callable[..., Any]
    eager: Callable[..., torch.Tensor]
    """PyTorch's way. `torch.compile` of it is a peer too."""
    arguments: tuple[torch.Tensor, ...]
    flops: int = 0
    roofline_goal: float | None = 0.85
    """None if the case does work that `flops` and its arguments do not show."""
    more_peers: dict[str, Callable[[], Any]] = field(default_factory=dict)
    exact: Callable[[], torch.Tensor] | None = None
    """By default, `eager` in float64."""

    def call_ours(self) -> torch.Tensor:
        returned = self.ours(*self.arguments)
        return self.arguments[-1] if returned is None else returned

    def peers(self) -> dict[str, Callable[[], Any]]:
        torch.compiler.reset()
        compiled = torch.compile(self.eager, dynamic=False)
        calls = {"eager": self.eager, "torch.compile": compiled}
        return {name: partial(call, *self.arguments) for name, call in calls.items()} | self.more_peers

    def check(self, contenders: dict[str, Callable[[], Any]]) -> None:
        widened = (x.double() if x.is_floating_point() else x for x in self.arguments)
        want = (self.exact() if self.exact else self.eager(*widened)).double()
        for name, call in contenders.items():
            got = torch.as_tensor(call())
            error, tolerance = (got.double() - want).abs().max(), TOLERANCES.get(got.dtype, 0)
            assert got.shape == want.shape and error <= tolerance * want.abs().max(), (self.name, name, error)
