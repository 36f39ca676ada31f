"""`Kernel.foreach` on plain tensors: recognises lists like earlier ones, and plans for new ones."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy
import torch

from ..analysis.workload import Workload
from ..ir.launch import ALIGNMENT
from ..ir.layout import Dim
from ..ir.shapes import Alignment
from ..runtime import torch_gpu
from ..runtime.geometry import Geometry, Groups
from ..schedule.constraints import Requests
from ..targets.detection import launches_through_iree, target_for
from ..targets.names import INTERPRET
from ..targets.target import Target
from ..tiling.lists import ListShapes
from ..torch_internals import TensorGuards
from ..tracing.size_rules import sizing_scalars
from .arguments import Call, CheckedCall, check_call, check_tensor, checked_scalar
from .constexprs import constexpr_key
from .dynamic_dims import DynamicDims
from .joining import alike_dims
from .kernel import JitKernel
from .list_launch import Addresses
from .list_plan import Columns, Item, ListPlan, addresses_of
from .preparation import geometry_of
from .runner import remember
from .shape_classes import Roles, alignment_of, class_of, shapes_for
from .traces import Trace, tracing_lock
from .version import Origin, Version
from .watching.dependencies import Dependencies

_MOST_PLANS = 8  # for one form of call, which tries them in turn
_STORAGE: Any = torch.UntypedStorage


class _Known(NamedTuple):
    """A plan, and what tells whether it serves a call."""

    has_same_tensors: Callable[..., bool]
    sizing: dict[str, Any]
    plan: ListPlan


class _Draft(NamedTuple):
    """An item that has no version yet."""

    call: CheckedCall
    trace: Trace
    geometry: Geometry
    requests: Requests
    joined: Groups
    dynamic: frozenset[Dim]
    alignment: Alignment

    @property
    def key(self) -> Hashable:
        """Equal for items that one version serves. Their sizes may be of any classes."""
        sizes = tuple(dim in self.dynamic or (size,) for dim, size in self.geometry.sizes.items())
        units = tuple(tuple(n == 1 for n in strides) for strides in self.geometry.strides.values())
        buffers = tuple(self.call.buffers.items())
        return self.trace.fingerprint, self.joined, buffers, sizes, units, self.alignment


class ListKernel(JitKernel):
    def run_all(self, columns: Columns, shared: Mapping[str, Any]) -> list[Any] | None:
        """Each item's results; or None, with nothing written, where the items must be called in turn."""
        signature, target = self.signature, self.options.target_name()
        tensors = list(chain(*columns.values()))
        scalars = {name: checked_scalar(name, shared[name], x.dtype) for name, x in signature.scalars.items()}
        try:
            addresses, storages = addresses_of(tensors), list(map(torch.Tensor.untyped_storage, tensors))
        except RuntimeError:  # some tensor is not dense
            addresses = None
        if addresses is None or target == INTERPRET or not _takes_tables(tensors[0].device):
            for call in self._calls(columns, shared):
                CheckedCall(call)
            return None
        distinct = dict(zip(map(id, tensors), tensors))
        form = (
            target,
            torch.get_num_threads(),
            *columns,
            *(constexpr_key(name, shared[name]) for name in signature.constexprs),
            _pattern(addresses.reshape(len(columns), -1)),
            len(distinct) < len(tensors) and _repeats(tensors),
        )
        plan = self._known_plan(form, [*distinct.values()], scalars)
        if plan is None or not _are_held(addresses, plan.spans, storages):
            with tracing_lock():
                if (plan := self._new_plan(columns, shared)) is None:
                    return None
                sizing = {x: scalars[x] for each in plan.traces for x in sizing_scalars(each.returned.rules)}
                known = _Known(_guard([*distinct.values()]), sizing, plan)
                remember(self._plans, form, (known, *self._plans.get(form, ())[: _MOST_PLANS - 1]))
        plan.check_scalars(scalars)
        if not plan.can_write_at_once(tensors, addresses, not all(map(_STORAGE.resizable, storages))):
            for item, *row in zip(plan.items, *columns.values()):
                item.check_writes(dict(zip(columns, row)))
            return None
        results = plan.run(tensors, addresses, scalars)
        for i in plan.left_over:
            results[i] = self.run((), {**shared, **{name: column[i] for name, column in columns.items()}})
        return results

    def _forget(self) -> None:
        super()._forget()
        self._plans: dict[Hashable, tuple[_Known, ...]] = {}
        self._list_versions: dict[Hashable, Version] = {}

    def _known_plan(
        self, form: Hashable, tensors: Sequence[torch.Tensor], scalars: Mapping[str, Any]
    ) -> ListPlan | None:
        for has_same_tensors, sizing, plan in self._plans.get(form, ()):
            is_alike = has_same_tensors(*tensors) and sizing.items() <= scalars.items()
            if is_alike and all(trace.guards.hold() for trace in plan.traces):
                return plan
        return None

    def _calls(self, columns: Columns, shared: Mapping[str, Any]) -> list[Call]:
        rows = ({**shared, **dict(zip(columns, row))} for row in zip(*columns.values()))
        return [check_call(self.signature, (), row, self.options.target_name()) for row in rows]

    def _new_plan(self, columns: Columns, shared: Mapping[str, Any]) -> ListPlan | None:
        calls = self._calls(columns, shared)
        for name, tensor in chain(*(call.tensors.items() for call in calls)):
            check_tensor(name, tensor)
        checked = {key: CheckedCall(call) for key, call in {call.key: call for call in calls}.items()}
        # A function that reads an iterator or a clock must run once for each item.
        dependencies = Dependencies(self.signature.function, calls[0].constexprs)
        is_watched = dependencies.guards.are_complete
        if not is_watched or len({call.device for call in calls}) > 1 or not all(map(_is_aligned, calls)):
            return None
        target = target_for(self.options.target_name(), calls[0].device)
        groups: dict[Hashable, dict[Hashable, _Draft]] = {}
        for key, call in checked.items():
            trace = self._trace(call, target)
            if trace.returned.printouts or not trace.guards.hold():
                return None
            # The function could read, as it is traced for one item, what an earlier one has written.
            if any(map(dependencies.is_outside, chain(*(columns[x] for x in trace.returned.written)))):
                return None
            draft = self._draft(call, trace, target)
            groups.setdefault(draft.key, {})[key] = draft
        items: dict[Hashable, Item] = {}
        for drafts in groups.values():
            version = self._shared_version([*drafts.values()], target)
            items |= {key: Item(x.call, x.trace, version) for key, x in drafts.items()}
        return ListPlan([items[call.key] for call in calls], columns)

    def _draft(self, call: CheckedCall, trace: Trace, target: Target) -> _Draft:
        given, requests = geometry_of(call, trace.returned, target), self._requests(trace, call)
        joined = alike_dims(trace.program, given, requests.dims)  # all, so that more items share a version
        geometry = given.joined(joined)
        sizes = geometry.sizes
        varying = DynamicDims(self.options, self.signature, trace, call, requests).of_any_size(joined)
        dynamic = frozenset(dim for dim in varying if sizes[dim] > 1)
        revisited = dynamic.intersection(Workload(trace.program, sizes).revisited)
        # However small the tensors, they may lie far apart.
        alignment = alignment_of(geometry, target, Roles(revisited))._replace(small=frozenset())
        if alignment.shifted:  # one version serves all such items, whichever of their tensors it is
            alignment = Alignment(frozenset(call.buffers.values()), ceilings=alignment.ceilings)
        return _Draft(call, trace, geometry, requests, joined, dynamic, alignment)

    def _shared_version(self, drafts: Sequence[_Draft], target: Target) -> Version:
        """The code for the largest class of sizes among the items, which is right for the smaller too."""
        call, trace, geometry, requests, joined, dynamic, alignment = drafts[0]
        sizes = {dim: max(x.geometry.sizes[dim] for x in drafts) for dim in geometry.sizes}
        key = drafts[0].key, target, tuple(map(class_of, sizes.values()))
        if version := self._list_versions.get(key):
            return version
        shapes = shapes_for(geometry._replace(sizes=sizes), dynamic, any_stride=True)
        origin = Origin(self.signature, call.buffers, call.constexprs, trace.returned, joined, Roles())
        lowering = self._lowering(trace, call, requests, target)
        version = Version(origin, ListShapes(**vars(replace(shapes, alignment=alignment))), lowering)
        return remember(self._list_versions, key, version)


def _takes_tables(device: torch.device) -> bool:
    """A graph would not keep the table, and IREE's runtimes bind each tensor's own memory."""
    if device.type == "cuda":
        return not (launches_through_iree() or torch_gpu.is_capturing(device.index))
    return device.type == "cpu"


def _guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Whether other tensors have the types, devices, sizes and strides of these."""
    if TensorGuards is None:
        return lambda *_: False
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def _pattern(addresses: Addresses) -> Hashable:
    """How each tensor is aligned, and which of an item's tensors begin at one address."""
    return (addresses % ALIGNMENT).tobytes(), (addresses[:, None] == addresses).tobytes()


def _repeats(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """For each tensor, the place where it is first given."""
    first: dict[int, int] = {}
    return tuple(map(first.setdefault, map(id, tensors), range(len(tensors))))


def _is_aligned(call: Call) -> bool:
    """Whether the distances between tensors are whole elements, and follow from their offsets."""
    return not any(x.untyped_storage().data_ptr() % ALIGNMENT for x in call.tensors.values())


def _are_held(addresses: Addresses, spans: Addresses, storages: Sequence[torch.UntypedStorage]) -> bool:
    """A storage can be freed or shrunk under its views, between one call and the next."""
    starts, lengths = (
        numpy.fromiter(map(method, storages), numpy.int64, len(storages))
        for method in (_STORAGE.data_ptr, _STORAGE.nbytes)
    )
    is_inside = (starts > 0) & (starts % ALIGNMENT == 0) & (addresses + spans <= starts + lengths)
    return bool((is_inside | (spans == 0)).all())
