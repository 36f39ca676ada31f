"""Checks the sides of one case of gpu_speed.py, times them in turns, and prints the case's line."""

import math
import traceback
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

import torch
from case import TOLERANCES
from gpu_clocks import HAS_GPU, Turn, burst_time, gpu_time, host_time, synchronize
from gpu_speed_cases import Call, Refused, SpeedCase
from triton.runtime.errors import OutOfResources

ROUNDS, TUNING_ROUNDS = (9, 2) if HAS_GPU else (1, 1)
WORST_ELEMENT = 4  # how many tolerances one element may be off by, relative to the largest

Clock = Callable[[Call], Turn]
Sides = dict[str, dict[str, Call]]
"""Each side's variants, by name."""


class WrongResult(Exception):
    pass


class Timing(NamedTuple):
    seconds: float
    spread: float
    """From the fastest turn's median to the slowest's, as a share of `seconds`."""
    waited_for_host: bool


def as_list(results: torch.Tensor | Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [results] if isinstance(results, torch.Tensor) else [*results]


def check(call: Call, exact: list[torch.Tensor], dtype: torch.dtype) -> None:
    results, tolerance = as_list(call()), TOLERANCES[dtype]
    synchronize()
    for got, want in zip(results, exact, strict=True):
        if (got.shape, got.dtype) != (want.shape, dtype):
            raise WrongResult(f"it is {got.dtype} {[*got.shape]}, not {dtype} {[*want.shape]}")
        error = got - want
        # PyTorch hands this memory to the next call, which must not pass on what it finds there.
        got.fill_(math.nan)
        overall, worst = float(error.norm() / want.norm()), float(error.abs().max() / want.abs().max())
        if not (overall <= tolerance and worst <= WORST_ELEMENT * tolerance):  # NaN fails too
            raise WrongResult(f"the relative error is {overall:.1e} overall, and {worst:.1e} at worst")


def checked_sides(case: SpeedCase) -> tuple[Sides, list[str], list[str]]:
    """The variants that are right, the names of those that cannot run here, and the failures."""
    exact = as_list(case.exact())
    offered = {"Wave": {"default schedule": case.wave}, "Triton": case.triton, "PyTorch": case.pytorch}
    right: Sides = {}
    skipped, failures = [], []
    for side, variants in offered.items():
        for name, call in variants.items():
            try:
                check(call, exact, case.dtype)
                right.setdefault(side, {})[name] = call
            except (OutOfResources, Refused):
                skipped.append(f"{side} ({name})")
            except Exception as error:  # the others are still worth timing
                traceback.print_exc()
                failures.append(f"{side} ({name}): {summary(error)}")
        if variants and side not in right:
            failures.append(f"{side} has no result")
    return right, skipped, failures


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def take_turns(calls: dict[str, Call], clock: Clock, rounds: int) -> dict[str, Timing]:
    """Each round begins with another call, so that none always meets a cooler GPU."""
    names = [*calls]
    turns: dict[str, list[Turn]] = {name: [] for name in names}
    for first in range(rounds):
        for i in range(len(names)):
            name = names[(first + i) % len(names)]
            turns[name].append(clock(calls[name]))
    return {name: timing_of(turns[name]) for name in names}


def timing_of(turns: list[Turn]) -> Timing:
    seconds = median(x for turn in turns for x in turn.seconds)
    medians = [median(turn.seconds) for turn in turns]
    return Timing(seconds, (max(medians) - min(medians)) / seconds, any(x.waited_for_host for x in turns))


def fastest(variants: dict[str, Call]) -> str:
    if len(variants) == 1:
        return next(iter(variants))
    timings = take_turns(variants, gpu_time, TUNING_ROUNDS)
    return min(timings, key=lambda name: timings[name].seconds)


def amount(case: SpeedCase, seconds: float) -> str:
    if case.flops:
        return f"{seconds * 1e3:.4f} ms, {case.flops / seconds / 1e12:.1f} TFLOP/s"
    if case.moved_bytes:
        return f"{seconds * 1e3:.4f} ms, {case.moved_bytes / seconds / 1e12:.3f} TB/s"
    return f"{seconds * 1e6:.2f} us"


def figures(case: SpeedCase, timings: dict[str, Timing], winners: dict[str, str]) -> str:
    shown = []
    for side, (seconds, spread, waited_for_host) in timings.items():
        text = f"{side} {amount(case, seconds)}"
        if side != "Wave" and "Wave" in timings:
            text += f", {seconds / timings['Wave'].seconds:.2f}x Wave's time"
        warning = "; MAY INCLUDE HOST TIME" * waited_for_host
        shown.append(f"{text} ({winners[side]}; spread {spread:.0%}{warning})")
    return " | ".join(shown)


def measure(case: SpeedCase, sides: Sides) -> list[str]:
    """The winners of the tuning are timed afresh, so that a lucky turn there does not count."""
    winners = {side: fastest(variants) for side, variants in sides.items()}
    calls = {side: sides[side][name] for side, name in winners.items()}
    clocks: dict[str, Clock] = {"GPU time": gpu_time}
    if not (case.flops or case.moved_bytes):
        clocks = {"host time per call": host_time, "per call by events, back to back": burst_time} | clocks
    return [
        f"{title}: {figures(case, take_turns(calls, clock, ROUNDS), winners)}"
        for title, clock in clocks.items()
    ]


def compare(name: str, make: Callable[[], SpeedCase], await_turn: Callable[[], None]) -> bool:
    """Prints the case's line, and says whether all went well."""
    parts = [
        f"{name}, on {torch.cuda.get_device_name()}" if HAS_GPU else f"{name}, REHEARSAL, no measurement"
    ]
    failures: list[str] = []
    try:
        case = make()
        parts[0] += f": {str(case.dtype).removeprefix('torch.')} {case.description}"
        sides, skipped, failures = checked_sides(case)
        torch.cuda.empty_cache()  # other cases may be waiting too
        await_turn()
        parts += measure(case, sides)
        if skipped:
            parts.append(f"skipped: {', '.join(skipped)}")
    except Exception as error:
        traceback.print_exc()
        failures.append(summary(error))
    print(" || ".join([*parts, *(f"FAILED: {failure}" for failure in failures)]), flush=True)
    return not failures
