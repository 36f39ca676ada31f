"""`Kernel.autotune`: joins the search to a kernel's versions and to the records on disk."""

from __future__ import annotations

import copy
import math
import numbers
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from ..backends.registry import backend_for
from ..errors import WaveError
from ..jit.arguments import CheckedCall, check_not_on_vulkan
from ..jit.kernel import JitKernel
from ..jit.options import Options, Tuned
from ..jit.runner import Runner
from ..jit.shape_classes import class_of
from ..jit.version import Version
from ..schedule.constraints import Choices, Requests, tiles_of
from ..schedule.plan import Plan
from ..targets.detection import target_for
from ..targets.names import INTERPRET
from ..targets.target import Target
from ..tracing.literals import dtype_name
from . import records
from .sandbox import Sandbox
from .search import Candidate, Search


def tuned_options(kernel: JitKernel, call: CheckedCall, seconds: float) -> Options:
    """The kernel's options, with the fastest schedule that is found for calls like this one."""
    if not isinstance(seconds, numbers.Real) or not 0 <= float(seconds) < math.inf:
        raise WaveError(f"autotune cannot search for {seconds!r} seconds", "Pass a number, such as 30.")
    check_not_on_vulkan(call, "autotune")
    options, name = kernel.options, kernel.options.target_name()
    if name == INTERPRET or target_for(name, call.device).simulated:
        return options  # their time says nothing of a schedule
    with torch.no_grad():
        default = JitKernel(kernel.signature, replace(options, tuned={})).version_for(call)
    found = _tune(default, call, float(seconds))
    return replace(options, tuned={**options.tuned, (call.version_key, default.target.name): found})


def _tune(default: Version, call: CheckedCall, seconds: float) -> Tuned:
    default.returned.check_silent("tuned")
    start, signature, requests = time.monotonic(), default.signature, default.lowering.requests
    sandbox = Sandbox(call.tensors, default.returned.written)
    call = copy.copy(call)
    call.tensors = sandbox.tensors

    def lower(choices: Choices) -> Candidate | None:
        try:
            version = default.with_choices(choices) if choices else default
        except WaveError:
            return None
        plans = [plan for launch in version.launches if isinstance(plan := launch.stages["schedule"], Plan)]
        return Candidate(choices, plans, version.mlir, partial(load, version))

    def load(version: Version) -> Callable[[], object] | None:
        try:
            runner = Runner(version.compilation, call).with_constants(default.bound)
            run = partial(_run, runner, call)
            return run if sandbox.is_right(run) else None
        except WaveError:  # such as too much scratch
            if version is default:
                raise
            return None

    search = Search(lower, requests)
    subject = _subject(call, requests, default.target)
    record = records.load(subject)
    if record is not None:
        search.attempt(record.outcome.choices)
        if record.outcome.exhausted or record.seconds >= seconds:
            kept = "its schedule" if search.best.choices else "the default"
            return Tuned(search.best.choices, f"found the record of an earlier search, and kept {kept}")
    # With `disable=None` the bar shows only on a terminal.
    with tqdm(
        desc=f"tuning {signature.name}", total=seconds, bar_format="{l_bar}{bar}|", disable=None, leave=False
    ) as bar:
        exhausted = search.run(
            start + seconds, lambda: bar.update(min(time.monotonic() - start, seconds) - bar.n)
        )
    outcome = search.outcome(exhausted)
    records.save(subject, records.Record(outcome, seconds))
    tried = f"tried {len(search.seen) - 1} other schedule(s){'' if exhausted else ' before time ran out'}"
    kept = f"one that is {outcome.speedup:.2f} times as fast" if outcome.choices else "the default"
    return Tuned(outcome.choices, f"{tried}, and kept {kept}")


def _run(runner: Runner, call: CheckedCall) -> Any:
    """Keeps no result. If candidates did, each would be timed by where its own memory happens to lie."""
    return runner.run(call.tensors.copy(), call.scalars)


def _subject(call: CheckedCall, requests: Requests, target: Target) -> dict[str, Any]:
    """What was tuned. Records are found by it, so a change to it needs a migration."""
    function = call.signature.function
    tables = {"workgroup tile": requests.workgroups, "wave tile": requests.waves, "step": requests.steps}
    return {
        "kernel": f"{function.__module__}.{function.__qualname__}",
        "target": target.name,
        "device": backend_for(target).device_name(call.device),
        "tensors": {
            name: {
                "dtype": dtype_name(buffer.dtype),
                "contiguous along": [dim for dim, n in zip(buffer.dims, call.strides[buffer]) if n == 1],
            }
            for name, buffer in call.buffers.items()
        },
        "sizes up to": {dim: class_of(size).largest for dim, size in call.sizes.items()},
        "constexprs": {
            name: getattr(x, "__qualname__", None) or repr(x) for name, x in call.constexprs.items()
        },
        "constraints": {word: tiles_of(table) for word, table in tables.items() if tiles_of(table)},
    }
