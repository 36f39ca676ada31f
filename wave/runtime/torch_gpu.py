"""All that a launch asks of PyTorch about its GPUs. PyTorch calls AMD's `cuda` too."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch


def made_current(device: torch.device) -> AbstractContextManager[None]:
    return torch.cuda.device(device)


def current_stream() -> torch.cuda.Stream:
    return torch.cuda.current_stream()


def is_capturing_graph() -> bool:
    return torch.cuda.is_current_stream_capturing()
