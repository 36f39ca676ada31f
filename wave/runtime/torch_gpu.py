"""All that Wave asks of PyTorch about its GPUs. PyTorch calls AMD's `cuda` too."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch


def architecture_of(device: torch.device) -> tuple[str, str]:
    """The family of targets, and the architecture's name in it."""
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return "rocm", properties.gcnArchName.partition(":")[0]  # as in gfx942:sramecc+:xnack-
    return "cuda", f"sm_{properties.major}{properties.minor}"


def made_current(device: torch.device) -> AbstractContextManager[None]:
    return torch.cuda.device(device)


def current_stream() -> torch.cuda.Stream:
    return torch.cuda.current_stream()


def is_capturing_graph() -> bool:
    return torch.cuda.is_current_stream_capturing()
