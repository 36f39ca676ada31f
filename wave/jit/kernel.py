"""`@wave.kernel`, and the object that it makes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import numbers
import os
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, overload

import torch

from ..analysis.workload import Workload
from ..errors import WaveError
from ..explanation.page import Explanation
from ..interop.arrays import with_arrays_as_tensors
from ..interop.contract import Contract, Values
from ..interop.custom_op import call_as_op
from ..interop.operator import Operator
from ..interop.parallel import parallel_dims
from ..interop.references import offer_name
from ..interop.runnable import Changes
from ..ir.layout import Dim
from ..schedule.constraints import Constraint, resolve
from ..simulator.counts import Counts
from ..simulator.meter import counting
from ..targets.detection import target_for
from ..targets.names import INTERPRET, real_name, simulator_for
from ..targets.target import Target
from ..torch_internals import on_real_tensors
from ..tracing.memory import SHARED
from ..tracing.session import Inputs, is_tracing
from ..tracing.signature import Signature
from ..tracing.size_rules import Sizes, all_sizes, fixed_dims, sizing_scalars, varying_dims
from ..tracing.symbols import with_leading
from ..tracing.tracer import SizelessTracer
from .arguments import Call, Layouts, check_call, check_types
from .compiled import CompiledKernel
from .constants import copy_to
from .constexprs import constexpr_key
from .interpret import interpret
from .options import Options
from .runner import Runner, geometry_of, remember
from .shape_classes import shapes_for
from .shortcut import NO_MATCH, Shortcut
from .traces import Trace, trace_call, watched_run
from .version import Lowering, Origin, Version, version_key
from .watching.dependencies import Dependencies, locate_constants

_WIDEST_SPECIALISED = 256
_MOST_VERSIONS = 512  # then all are dropped, and come back from the disk cache as they are needed
_MOST_SHORTCUTS = 8  # for one form of call, which tries them in turn

# One for all kernels: tracing holds the GIL anyway, and a child process has only this one to renew.
_tracing = threading.RLock()


def _renew_lock() -> None:
    global _tracing
    _tracing = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class _Ready(NamedTuple):
    """All that calls of one geometry need, for as long as the trace's guards hold."""

    trace: Trace
    runner: Runner


class Kernel(Operator):
    """A function over named dimensions. Calling it traces, compiles and caches what the call needs."""

    def __init__(self, signature: Signature, options: Options, original: Kernel | None = None) -> None:
        self._original = original
        functools.update_wrapper(self, signature.function, updated=())
        self._signature, self._options = signature, options
        self._backwards = {} if original is None else original._backwards
        self._forget()
        if original is None:
            offer_name(self, f"{signature.function.__module__}.{signature.function.__qualname__}")

    def simulate(self, /, *args: Any, **kwargs: Any) -> Counts:
        """Makes the call in the simulator of the kernel's target, and counts what it asks of the memory.

        The call's own result is the `.result`. A race on global memory is an error here.
        """
        target = simulator_for(self._options.target_name())
        arguments = self._as_tensors(args, kwargs)
        with counting() as tally:
            return tally.counts(self._run(*arguments, target))

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], target: str | None = None) -> Any:
        target = target or self._options.target_name()
        form, values = (target, torch.get_num_threads(), len(args), tuple(kwargs)), args
        if not is_tracing():
            if kwargs:
                values += tuple(kwargs.values())
            for shortcut in self._shortcuts.get(form, ()):
                if (result := shortcut.run(values)) is not NO_MATCH:
                    return result
        call = check_call(self._signature, args, kwargs, target)
        if call.device.type == "meta":
            return call_as_op(self, self._signature.bind(args, kwargs))
        if target == INTERPRET:
            return interpret(self._signature, self._options, call)
        ready = self._ready.get(self._runner_key(call, target))
        if ready is None or not ready.trace.guards.hold():
            with _tracing:
                ready = self._prepare(call, target, ready)
                self._shortcuts[form] = self._shortcuts.get(form, ())[: _MOST_SHORTCUTS - 1]
        if len(self._shortcuts.get(form, ())) < _MOST_SHORTCUTS:
            self._add_shortcut(form, [*self._signature.names[: len(args)], *kwargs], call, target, ready)
        return ready.runner.run(call.tensors, call.scalars)

    def _prepare(self, call: Call, target_name: str | None, stale: _Ready | None) -> _Ready:
        layouts = Layouts(self._signature, call)
        target = target_for(target_name, layouts.device)
        trace = self._trace(call, layouts, target)
        if stale is not None and stale.trace.fingerprint == trace.fingerprint:
            runner = stale.runner.with_constants(trace.constants.bound)
        else:
            compilation = self._version(trace, call, layouts, target)._compilation
            runner = Runner(compilation._replace(bound=trace.constants.bound), call, layouts)
        if stale is not None:
            for form, shortcuts in self._shortcuts.items():
                self._shortcuts[form] = tuple(x for x in shortcuts if x.trace is not stale.trace)
        return remember(self._ready, self._runner_key(call, target_name), _Ready(trace, runner))

    def _add_shortcut(
        self, form: Hashable, names: Sequence[str], call: Call, target: str | None, ready: _Ready
    ) -> None:
        if Shortcut.serves(names, call, *ready):
            with _tracing:
                if self._ready.get(self._runner_key(call, target)) is ready:  # and was not just replaced
                    shortcut = Shortcut(self._signature, names, call, self._sizing, *ready)
                    self._shortcuts[form] = (shortcut, *self._shortcuts.get(form, ()))

    def compile(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        """The version that these arguments would run, with its `.mlir`, `.asm` and `.stages`.

        It keeps what the kernel's function reads now, and a copy of each constant.
        """
        version, _ = self._version_for(args, kwargs)
        return version._with_constants({b: copy_to(x, x.device) for b, x in version._bound.items()})

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """What the compiler chooses for these arguments: grid, tiles, lanes, staging, bytes and FLOPs.

        Nothing is run. Print the result, or leave it as a notebook cell's value.
        """
        with torch.no_grad():
            version, layouts = self._version_for(args, kwargs)
        sizes = geometry_of(layouts, version._returned, version._target).sizes
        target, printed = version._target, version._returned.printed
        tuned = self._options.tuned.get((version._key, real_name(target)))
        story = tuned.story if tuned else None
        return Explanation(self._signature.name, target.name, version._launches, sizes, printed, story)

    def _version_for(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Version, Layouts]:
        target = self._options.target_name()
        call = check_call(self._signature, *self._as_tensors(args, kwargs), target)
        layouts = Layouts(self._signature, call)
        return self._current_version(call, layouts, target), layouts

    def _current_version(self, call: Call, layouts: Layouts, target_name: str | None) -> Version:
        target = target_for(target_name, layouts.device)
        with _tracing:
            trace = self._trace(call, layouts, target)
            return self._version(trace, call, layouts, target)._with_constants(trace.constants.bound)

    def with_options(self, **options: Any) -> Kernel:
        """A new kernel with more `subs`, or with other values for the rest of `wave.kernel`'s options."""
        if torch.compiler.is_dynamo_compiling():  # a graph cannot hold the making of a kernel
            return torch.compiler.disable(self.with_options)(**options)  # type: ignore[no-untyped-call, no-any-return]
        return self._with(self._options.changed(options))

    def autotune(self, /, *args: Any, seconds: float = 30, **kwargs: Any) -> Kernel:
        """A new kernel with the fastest schedule found in about that time, for arguments of this class.

        The arguments are left untouched. What is found is kept on disk, so that the next search is short.
        The new kernel's `explain` says how the search went.
        """
        from .autotune import tune  # its progress bar is slow to import

        if not isinstance(seconds, numbers.Real) or not 0 <= float(seconds) < math.inf:
            raise WaveError(f"autotune cannot search for {seconds!r} seconds", "Pass a number, such as 30.")
        name = self._options.target_name()
        call = check_call(self._signature, *self._as_tensors(args, kwargs), name)
        layouts, untuned = Layouts(self._signature, call), self._with(replace(self._options, tuned={}))
        if name == INTERPRET or target_for(name, call.device).simulated:
            return self.with_options()  # their time says nothing of a schedule
        with torch.no_grad():
            default = untuned._current_version(call, layouts, name)
        found = tune(default, call, layouts, float(seconds))
        tuned = {**self._options.tuned, (default._key, default._target.name): found}
        return self._with(replace(self._options, tuned=tuned))

    def _with(self, options: Options) -> Kernel:
        return Kernel(self._signature, options, self._original or self)

    def __getitem__(self, grid: object) -> NoReturn:
        raise WaveError(
            f"kernel `{self._signature.name}` chooses its own grid",
            "Call it with its arguments alone. A WorkgroupConstraint sets the tiles.",
        )

    __iter__ = None  # `__getitem__` does not make it a sequence

    def __deepcopy__(self, memo: object) -> Kernel:
        return self

    def __reduce__(self) -> Any:
        """By name, as a function is pickled."""
        if self._original is None:
            return self._signature.function.__qualname__
        return _with_options, (self._original, self._options)

    def __repr__(self) -> str:
        return f"<wave kernel {self._signature.name}>"

    def _as_tensors(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        return self._signature.unbind(with_arrays_as_tensors(self, self._signature.bind(args, kwargs)))

    def _contract(self, values: Values) -> Contract:
        signature, subs = self._signature, self._options.subs
        leading, buffers = check_types(signature, values)
        constexprs = {name: values[name] for name in signature.constexprs}
        key = *buffers.values(), *[constexpr_key(name, value) for name, value in constexprs.items()]
        if (contract := self._contracts.get(key)) is not None and contract.is_current():
            return contract
        with _tracing, on_real_tensors():
            sizes, locate = Sizes(), functools.partial(locate_constants, signature.function, constexprs)
            sizes.update((dim, 0) for buffer in buffers.values() for dim in buffer.dims)
            inputs = Inputs(sizes, {}, leading, subs, locate)
            tracer, returned, found = watched_run(SizelessTracer, inputs, signature, buffers, constexprs)
            trace = tracer.program(signature.name)
            read = frozenset(op.reads.name for op in trace.body.walk() if op.reads)
            parallel = parallel_dims(trace, buffers, returned.rules, subs)
            contract = Contract(buffers, returned, read, parallel, found.guards.hold, found.reads_data)
            return remember(self._contracts, key, contract)

    def _may_read(self, changes: Changes, constexprs: Values) -> bool:
        parameters = [self._signature.python.parameters[name] for name in self._signature.constexprs]
        defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
        with on_real_tensors():
            return Dependencies(self._signature.function, {**defaults, **constexprs}).may_read(changes)

    def _trace(self, call: Call, layouts: Layouts, target: Target) -> Trace:
        """What the function would give now. It runs at most once, since it may advance an iterator."""
        if sum(map(len, self._versions.values())) > _MOST_VERSIONS:
            self._forget()
        trace = self._traces.get(key := (version_key(call, layouts), target, layouts.device))
        if trace is None or not trace.guards.hold():
            trace = trace_call(self._signature, self._options.subs, call, layouts, target, trace)
            remember(self._traces, key, trace)
        return trace

    def _runner_key(self, call: Call, target: str | None) -> Hashable:
        return call.geometry, target, torch.get_num_threads(), *map(call.scalars.get, self._sizing)

    def _forget(self) -> None:
        self._ready: dict[Hashable, _Ready] = {}
        self._shortcuts: dict[Hashable, tuple[Shortcut, ...]] = {}
        self._traces: dict[Hashable, Trace] = {}
        self._versions: dict[Hashable, list[Version]] = {}
        self._contracts: dict[Hashable, Contract] = {}
        self._sizing: tuple[str, ...] = ()
        """The scalar arguments that size a dimension in some version. It only grows."""

    def _version(self, trace: Trace, call: Call, layouts: Layouts, target: Target) -> Version:
        versions = self._versions.setdefault((version_key(call, layouts), target, trace.fingerprint), [])
        version = next((version for version in versions if version._fits(layouts)), None)
        if version is None:
            version = self._compile(trace, call, layouts, target, any_size=bool(versions))
            versions.append(version)
        return version._aligned_as(geometry_of(layouts, version._returned, target))

    def _compile(self, trace: Trace, call: Call, layouts: Layouts, target: Target, any_size: bool) -> Version:
        signature, options, program, returned = self._signature, self._options, trace.program, trace.returned
        sizes = all_sizes(returned.rules, layouts.sizes, layouts.scalars)
        requests = resolve(options.constraints, options.subs, sizes, signature.optional_dims)
        self._sizing = tuple(dict.fromkeys(self._sizing + sizing_scalars(returned.rules)))

        dynamic = self._dynamic_dims(trace, sizes, layouts, any_size) - requests.sizes_used
        geometry, revisited = geometry_of(layouts, returned, target), Workload(program, sizes).revisited
        shapes = shapes_for(geometry, target, dynamic, revisited, any_stride=any_size)
        spaces = {name: signature.memories[name].address_space for name in layouts.buffers}
        staging = {layouts.buffers[name]: space == SHARED for name, space in spaces.items() if space}
        key = version_key(call, layouts)
        origin = Origin(signature, self._backwards, key, layouts.buffers, call.constexprs, returned)
        lowering = Lowering(program, requests, staging, target, options.reciprocal_division)
        if (found := options.tuned.get((key, real_name(target)))) and found.choices:
            # They were found for other sizes of this class, and may be too large for these.
            with contextlib.suppress(WaveError):
                tuned = lowering._replace(requests=replace(requests, choices=found.choices))
                return Version(origin, shapes, tuned)
        return Version(origin, shapes, lowering)

    def _dynamic_dims(self, trace: Trace, sizes: Sizes, layouts: Layouts, any_size: bool) -> set[Dim]:
        """A narrow dimension that loops take whole, such as a head width, is worth a version each."""
        rules, asked = trace.returned.rules, with_leading(self._options.dynamic, layouts.leading)
        for dim in (dim for dim in asked if dim not in sizes and dim not in self._signature.optional_dims):
            raise WaveError(
                f"dynamic names {dim}, which is no dimension of the kernel",
                f"Name some of {', '.join(sizes)}.",
            )
        held = {
            dim for dim in Workload(trace.program, sizes).held_dims() if sizes[dim] <= _WIDEST_SPECIALISED
        }
        varying = varying_dims(rules, layouts.sizes, {*asked, *(layouts.sizes if any_size else ())})
        return (varying - held | set(asked)) - self._options.subs.keys() - fixed_dims(rules)


def _with_options(original: Kernel, options: Options) -> Kernel:
    return Kernel(original._signature, options, original)


@overload
def kernel(constraints: Callable[..., Any], /) -> Kernel: ...


@overload
def kernel(
    constraints: Sequence[Constraint] = (),
    *,
    subs: Mapping[Any, int] = ...,
    target: str | None = ...,
    dynamic: Sequence[Any] = ...,
    reciprocal_division: bool = ...,
) -> Callable[[Callable[..., Any]], Kernel]: ...


def kernel(constraints: Any = (), **options: Any) -> Any:
    """Makes a Kernel of a function: `@wave.kernel`, or `@wave.kernel([constraints], subs={...})`.

    `target` names where it runs, and `dynamic` the dimensions to compile for any size at once.
    `reciprocal_division` lets a division by a scalar or broadcast divisor become a multiplication.
    """
    bare = callable(constraints)
    checked = Options().changed(options if bare else {"constraints": constraints, **options})
    # Postponed annotations may name the locals of the function that defines the kernel.
    namespace = dict(sys._getframe(1).f_locals)

    def decorate(function: Callable[..., Any]) -> Kernel:
        if not inspect.isfunction(function):
            raise WaveError(
                f"@wave.kernel needs a function, not a {type(function).__name__}", "Put it above a `def`."
            )
        return Kernel(Signature(function, namespace), checked)

    return decorate(constraints) if bare else decorate
