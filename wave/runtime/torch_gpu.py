"""All that a launch asks of PyTorch about its GPUs. PyTorch calls AMD's `cuda` too."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from ..torch_internals import current_raw_stream

current_stream: Callable[[int], int] = current_raw_stream
"""The driver's handle for a GPU's current stream. `torch.cuda.current_stream` takes longer than a launch."""


def is_capturing(index: int) -> bool:
    """Whether a CUDA graph is recording the GPU's current stream."""
    with made_current(index):
        return torch.cuda.is_current_stream_capturing()


def made_current(index: int) -> AbstractContextManager[None]:
    return torch.cuda.device(index)


def synchronize_stream() -> None:
    torch.cuda.current_stream().synchronize()
