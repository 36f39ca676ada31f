"""How the elements of a `wave.constant` reach the compiled code, so that they are always its tensor's.

A bound constant is passed to each launch as an argument is, and so follows its tensor at no cost.
A baked one is part of the module. That suits a table that the trace made, and one that a GPU would otherwise
fetch from the host at each call. If others can write its tensor, each call compares the two.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from ..elements import byte_span
from ..ir.core import Block, Buffer, Op, Program
from ..ir.launch import ALIGNMENT
from ..ir.limits import MOST_CONSTANT_BYTES
from ..ir.shapes import span
from ..targets.target import Target
from ..tracing.memory import contents_of
from ..tracing.run import Returned
from ..tracing.session import Table
from .overlap import WriteCheck
from .shape_classes import Strides
from .watching.guards import Guards


class Placement(NamedTuple):
    bound: dict[Buffer, torch.Tensor]
    contents: dict[Buffer, bytes]
    """The bytes of the baked constants."""


def place_constants(
    tables: Mapping[Buffer, Table],
    guards: Guards,
    target: Target,
    device: torch.device,
    previous: Placement | None,
) -> Placement:
    """Decides which constants are bound and which baked, and adds the guards that baked ones need."""
    placement, room = Placement({}, {}), MOST_CONSTANT_BYTES
    for buffer, table in tables.items():
        tensor, is_outside = table.tensor, table.is_outside
        is_at_hand = tensor.device == device
        if tensor.is_cpu:
            binds = is_outside and target.reads_host_memory
        else:
            binds = is_outside or not guards.are_complete
        binds |= tensor.nbytes > room or (is_at_hand and not guards.are_complete)
        contents = b"" if binds else contents_of(tensor)
        if previous is not None and is_at_hand and tensor.is_cpu:
            # A constant that has changed once will again, and each new module takes a compilation.
            binds |= buffer in previous.bound or previous.contents.get(buffer, contents) != contents
        if binds:
            placement.bound[buffer] = tensor
        else:
            placement.contents[buffer], room = contents, room - len(contents)
            if is_outside:
                guards.keep_elements(tensor)
    return placement


def baked(
    program: Program, returned: Returned, contents: Mapping[Buffer, bytes], bound: Strides
) -> tuple[Program, Returned]:
    """The trace with `contents` baked into its constants. `bound` has the strides of the other ones."""
    buffers = {buffer: buffer._replace(contents=data) for buffer, data in contents.items()}
    constants = tuple(buffers.get(buffer, buffer) for buffer in returned.constants)
    returned = replace(returned, constants=constants, bound=tuple(bound.items()))
    if not buffers:
        return program, returned
    copies: dict[Op, Op] = {}

    def current(ops: Iterable[Op]) -> tuple[Op, ...]:
        return tuple(copies.get(op, op) for op in ops)

    def copied(block: Block) -> Block:
        for op in block.ops:
            changes: dict[str, object] = {k: copied(x) for k, x in vars(op).items() if isinstance(x, Block)}
            if op.reads in buffers:
                changes["buffer"] = buffers[op.reads]
            if op not in block.arguments:
                copies[op] = op.replace(operands=current(op.operands), **changes)
        return replace(block, ops=current(block.ops), yields=current(block.yields))

    return Program(program.name, copied(program.body)), returned


def copy_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy with the same strides, which the code may be compiled for."""
    flat = tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))
    return flat.to(device, copy=True).as_strided(tensor.shape, tensor.stride())


class Binder:
    """Adds the bound constants to the tensors of each call."""

    def __init__(self, bound: Mapping[Buffer, torch.Tensor], target: Target, device: torch.device) -> None:
        alignment, self._device = ALIGNMENT if target.aligns_vectors else 1, device
        self._constants = []
        for buffer, x in bound.items():
            is_aligned = not (x.data_ptr() % alignment or x.untyped_storage().data_ptr() % alignment)
            is_usable = is_aligned and x.device == device and not x.is_neg()
            self._constants.append((buffer.name, x, byte_span(x), is_usable))

    def __call__(self, tensors: dict[str, torch.Tensor], writes: WriteCheck) -> None:
        for name, tensor, length, is_usable in self._constants:
            # A constant keeps its elements for the whole call, even if the kernel writes to its tensor.
            if is_usable and not (writes.written and writes.overwrites(tensors, tensor, length)):
                tensors[name] = tensor
            else:
                tensors[name] = copy_to(tensor, self._device)
