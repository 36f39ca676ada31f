"""Takes a call of a kernel's function to the compiled code that serves it, by way of four caches.

| Cache     | Is found by                          | Saves                    |
|-----------|--------------------------------------|--------------------------|
| shortcuts | torch.compile's guards on tensors    | checking the arguments   |
| runners   | the exact sizes and strides          | planning the launch      |
| traces    | their class, while the guards hold   | running the function     |
| versions  | that class and the trace's ops       | compiling                |
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..analysis.workload import Workload
from ..errors import WaveError
from ..ir.shapes import Alignment, Shapes
from ..runtime.geometry import Groups
from ..schedule.constraints import Requests, resolve
from ..targets.detection import target_for
from ..targets.names import INTERPRET
from ..targets.target import Target
from ..tracing.memory import SHARED
from ..tracing.session import is_tracing
from ..tracing.signature import Signature
from ..tracing.size_rules import all_sizes, sizing_scalars
from .arguments import Call, CheckedCall, check_call
from .dynamic_dims import DynamicDims
from .interpret import interpret
from .joining import alike_dims, worth_joining
from .lowering import Lowering
from .options import Options
from .preparation import geometry_of
from .runner import Runner, remember
from .shape_classes import alignment_of, fits, planned_shapes, roles_in, shapes_for
from .shortcut import NO_MATCH, PLAIN, Shortcut
from .traces import Trace, trace_call, tracing_lock
from .version import Origin, Version

_MOST_VERSIONS = 512  # then all are dropped, and come back from the disk cache as they are needed
_MOST_SHORTCUTS = 8  # for one form of call, which tries them in turn


class _Ready(NamedTuple):
    """All that calls with one key need, for as long as the trace's guards hold."""

    trace: Trace
    runner: Runner


class JitKernel:
    def __init__(self, signature: Signature, options: Options) -> None:
        self.signature, self.options = signature, options
        self._forget()

    def run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], target: str | None = None) -> Any:
        """Makes a call on plain tensors, unseen by autograd. Gives `NotImplemented` for meta tensors."""
        target = target or self.options.target_name()
        values = (*args, *kwargs.values()) if kwargs else args
        # A model has many layers, and their sizes tell most apart.
        form = (
            target,
            torch.get_num_threads(),
            *kwargs,
            *[x.numel() if type(x) in PLAIN else None for x in values],
        )
        if not is_tracing():
            for shortcut in self._shortcuts.get(form, ()):
                if (result := shortcut.run(values)) is not NO_MATCH:
                    return result
        call = check_call(self.signature, args, kwargs, target)
        if call.device.type == "meta":
            return NotImplemented
        if target == INTERPRET:
            return interpret(CheckedCall(call), self.options)
        ready = self._ready.get(self._runner_key(call, target))
        if ready is None or not ready.trace.guards.hold():
            with tracing_lock():
                ready = self._prepare(call, target, ready)
                remember(self._shortcuts, form, self._shortcuts.get(form, ())[: _MOST_SHORTCUTS - 1])
        if len(self._shortcuts.get(form, ())) < _MOST_SHORTCUTS:
            self._add_shortcut(form, [*self.signature.names[: len(args)], *kwargs], call, target, ready)
        return ready.runner.run_call(call)

    def version_for(self, call: CheckedCall, is_kept: bool = False) -> Version:
        """The version that the call would run now, with the tensors of its constants.

        One that `is_kept` for other calls must take any strides along with any sizes, so only the version for
        exact sizes has joined dimensions.
        """
        target = target_for(self.options.target_name(), call.device)
        with tracing_lock():
            trace = self._trace(call, target)
            return self._version(trace, call, target, is_kept).with_constants(trace.constants.bound)

    def _prepare(self, call: Call, target_name: str | None, stale: _Ready | None) -> _Ready:
        checked = CheckedCall(call)
        target = target_for(target_name, call.device)
        trace = self._trace(checked, target)
        if stale is not None and stale.trace.fingerprint == trace.fingerprint:
            runner = stale.runner
        else:
            runner = Runner(self._version(trace, checked, target).compilation, checked)
        if stale is not None:
            for form, shortcuts in self._shortcuts.items():
                self._shortcuts[form] = tuple(x for x in shortcuts if x.trace is not stale.trace)
        ready = _Ready(trace, runner.with_constants(trace.constants.bound))
        return remember(self._ready, self._runner_key(call, target_name), ready)

    def _add_shortcut(
        self, form: Hashable, names: Sequence[str], call: Call, target: str | None, ready: _Ready
    ) -> None:
        if Shortcut.serves(names, call, *ready):
            with tracing_lock():
                if self._ready.get(self._runner_key(call, target)) is ready:  # and was not just replaced
                    shortcut = Shortcut(names, call, self._sizing, *ready)
                    remember(self._shortcuts, form, (shortcut, *self._shortcuts.get(form, ())))

    def _runner_key(self, call: Call, target: str | None) -> Hashable:
        return call.key, target, torch.get_num_threads(), *map(call.scalars.get, self._sizing)

    def _trace(self, call: CheckedCall, target: Target) -> Trace:
        """The trace that the function would give now. It runs at most once, as it may advance an iterator."""
        if sum(map(len, self._versions.values())) > _MOST_VERSIONS:
            self._forget()
        trace = self._traces.get(key := (call.version_key, target, call.device))
        if trace is None or not trace.guards.hold():
            trace = remember(self._traces, key, trace_call(call, self.options.subs, target, trace))
        return trace

    def _forget(self) -> None:
        self._shortcuts: dict[Hashable, tuple[Shortcut, ...]] = {}
        self._ready: dict[Hashable, _Ready] = {}
        self._traces: dict[Hashable, Trace] = {}
        self._versions: dict[Hashable, list[Version]] = {}
        self._sizing: tuple[str, ...] = ()
        """The scalar arguments that size a dimension in some version. It only grows."""

    def _version(self, trace: Trace, call: CheckedCall, target: Target, is_kept: bool = False) -> Version:
        versions = self._versions.setdefault((call.version_key, target, trace.fingerprint), [])
        given, requests = geometry_of(call, trace.returned, target), self._requests(trace, call)
        dims = DynamicDims(self.options, self.signature, trace, call, requests)
        joined = worth_joining(alike_dims(trace.program, given, dims.named()), given)
        is_planned = self.options.static is not None and not target.prefers_exact_sizes

        def shapes_now(joined: Groups) -> Shapes:
            if is_planned:
                return planned_shapes(given.joined(joined), dims.of_any_size(joined))
            dynamic = dims.of_any_size(joined) if versions else dims.at_first(joined)
            return shapes_for(given.joined(joined), dynamic, any_stride=bool(versions))

        def serving(joined: Groups) -> Version | None:
            alike = (x for x in versions if x.origin.joined == joined)
            if is_planned:
                wanted = shapes_now(joined)
                return next((x for x in alike if replace(x.shapes, alignment=Alignment()) == wanted), None)
            return next((x for x in alike if fits(x.shapes, given.joined(joined))), None)

        if is_kept and joined:
            found, is_general = serving(joined), versions or is_planned or dims.promised(())
            is_exact = not found.shapes.dynamic if found else not is_general
            # Saving packs the constants, which would change how their dimensions join.
            joined = joined if is_exact and not trace.returned.bound else ()
        geometry = given.joined(joined)
        if (version := serving(joined)) is None:
            shapes = shapes_now(joined)
            roles = roles_in(Workload(trace.program, shapes.sizes), shapes.dynamic, dims.promised(joined))
            alignment = alignment_of(geometry, target, roles)
            origin = Origin(self.signature, call.buffers, call.constexprs, trace.returned, joined, roles)
            lowering = self._lowering(trace, call, requests, target)
            version = self._compile(call, origin, replace(shapes, alignment=alignment), lowering)
            versions.append(version)
        return version.aligned_as(geometry)

    def _requests(self, trace: Trace, call: CheckedCall) -> Requests:
        options, sizes = self.options, all_sizes(trace.returned.rules, call.sizes, call.scalars)
        return resolve(options.constraints, options.subs, sizes, self.signature.optional_dims)

    def _compile(self, call: CheckedCall, origin: Origin, shapes: Shapes, lowering: Lowering) -> Version:
        self._sizing = tuple(dict.fromkeys(self._sizing + sizing_scalars(origin.returned.rules)))
        if (tuning := self.options.tuning_for(call, lowering.target)) and tuning.choices:
            # The choices were found for other sizes of this class, and may be too large for these.
            with contextlib.suppress(WaveError):
                return Version(origin, shapes, lowering.with_choices(tuning.choices))
        return Version(origin, shapes, lowering)

    def _lowering(self, trace: Trace, call: CheckedCall, requests: Requests, target: Target) -> Lowering:
        spaces = {name: self.signature.memories[name].address_space for name in call.buffers}
        staging = {call.buffers[name]: space == SHARED for name, space in spaces.items() if space}
        return Lowering(trace.program, requests, staging, target, self.options.reciprocal_division)
