"""The arguments and results of `Kernel.foreach`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch

from ..errors import WaveError
from ..jit.arguments import check_tensor
from ..jit.lists import ListKernel
from ..torch_internals import is_profiling, profiled_range
from ..tracing.session import is_tracing
from ..tracing.signature import Signature
from .base import are_plain

_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))


def call_for_each(kernel: Callable[..., Any], jit: ListKernel, values: Mapping[str, Any]) -> Any:
    """Where autograd or a graph must see each call, or the calls' order matters, this is a Python loop."""
    lists = _lists(jit.signature, values)
    count = len(next(iter(lists.values())))
    results = None if torch.compiler.is_compiling() or not count else _at_once(jit, values, lists, count)
    if results is None:
        items = ({**values, **{name: x[i] for name, x in lists.items()}} for i in range(count))
        results = [kernel(*args, **kwargs) for args, kwargs in map(jit.signature.unbind, items)]
    return _by_result(jit.signature, results)


def _lists(signature: Signature, values: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
    lists = {name: values[name] for name in signature.memories if isinstance(values[name], list | tuple)}
    if not lists:
        raise WaveError(
            f"`{signature.name}.foreach` got no list of tensors",
            "Pass a list or a tuple for at least one Memory, or call the kernel itself.",
        )
    first = next(iter(lists))
    for name, items in lists.items():
        if len(items) != len(lists[first]):
            raise WaveError(
                f"`{first}` has {len(lists[first])} items, but `{name}` has {len(items)}",
                "Pass lists of one length. A tensor that is not in a list goes to every call.",
            )
        if not _TENSORS.issuperset(map(type, items)):
            for i, x in enumerate(items):
                if not (hasattr(x, "__dlpack__") or (x is None and name in signature.optional)):
                    check_tensor(f"{name}[{i}]", x)
    return lists


def _at_once(
    jit: ListKernel, values: Mapping[str, Any], lists: Mapping[str, Sequence[Any]], count: int
) -> list[Any] | None:
    memories = jit.signature.memories
    columns = {
        name: lists.get(name) or [values[name]] * count for name in memories if values[name] is not None
    }
    tensors, shared = [*chain(*columns.values())], {x: values[x] for x in values if x not in columns}
    are_tensors = _TENSORS.issuperset(map(type, tensors))
    if is_tracing() or not (are_tensors and are_plain([*tensors, *map(shared.get, jit.signature.scalars)])):
        return None
    with profiled_range(f"wave::{jit.signature.name}.foreach") if is_profiling() else nullcontext():
        return jit.run_all(columns, shared)


def _by_result(signature: Signature, results: list[Any]) -> Any:
    """A list for each of the kernel's results, from the results of each call."""
    forms = {len(x) if isinstance(x, tuple) else "none" if x is None else "one" for x in results}
    if len(forms) > 1:
        raise WaveError(
            f"kernel `{signature.name}` returns more results for some items than for others",
            "Call foreach on each kind of item separately.",
        )
    if forms == {"none"}:
        return None
    return results if forms <= {"one"} else tuple(list(column) for column in zip(*results))
