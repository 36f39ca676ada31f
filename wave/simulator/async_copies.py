"""NVIDIA's `cp.async`, which copies from global to shared memory while its thread goes on."""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from .batch import Batch
from .fault import Fault
from .intrinsics import stem
from .ir import Instruction
from .meter import Access
from .values import Array, Operation, uniform

_COPY = re.compile(r"nvvm\.cp\.async\.(?:ca|cg)\.shared\.global\.(4|8|16)(?:\.s)?")


def operation(call: Instruction) -> Operation | None:
    """How to run `call` on a batch and its operands, or None if it is no part of `cp.async`."""
    name = stem(call.opcode)
    if copy := _COPY.fullmatch(name):
        return partial(_copy, int(copy[1]))
    match name:
        case "nvvm.cp.async.commit.group":
            return lambda batch: batch.memory.commit_copies(batch.active)
        case "nvvm.cp.async.wait.group":
            return lambda batch, left: batch.memory.await_copies(batch.active, left.item())
        case "nvvm.cp.async.wait.all":
            return _wait_for_all
    return None


def _copy(size: int, batch: Batch, targets: Array, sources: Array, lengths: Array | None = None) -> None:
    """Reads `lengths` bytes, and fills up with zeros."""
    lengths = uniform(size, np.uint32) if lengths is None else lengths
    if (batch.active & (lengths > size)).any():
        raise Fault(
            f"an asynchronous copy of {size} bytes is told to read more than that",
            "PTX leaves the outcome undefined. Please report this kernel.",
        )
    data = batch.memory.load_leading(sources, size, lengths, size, batch.active)
    batch.memory.start_copy(targets, data, batch.active)
    batch.count(Access("loads", sources, size, batch.active, lengths=lengths))
    batch.count(Access("stores", targets, size, batch.active))


def _wait_for_all(batch: Batch) -> None:
    batch.memory.commit_copies(batch.active)
    batch.memory.await_copies(batch.active, 0)
