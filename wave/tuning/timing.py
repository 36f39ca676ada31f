"""Times one call."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import torch

from ..torch_internals import is_gpu_in_use


def best_time(call: Callable[[], object], seconds: float, least_calls: int = 1) -> float:
    """The least time of the call, repeated for `seconds`. Work that the call leaves on a GPU counts."""
    best, calls, now = math.inf, 0, time.perf_counter()
    end = now + seconds
    while calls < least_calls or now < end:
        call()
        _wait_for_gpus()
        start, now = now, time.perf_counter()
        best, calls = min(best, now - start), calls + 1
    return best


def _wait_for_gpus() -> None:
    """A kernel runs on its tensors' GPU, which need not be the current one."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        for index in filter(is_gpu_in_use, range(torch.cuda.device_count())):
            torch.cuda.synchronize(index)
