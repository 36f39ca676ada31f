"""Atomic instructions. Lanes that meet at one address take turns."""

from __future__ import annotations

from functools import partial

import numpy as np

from .batch import Batch
from .fault import unknown
from .ir import Instruction, Type
from .memory import Change
from .meter import Access
from .values import Array, Operation

_FUNCTIONS: dict[str, np.ufunc] = {
    **dict.fromkeys(("add", "fadd"), np.add),
    **dict.fromkeys(("max", "umax"), np.maximum),
    **dict.fromkeys(("min", "umin"), np.minimum),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "xchg": np.frompyfunc(lambda _, new: new, 2, 1),
}


def operation(instruction: Instruction) -> Operation | None:
    """How to run `instruction` on a batch and its operands, or None if it is no atomic."""
    type, name = instruction.type, instruction.predicate
    match instruction.opcode:
        case "load atomic":
            return partial(_by_every_lane, type, np.take)
        case "atomicrmw":
            if name not in _FUNCTIONS or type.length > 1 or type.kind == "bfloat":
                raise unknown(f"this form of `atomicrmw {name}`")
            return partial(_by_every_lane, type, partial(_accumulate, name))
        case "cmpxchg":
            return partial(_compare_and_swap, type)
    return None


def _by_every_lane(type: Type, change: Change, batch: Batch, pointers: Array, *operands: Array) -> Array:
    """Applies `change` once for each active lane, even where all lanes have the same operands."""
    everyone = np.broadcast_to(batch.active, (1, len(batch.groups), batch.threads))
    found = batch.memory.update(pointers, operands, type, everyone, change)
    batch.count(Access("atomics", pointers, type.size, batch.active))
    return found


def _compare_and_swap(
    type: Type, batch: Batch, pointers: Array, expected: Array, new: Array
) -> tuple[Array, Array]:
    found = _by_every_lane(type, _swap, batch, pointers, expected, new)
    return found, found == expected


def _accumulate(name: str, data: Array, indices: Array, values: Array) -> Array:
    """Runs an `atomicrmw`, looping over the addresses or over the turns at one, whichever are fewer."""
    function, dtype = _FUNCTIONS[name], data.dtype
    if name in ("max", "min"):
        data, values = (x.view(f"i{x.itemsize}") for x in (data, values))
    found, order = np.empty_like(values), np.argsort(indices, kind="stable")
    places, starts, counts = np.unique(indices[order], return_index=True, return_counts=True)
    if len(places) < counts.max():
        for place, lanes in zip(places, np.split(order, starts[1:])):
            history = np.concatenate([data[place, None], values[lanes]])
            history = function.accumulate(history, dtype=object if name == "xchg" else history.dtype)
            found[lanes], data[place] = history[:-1], history[-1]
    else:
        for turn in range(counts.max()):
            lanes = order[starts[counts > turn] + turn]
            found[lanes] = data[indices[lanes]]
            data[indices[lanes]] = function(found[lanes], values[lanes])
    return found.view(dtype)


def _swap(data: Array, indices: Array, expected: Array, new: Array) -> Array:
    """In each round, the lanes that expect something else fail, and the first of the others succeeds."""
    found, waiting = data[indices], np.arange(len(indices))
    while len(waiting := waiting[found[waiting] == expected[waiting]]):
        places, first = np.unique(indices[waiting], return_index=True)
        data[places] = new[waiting[first]]
        waiting = np.delete(waiting, first)
        found[waiting] = data[indices[waiting]]
    return found
