"""A climb from the default schedule: change one tile, and keep the change if it is right and faster."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..schedule.constraints import Choices, Requests
from ..schedule.plan import Plan
from .timing import best_time

_WORTH_A_CHANGE = 1.03  # a smaller speedup is within the noise of a timing
_HOPELESS = 1.5  # noise does not explain such a slowdown, so the comparison ends early
_ROUNDS = 4  # of turns in a comparison, so that one disturbance cannot spoil all of a side's
_TURN_SECONDS = 0.02  # which keeps a comparison well below the time of a compile
_WINS_NEEDED = 2  # noise wins one comparison now and then, but seldom two
_TILE_FACTORS = (2, 4)  # the larger one steps over a tile that is worse than both of its neighbours


class Candidate(NamedTuple):
    choices: Choices
    plans: Sequence[Plan]
    code: str
    load: Callable[[], Callable[[], object] | None]
    """Compiles the candidate. Gives a call to time, or None if its results are not the default's."""


class Outcome(NamedTuple):
    choices: Choices
    speedup: float
    exhausted: bool
    """Whether no change is left to try."""


class Search:
    def __init__(self, lower: Callable[[Choices], Candidate | None], requests: Requests) -> None:
        """`lower` gives None for a schedule that the compiler refuses."""
        self.lower, self.requests = lower, requests
        default = lower({})
        call = default and default.load()
        assert default is not None and call is not None
        self.best, self.default_call, self.best_call = default, call, call
        self.seen = {default.code}

    def run(self, deadline: float, report: Callable[[], object]) -> bool:
        """Searches until the deadline. Gives whether it ran out of candidates first."""
        tried: list[Choices] = []
        longest = 0.0
        while choices := next((x for x in self._neighbours() if x not in tried), None):
            start = time.monotonic()
            if start + longest >= deadline:
                return False
            tried.append(choices)
            self.attempt(choices)
            longest = max(longest, time.monotonic() - start)
            report()
        return True

    def attempt(self, choices: Choices) -> None:
        candidate = self.lower(choices)
        if candidate is None or candidate.code in self.seen:
            return
        self.seen.add(candidate.code)
        call = candidate.load()
        if call and all(speedup(self.best_call, call) > _WORTH_A_CHANGE for _ in range(_WINS_NEEDED)):
            self.best, self.best_call = candidate, call

    def outcome(self, exhausted: bool) -> Outcome:
        """The best schedule, if it still beats the default."""
        gain = speedup(self.default_call, self.best_call) if self.best.choices else 1.0
        if gain > _WORTH_A_CHANGE:
            return Outcome(self.best.choices, gain, exhausted)
        return Outcome({}, 1.0, exhausted)

    def _neighbours(self) -> Iterator[Choices]:
        choices, plans = self.best.choices, self.best.plans
        if not self.requests.vector_shapes:
            yield from (alternative for plan in plans for alternative in plan.tuning_space().alternatives)
        if not self.requests.waves:
            yield from (
                {**choices, **variation} for plan in plans for variation in plan.tuning_space().variations
            )
        for factor in _TILE_FACTORS:
            for plan in plans:
                sizes = plan.shapes.sizes
                for (table, dim), tile in sorted(
                    plan.tuning_space().tiles.items(), key=lambda item: -sizes[item[0][1]]
                ):
                    if self.requests.is_open(table, dim) and dim not in self.requests.unspread:
                        tiles = [tile * factor] * (tile < sizes[dim]) + [min(tile, sizes[dim]) // factor]
                        yield from ({**choices, (table, dim): other} for other in tiles if other)


def speedup(old: Callable[[], object], new: Callable[[], object]) -> float:
    """How many times as fast `new` is. The two take turns, so that both meet the same noise."""
    best = [math.inf, math.inf]
    for _ in range(_ROUNDS):
        best = [min(so_far, best_time(call, _TURN_SECONDS)) for so_far, call in zip(best, (old, new))]
        if best[1] > _HOPELESS * best[0]:
            break
    return best[0] / best[1]
