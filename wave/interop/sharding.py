"""Calls on DTensors. Wave says which shardings a kernel can run on, and DTensor gets to one of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from ..errors import WaveError
from ..ir.core import Buffer
from ..ir.layout import Dim
from ..jit.runner import listed
from .contract import Values
from .custom_op import op_for
from .gradients import differentiably
from .operator import Operator
from .site import Operands, as_operands, site_of


def call_sharded(kernel: Operator, values: Values, outside: Sequence[torch.Tensor]) -> Any:
    contract = kernel.contract(values)
    _check_meshes({name: values[name] for name in contract.buffers})
    for name in contract.returned.written:
        if any(placement.is_partial() for placement in getattr(values[name], "placements", ())):
            raise WaveError(f"`{name}` is written, but is a partial sum", "Redistribute it first.")
    mesh = next(x.device_mesh for x in values.values() if isinstance(x, DTensor))
    operands, returned = as_operands(kernel, values, contract, outside), contract.returned
    if not operands.read:  # PyTorch 2.11 looks for the mesh in an op's first argument
        operands = as_operands(kernel, values, contract, unused=[torch.empty(())])

    written: Any = operands.written

    def run(chosen: Operator) -> Any:
        if chosen is not kernel:
            return call_sharded(chosen, values, outside)
        # DTensor may hand an op redistributed copies, so what the kernel writes has to come back as results.
        op = _shardable_op(len(returned.buffers) + len(written))
        read = [x if isinstance(x, DTensor) else DTensor.from_local(x, mesh) for x in operands.read]
        with torch.no_grad():
            results = listed(op(*operands._replace(read=read)))
            for tensor in reversed(written):  # a DTensor's own copy_ fails where a shard is empty
                tensor.to_local().copy_(results.pop().redistribute(mesh, tensor.placements).to_local())
        torch.autograd.graph.increment_version(written)
        return returned.pack({buffer.name: result for buffer, result in zip(returned.buffers, results)})

    return differentiably(kernel, values, run)


def _check_meshes(tensors: dict[str, torch.Tensor]) -> None:
    meshes = {name: getattr(tensor, "device_mesh", None) for name, tensor in tensors.items()}
    first = next((name for name, mesh in meshes.items() if mesh is not None), None)
    for name, mesh in meshes.items():
        if first is not None and mesh != meshes[first]:
            raise WaveError(
                f"`{first}` is a DTensor, but `{name}` is {'not' if mesh is None else 'on another mesh'}",
                f"Make it one on the same mesh: distribute_tensor({name}, {first}.device_mesh).",
            )


@cache
def _shardable_op(results: int) -> Any:
    op = op_for(results, writes=False)
    register_sharding(op)(_rules)
    return op


def _rules(*arguments: Any) -> list[tuple[list[Placement], list[Placement]]]:
    """The placements for one dimension of a mesh: all replicated, or sharded along one of the kernel's."""
    operands = Operands(*arguments)
    blank = [
        [torch.empty((0,) * len(spec.shape), dtype=spec.tensor_meta.dtype, device="meta") for spec in specs]
        for specs in arguments[:2]
    ]
    site = site_of(operands.format, operands.site)
    contract = site.contract(site.values(operands._replace(read=blank[0], written=blank[1])))
    names: list[list[Buffer]] = [[] for _ in (*operands.read, *operands.written)]
    for name, buffer in contract.buffers.items():
        names[site.tensors[name]].append(buffer)

    rules = []
    for dim, partial in ((None, frozenset[str]()), *contract.parallel):
        wanted = [{_along(dim, buffer) for buffer in buffers} or {Replicate()} for buffers in names]
        if all(len(placements) == 1 for placements in wanted):  # one tensor may have two names
            inputs = [placements.pop() for placements in wanted]
            outputs = [*([buffer] for buffer in contract.returned.buffers), *names[len(operands.read) :]]
            results = [Partial() if x.name in partial else _along(dim, x) for x, *_ in outputs]
            rules.append((results, inputs))
    return rules


def _along(dim: Dim | None, buffer: Buffer) -> Placement:
    return Shard(buffer.dims.index(dim)) if dim in buffer.dims else Replicate()
