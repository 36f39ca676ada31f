"""`Kernel.autotune`: joins the search to a kernel's versions and to the records on disk."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from tqdm import tqdm

from ..backends.registry import backend_for
from ..errors import WaveError
from ..schedule.constraints import Choices, Requests, tiles_of
from ..schedule.plan import Plan
from ..targets.target import Target
from ..tracing.literals import dtype_name
from ..tracing.signature import Signature
from ..tuning import records
from ..tuning.sandbox import Sandbox
from ..tuning.search import Candidate, Search
from .arguments import Call, Layouts
from .options import Tuned
from .runner import Runner
from .shape_classes import class_of
from .version import Version


def tune(default: Version, call: Call, layouts: Layouts, seconds: float) -> Tuned:
    default._returned.check_silent("tuned")
    start, signature, requests = time.monotonic(), default._signature, default._lowering.requests
    sandbox = Sandbox(call.tensors, default._returned.written)
    call = call._replace(tensors=sandbox.tensors)

    def lower(choices: Choices) -> Candidate | None:
        try:
            version = default._with_choices(choices) if choices else default
        except WaveError:
            return None
        plans = [plan for launch in version._launches if isinstance(plan := launch.stages["schedule"], Plan)]
        return Candidate(choices, plans, version.mlir, partial(load, version))

    def load(version: Version) -> Callable[[], object] | None:
        try:
            runner = Runner(version._compilation, call, layouts).with_constants(default._bound)
            run = partial(runner.run, call.tensors.copy(), call.scalars)
            return run if sandbox.is_right(run) else None
        except WaveError:  # such as too much scratch
            if version is default:
                raise
            return None

    search = Search(lower, requests)
    subject = _subject(signature, call, layouts, requests, default._target)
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


def _subject(
    signature: Signature, call: Call, layouts: Layouts, requests: Requests, target: Target
) -> dict[str, Any]:
    """Records are found by this, so a change to it needs a migration."""
    tables = {"workgroup tile": requests.workgroups, "wave tile": requests.waves, "step": requests.steps}
    return {
        "kernel": f"{signature.function.__module__}.{signature.function.__qualname__}",
        "target": target.name,
        "device": backend_for(target).device_name(call.device),
        "tensors": {
            name: {
                "dtype": dtype_name(buffer.dtype),
                "contiguous along": [dim for dim, n in zip(buffer.dims, layouts.strides[buffer]) if n == 1],
            }
            for name, buffer in layouts.buffers.items()
        },
        "sizes up to": {dim: class_of(size).largest for dim, size in layouts.sizes.items()},
        "constexprs": {
            name: getattr(x, "__qualname__", None) or repr(x) for name, x in call.constexprs.items()
        },
        "constraints": {word: tiles_of(table) for word, table in tables.items() if tiles_of(table)},
    }
