"""A call of a kernel as the arguments of an op: tensors, numbers, and a string that says the rest."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ..errors import WaveError
from ..ir.core import Type, postorder
from ..tracing.literals import from_json, is_literal, to_json
from ..tracing.size_rules import sizing_scalars
from .aliasing import Separation, have_one_base, separation, with_views_joined
from .contract import Contract, Values
from .operator import Operator
from .references import refer_to, resolve

FORMAT = 1


class Operands(NamedTuple):
    """DTensor remembers its decisions by the arguments from the first `int` on, so floats come before it."""

    read: Sequence[torch.Tensor]
    written: Sequence[torch.Tensor]
    floats: Sequence[float]
    format: int
    site: str
    integers: Sequence[int]


@dataclass
class Site:
    """One call of a kernel in a graph, decoded from its op's string."""

    kernel: Operator
    tensors: Mapping[str, int]
    """Each tensor's index among the operands read and then written. One tensor may have two names."""
    floats: Sequence[str]
    integers: Sequence[str]
    fixed: Values
    effect: str
    separation: Separation
    is_grad_enabled: bool
    """As when the call was recorded. A graph runs without grad, yet may not lose a constant's gradient."""
    checked: Contract | None = None

    def run(self, operands: Operands) -> Any:
        tensors = [*operands.read, *operands.written]
        self.separation.restore(tensors, self.tensors)
        kernel, values = self.kernel, self.values(operands, tensors)
        if self.checked is None or not self.checked.is_current():
            with torch.set_grad_enabled(self.is_grad_enabled):
                self.checked = self.contract(values)
        return kernel.jit.run(*kernel.signature.unbind(values))

    def values(self, operands: Operands, tensors: Sequence[torch.Tensor] = ()) -> dict[str, Any]:
        """`tensors`, if given, stand in for the operands' own."""
        tensors = tensors or [*operands.read, *operands.written]
        return {
            **self.fixed,
            **{name: tensors[place] for name, place in self.tensors.items()},
            **dict(zip(self.floats, operands.floats)),
            **dict(zip(self.integers, operands.integers)),
        }

    def contract(self, values: Values) -> Contract:
        contract = self.kernel.contract(values)
        if (effect := _effect(contract)) != self.effect:
            raise WaveError(
                f"kernel `{self.kernel.signature.name}` has changed since this graph was made: "
                f"it did `{self.effect}`, and now does `{effect}`",
                "Compile or export the model again.",
            )
        return contract


def as_operands(
    kernel: Operator, values: Values, contract: Contract, unused: Sequence[torch.Tensor] = ()
) -> Operands:
    """The `unused` tensors are put among those read, under no name."""
    signature, sizing = kernel.signature, sizing_scalars(contract.returned.rules)
    written_names = contract.returned.written
    touched = {name: values[name] for name in contract.buffers if name in contract.read | written_names}
    touched = with_views_joined(touched, written_names)
    tensors = {name: values[name] for name in contract.buffers} | touched
    floats: dict[str, float] = {}
    integers: dict[str, Any] = {}
    for name, scalar in signature.scalars.items():
        x: Any = values[name]
        if isinstance(x, torch.SymFloat) and name not in sizing:
            # As a number, each new value would have torch.compile start over.
            tensors[name] = torch.ones((), dtype=torch.float64, device="cpu") * values[name]
        elif isinstance(x, torch.Tensor) and name not in sizing:
            tensors[name] = x
        elif scalar.dtype.is_floating_point:
            floats[name] = float(x)
        else:
            integers[name] = x if isinstance(x, torch.SymInt) else int(x)
    # Views of a written tensor's base count as written, so that a graph copies them together.
    targets = [tensors[name] for name in written_names]
    written = {id(x): x for x in touched.values() if any(have_one_base(x, target) for target in targets)}
    read = {id(x): x for x in (*tensors.values(), *unused) if id(x) not in written}
    apart, originals = separation([*read.values()], [*written.values()]) if written else (Separation(), [])
    places = {key: place for place, key in enumerate([*read, *map(id, originals), *written])}
    fixed = {name: values[name] for name in signature.names if name not in tensors | floats | integers}
    site = {
        "kernel": refer_to(kernel),
        "effect": _effect(contract),
        "grad": torch.is_grad_enabled(),
        "tensors": {name: places[id(x)] for name, x in tensors.items()},
        "separation": apart,
        "floats": [*floats],
        "integers": [*integers],
        "literals": {name: to_json(x) for name, x in fixed.items() if is_literal(x)},
        "objects": {name: refer_to(x) for name, x in fixed.items() if not is_literal(x)},
    }
    tensor_lists = [*read.values(), *originals], [*written.values()]
    return Operands(*tensor_lists, [*floats.values()], FORMAT, json.dumps(site), [*integers.values()])


@lru_cache(maxsize=4096)  # more than the calls in a large model's graphs
def site_of(format: int, text: str) -> Site:
    if format != FORMAT:
        raise WaveError("this graph was made by a later release of Wave", "Upgrade wave-dsl.")
    site = json.loads(text)
    fixed = {name: from_json(x) for name, x in site["literals"].items()}
    fixed |= {name: resolve(x) for name, x in site["objects"].items()}
    operands = site["tensors"], site["floats"], site["integers"]
    apart = Separation(*site.get("separation", ()))
    return Site(resolve(site["kernel"]), *operands, fixed, site["effect"], apart, site.get("grad", False))


def _effect(contract: Contract) -> str:
    """What a graph takes for granted of the kernel. Inductor's cache sees it too, as part of the string."""
    results = [str(Type(buffer.dims, buffer.dtype)) for buffer in contract.returned.buffers]
    effect = f"write ({', '.join(sorted(contract.returned.written))}), return ({', '.join(results)})"
    return ", ".join([effect, *_made_sizes(contract)])


def _made_sizes(contract: Contract) -> list[str]:
    """How the kernel sizes those dimensions of its results that no argument has."""
    lines = []
    for rule in reversed(contract.definitions_of_results()):
        words = (x for op in postorder([rule.size], lambda _: False) for x in op.attributes().values())
        lines.append(f"{rule.dim} = {' '.join(str(getattr(x, 'name', x)) for x in words)}")
    return lines
