"""What a call does, as far as that can be told from its trace: with no data, and no compiler."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..gradients.activity import active_values
from ..ir.core import Buffer, Op, Program
from ..ir.dtypes import convert, i64
from ..ir.layout import Dim
from ..ops.elementwise import Elementwise
from ..ops.leaves import Constant, Parameter
from ..torch_internals import assume, on_real_tensors
from ..tracing.requirements import Requirement
from ..tracing.run import Returned
from ..tracing.scalar_expressions import apply_to_numbers, steps
from ..tracing.session import Table
from ..tracing.size_rules import Definition, Sizes, all_sizes
from .parallel import Parallel

Values = Mapping[str, Any]
"""A call's arguments, by the name of every parameter."""

_SYMBOLIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod")},
    "maximum": torch.sym_max,
    "minimum": torch.sym_min,
}


@dataclass(eq=False)
class Traced:
    program: Program
    tables: Mapping[Buffer, Table]
    """The tensors of the constants that do not hold their contents."""
    derivation: Any = None
    """Filled in by `derivation.py`, at the first call that needs a gradient."""
    flows: dict[Hashable, bool] = field(default_factory=dict)


class Contract(NamedTuple):
    """What a call reads, writes and returns, for any sizes and strides with the same dtypes and ranks."""

    buffers: Mapping[str, Buffer]
    returned: Returned
    read: frozenset[str]
    parallel: tuple[Parallel, ...]
    """The dimensions along which it may run on shards."""
    is_current: Callable[[], bool] = lambda: True
    """Whether the kernel's function would still give this contract."""
    reads_data: bool = False
    """Whether the function reads numbers or tensors from outside, which may change between calls."""
    traced: Traced | None = None
    """What gradients are derived from. A kernel from a file has no trace."""

    def may_flow(self, sources: tuple[str, ...], targets: tuple[Buffer, ...]) -> bool:
        """Whether a gradient of what is written to these memories might reach one of those arguments."""
        if (traced := self.traced) is None:
            return True
        if (key := (sources, targets)) not in traced.flows:
            traced.flows[key] = bool(active_values(traced.program, sources, targets))
        return traced.flows[key]

    def blank_results(self, values: Values) -> list[torch.Tensor]:
        """Tensors of the results' shapes, which may be symbolic."""
        sizes, tensors = self.sizes(values), [values[name] for name in self.buffers]
        return [
            torch.empty(
                [sizes[dim] for dim in buffer.dims],
                dtype=buffer.dtype,
                device=tensors[0].device if tensors else "cpu",
            )
            for buffer in self.returned.buffers
        ]

    def definitions_of_results(self) -> list[Definition]:
        """The rules that size those dimensions of the results that no argument has, in order."""
        given = {dim for buffer in self.buffers.values() for dim in buffer.dims}
        needed, found = {dim for buffer in self.returned.buffers for dim in buffer.dims}, []
        for rule in reversed(self.returned.rules):
            if isinstance(rule, Definition) and rule.dim in needed - given:
                needed.update(source.name for source in rule.sources if source.kind == "size")
                found.append(rule)
        return found[::-1]

    def sizes(self, values: Values) -> Mapping[Dim, Any]:
        """Where any is symbolic, these are only the sizes of the arguments and the results."""
        from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

        sizes = Sizes()
        for name, buffer in self.buffers.items():
            for dim, size in zip(buffer.dims, values[name].shape):
                if dim in sizes and not guard_or_false(sizes[dim] != size):
                    assume(sizes[dim] == size)
                else:
                    sizes.give(dim, size, f"`{name}`")
        if not any(isinstance(x, torch.SymInt) for x in (*sizes.values(), *values.values())):
            # A scalar that sizes nothing may have no value yet.
            rules = [rule for rule in self.returned.rules if not isinstance(rule, Requirement)]
            with on_real_tensors():
                return all_sizes(rules, sizes, values)
        # The rules that only check are left to the call itself.
        for rule in self.definitions_of_results():
            if rule.dim not in sizes:
                sizes[rule.dim] = _symbolic(rule.size, sizes, values)
        return sizes


def _symbolic(size: Op, sizes: Mapping[Dim, Any], scalars: Values) -> Any:
    values: dict[Op, Any] = {}
    for op in steps(size):
        operands = [values[operand] for operand in op.operands]
        if isinstance(op, Constant):
            values[op] = op.value
        elif isinstance(op, Parameter):
            values[op] = (sizes if op.source.kind == "size" else scalars)[op.source.name]
        elif isinstance(op, Elementwise) and op.function in _SYMBOLIC and op.dtype == i64:
            values[op] = _SYMBOLIC[op.function](*operands)
        else:  # anything else makes PyTorch specialise its graph for the sizes involved
            numbers = [convert(x, operand.dtype) for x, operand in zip(operands, op.operands)]
            with on_real_tensors():
                values[op] = apply_to_numbers(op, numbers)
    return values[size]
