"""A kernel's op in the backward pass of a graph, under `is_grads_batched=True`. It runs once for each."""

from __future__ import annotations

from typing import Any

import torch

from .runnable import listed

_LEVELS = range(63, 0, -1)
"""Of nested batches, the innermost first."""


def run_for_each(op: Any, read: list[torch.Tensor], *rest: Any) -> Any:
    # A tensor that lacks a level is expanded to the size that is given.
    sizes = ((level, len(torch._remove_batch_dim(x, level, 0, 0))) for level in _LEVELS for x in read)
    level, size = next(found for found in sizes if found[1])
    stacks = [torch._remove_batch_dim(x, level, size, 0) for x in read]
    calls = [listed(op([stack[i] for stack in stacks], *rest)) for i in range(size)]
    results = [torch._add_batch_dim(torch.stack(parts), 0, level) for parts in zip(*calls)]
    return results[0] if len(results) == 1 else tuple(results)
