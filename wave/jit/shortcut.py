"""Recognises a call like an earlier one, in a fraction of the time that checking it takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_, itemgetter
from typing import Any

import torch

from ..elements import byte_span
from ..ir.launch import ALIGNMENT
from ..torch_internals import TensorGuards
from .arguments import Call, checked_scalar
from .constexprs import constexpr_key, has_fixed_key
from .runner import Runner
from .traces import Trace

PLAIN = (torch.Tensor, torch.nn.Parameter)

NO_MATCH = object()


class Shortcut:
    """Runs calls like `call`. Their `values` are the arguments as given, for the parameters in `names`."""

    def __init__(
        self, names: Sequence[str], call: Call, sizing: Sequence[str], trace: Trace, runner: Runner
    ) -> None:
        self.trace, self._is_current = trace, trace.guards.quick_check()
        self._runner, tensors = runner, list(call.tensors.values())
        # torch.compile's own check of tensors: their type, dispatch keys, dtype, device, sizes and strides.
        self._guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        first_at: dict[int, str] = {}
        self._low_bits = low_bits = ALIGNMENT - 1 if runner.needs_alignment else 0
        self._tensors = [
            (names.index(name), name, first_at.setdefault(address, name), address & low_bits, byte_span(x))
            for (name, x), address in zip(call.tensors.items(), map(torch.Tensor.data_ptr, tensors))
        ]
        self._pick = _picker([*map(names.index, call.tensors)])
        self._scalars, self._sizing = call.scalars, sizing
        self._given = [
            (i, x, call.signature.scalars[x].dtype) for i, x in enumerate(names) if x in call.scalars
        ]
        self._pick_scalars = _picker([place for place, _, _ in self._given])
        self._usual = [call.scalars[name] for _, name, _ in self._given]
        """The very numbers that a call most likely passes again, which need no check then."""
        others = {
            i: call.constexprs.get(x)
            for i, x in enumerate(names)
            if x not in call.tensors and x not in call.scalars
        }
        self._fixed = [
            (
                i,
                names[i],
                type(x),
                x if _is_watched(names[i], x, trace) else NO_MATCH,
                constexpr_key(names[i], x),
            )
            for i, x in others.items()
        ]

    @staticmethod
    def serves(names: Sequence[str], call: Call, trace: Trace, runner: Runner) -> bool:
        return (
            TensorGuards is not None
            and trace.guards.are_complete
            and all(name in names or _is_watched(name, x, trace) for name, x in call.constexprs.items())
            and 0 < len(call.tensors) == len(set(map(id, call.tensors.values())))  # the guard refuses repeats
            and all(name in names and type(x) in PLAIN and x.data_ptr() for name, x in call.tensors.items())
            and not (
                runner.needs_alignment
                and any(x.untyped_storage().data_ptr() % ALIGNMENT for x in call.tensors.values())
            )
        )

    def run(self, values: Sequence[Any]) -> Any:
        """What the kernel returns, or else `NO_MATCH`."""
        if not self._guard(*self._pick(values)):
            return NO_MATCH
        for place, name, kind, value, key in self._fixed:
            given = values[place]
            if given is not value and (type(given) is not kind or constexpr_key(name, given) != key):
                return NO_MATCH
        named: dict[str, torch.Tensor] = {}
        first_at: dict[int, str] = {}
        low_bits = self._low_bits
        for place, name, first_name, misalignment, span in self._tensors:
            x = named[name] = values[place]
            address, storage = x.data_ptr(), x.untyped_storage()
            start = storage.data_ptr()
            # A storage can be freed or shrunk under its views, between one call and the next.
            if not start or address + span > start + storage.nbytes():
                return NO_MATCH
            if first_at.setdefault(address, name) != first_name:
                return NO_MATCH
            if low_bits and (address & low_bits != misalignment or start & low_bits):
                return NO_MATCH
        scalars = self._scalars
        if self._given and not all(map(is_, self._pick_scalars(values), self._usual)):
            scalars = scalars | {
                name: checked_scalar(name, values[i], dtype) for i, name, dtype in self._given
            }
            if any(scalars[name] != self._scalars[name] for name in self._sizing):
                return NO_MATCH
        if not (self._is_current() or self.trace.guards.hold()):
            return NO_MATCH
        return self._runner.run(named, scalars)


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """With fewer than two indices, itemgetter would give no tuple."""
    first = min(places, default=0)
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(first, first + len(places)))


def _is_watched(name: str, constexpr: object, trace: Trace) -> bool:
    """Whether a later call with this same object needs no new key: it cannot change, or is guarded."""
    return has_fixed_key(constexpr) or constexpr is trace.constexprs[name]
