"""Finds the changes that Dynamo has put off until its graph has run.

After `self.gain = 2` or `table.add_(1)` in a compiled function, a kernel in the same graph would still read
the old value. So the graph has to end before the kernel's call.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.variables.misc import NewGlobalVariable

from .runnable import Changes


def deferred_changes(graph: Any) -> Changes:
    """`graph` is Dynamo's `OutputGraph`, as far as it is traced."""
    effects, changes = graph.side_effects, Changes(set(), set(), [])
    for identity, variable in effects.id_to_variable.items():
        if variable.source is None or not effects.is_modified(variable):
            continue
        names = effects.store_attr_mutations.get(variable, ())
        if isinstance(variable, NewGlobalVariable):
            changes.globals.update(names)
        else:
            changes.parts.update((identity, name) for name in names or [None])
    fakes = {node: x for node in graph.graph.nodes if _is_stored(x := node.meta.get("example_value"))}
    # By storage, because `.data` has a version counter of its own.
    written = {x.untyped_storage()._cdata for x in fakes.values() if not x.is_inference() and x._version}
    for node, fake in fakes.items():
        if "grapharg" in node.meta and fake.untyped_storage()._cdata in written:
            changes.tensors.append(node.meta["grapharg"].example)
    return changes


def _is_stored(value: object) -> bool:
    return isinstance(value, torch.Tensor) and torch._C._has_storage(value)
