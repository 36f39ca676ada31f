"""Times one call."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import torch


def best_time(call: Callable[[], object], seconds: float, least_calls: int = 1) -> float:
    """It repeats the call for that long. Work that it leaves on a GPU counts."""
    best, calls, now = math.inf, 0, time.perf_counter()
    end = now + seconds
    while calls < least_calls or now < end:
        call()
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        start, now = now, time.perf_counter()
        best, calls = min(best, now - start), calls + 1
    return best
