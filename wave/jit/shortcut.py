"""Recognises a call like an earlier one on the CPU, in a fraction of the time that checking it takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..ir.dtypes import Number
from ..tracing.signature import Signature
from .arguments import Call, checked_scalar, constexpr_key
from .compiled import Runner

# torch.compile's own check of tensors: their type, dispatch keys, dtype, device, sizes and strides.
_GUARDS = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_address, _offset = torch.Tensor.data_ptr, torch.Tensor.storage_offset


class Shortcut:
    """`values` are a call's arguments in the order given, and `names` their parameters."""

    def __init__(
        self, signature: Signature, names: Sequence[str], call: Call, sizing: Sequence[str], runner: Runner
    ) -> None:
        assert _GUARDS is not None
        self.runner, tensors = runner, list(call.tensors.values())
        self._guard = _GUARDS(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self._names, self._places = list(call.tensors), [names.index(name) for name in call.tensors]
        addresses = list(map(_address, tensors))
        self._sharing = list(map(addresses.index, addresses))
        self._scalars, self._sizing = call.scalars, sizing
        self._given = [(i, x, signature.scalars[x].dtype) for i, x in enumerate(names) if x in call.scalars]
        others = {
            i: call.constexprs.get(x)
            for i, x in enumerate(names)
            if x not in call.tensors and x not in call.scalars
        }
        self._fixed = [(i, names[i], value, constexpr_key(names[i], value)) for i, value in others.items()]

    @staticmethod
    def serves(names: Sequence[str], call: Call) -> bool:
        return (
            _GUARDS is not None
            and call.device.type == "cpu"
            and 0 < len(call.tensors) == len(set(map(id, call.tensors.values())))  # the guard refuses repeats
            and all(name in names and type(x) in _PLAIN and _address(x) for name, x in call.tensors.items())
        )

    def match(self, values: Sequence[Any]) -> tuple[dict[str, torch.Tensor], Mapping[str, Number]] | None:
        """The tensors and scalars, if the runner fits them."""
        tensors = [values[place] for place in self._places]
        if not self._guard(*tensors):
            return None
        for place, name, value, key in self._fixed:
            given = values[place]
            if given is not value and (type(given) is not type(value) or constexpr_key(name, given) != key):
                return None
        addresses = list(map(_address, tensors))
        if not all(addresses) or list(map(addresses.index, addresses)) != self._sharing:
            return None
        # A view of a storage that was freed has an address, but no memory.
        if any(map(_offset, tensors)) and not all(x.untyped_storage().data_ptr() for x in tensors):
            return None
        scalars = self._scalars
        if self._given:
            scalars = scalars | {
                name: checked_scalar(name, values[i], dtype) for i, name, dtype in self._given
            }
            if any(scalars[name] != self._scalars[name] for name in self._sizing):
                return None
        return dict(zip(self._names, tensors)), scalars
