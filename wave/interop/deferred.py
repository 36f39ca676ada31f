"""Keeps the order between a compiled function's changes and the kernels that read them from outside.

After `self.gain = 2` or `table.add_(1)` in a compiled function, a kernel in the same graph would still read
the old value, since Dynamo puts changes off. So the graph has to end before the kernel's call.

Inductor may move a `table.add_(1)` that follows the call ahead of it. So `table` has to be an operand.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..jit.watching.dependencies import Changes
from ..torch_internals import has_storage, import_dynamo, storage_id, version_counter

_dynamo = import_dynamo()
_WRITTEN = "inputs_written_after_a_wave_kernel"


def deferred_changes(graph: Any) -> Changes:
    """`graph` is Dynamo's `OutputGraph`, as far as it is traced."""
    effects, changes = graph.side_effects, Changes(set(), set(), [*_written_inputs(graph).values()])
    for identity, variable in effects.id_to_variable.items():
        if variable.source is None or not effects.is_modified(variable):
            continue
        names = effects.store_attr_mutations.get(variable, ())
        if isinstance(variable, _dynamo.NewGlobalVariable):
            changes.globals.update(names)
        else:
            changes.parts.update((identity, name) for name in names or [None])
    return changes


def written_later(tracer: Any, may_read: Callable[[Changes], bool]) -> list[Any]:
    """Dynamo's variables for the graph's inputs that it goes on to write, and that a call may read.

    Only a whole graph shows them. If there are any, Dynamo traces it a second time.
    """
    graph, notes = tracer.output, vars(tracer.speculation_log)  # the log outlasts a restart

    def among(inputs: dict[Any, torch.Tensor]) -> dict[Any, torch.Tensor]:
        if not inputs or not may_read(Changes(set(), set(), [*inputs.values()])):
            return {}
        return {source: x for source, x in inputs.items() if may_read(Changes(set(), set(), [x]))}

    def look(_: Any) -> None:
        if among(inputs := _written_inputs(graph)):
            notes[_WRITTEN] = inputs
            tracer.speculation_log.clear()
            raise _dynamo.RestartAnalysis(
                restart_reason="a kernel reads from outside a tensor that is written later"
            )

    if _WRITTEN not in notes:
        graph.add_graph_finalizer(look)
    return [
        _dynamo.VariableBuilder(tracer, source)(x) for source, x in among(notes.get(_WRITTEN, {})).items()
    ]


def _written_inputs(graph: Any) -> dict[Any, torch.Tensor]:
    """The inputs that the graph has written so far, by their source."""
    nodes = graph.root_tracer.graph.nodes  # an `autograd.Function`'s body has a tracer of its own
    fakes = {node: x for node in nodes if _is_stored(x := node.meta.get("example_value"))}
    # By storage, because `.data` has a version counter of its own.
    written = {storage_id(x) for x in fakes.values() if not x.is_inference() and version_counter(x)}
    return {
        source: graph.example_value_from_input_node(node)
        for node, fake in fakes.items()
        if storage_id(fake) in written and (source := _source(graph, node))
    }


def _source(graph: Any, node: Any) -> Any:
    if node.op == "get_attr":  # a module's buffer, under torch.export
        return graph.param_name_to_source.get(node.target)
    return node.meta["grapharg"].source if "grapharg" in node.meta else None


def _is_stored(value: object) -> bool:
    return isinstance(value, torch.Tensor) and has_storage(value)
