"""Times several ways of doing one thing, fairly."""

import math
import time
from collections.abc import Callable, Mapping


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 5, turn: float = 0.15
) -> dict[str, float]:
    """The best time of each, in seconds.

    They take turns, so that all meet the same noise. A turn repeats its call for `turn` seconds,
    which outlasts the spinning of the previous contender's threads.
    """
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, call in contenders.items():
            deadline, calls = time.perf_counter() + turn, 0
            while calls < 2 or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                best[name] = min(best[name], time.perf_counter() - start)
                calls += 1
    return best


def report(title: str, error: float, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    times = race({"Wave": ours, "PyTorch": theirs}, rounds=3)
    print(
        f"{title:34} differs by {error:.0e}   Wave {times['Wave'] * 1e3:6.1f} ms   "
        f"PyTorch {times['PyTorch'] * 1e3:6.1f} ms   {times['PyTorch'] / times['Wave']:.2f}x"
    )
