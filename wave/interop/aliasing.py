"""Keeps what a call's tensors share in memory the same inside a graph as outside it.

PyTorch takes an op to read all of its inputs before it writes any, but a kernel may read what it has just
written. So both of these would change a result:

- Functionalization hands the op copies of what it writes, which parts `k(y[0], y[0])`.
- Inductor drops a clone and writes in place, which joins `k(y.clone(), y)`.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..elements import in_memory, in_storage
from ..errors import WaveError
from ..jit.overlap import overlap_error
from ..torch_internals import base_of, fake_mode, local_shard, storage_id, without_functionalization


def with_views_joined(tensors: Mapping[str, Tensor], written: Collection[str]) -> dict[str, Tensor]:
    """Settles now what the graph would lose: the sharing of tensors that are no views of one base.

    Such tensors come from `detach()` or `view(dtype)`. Equal ones become one object; overlap is refused.
    """
    joined = dict(tensors)
    for a, b in itertools.product(sorted(written), tensors):
        if _share_storage(joined[a], joined[b]) and not have_one_base(joined[a], joined[b]):
            first, second = (in_storage(local_shard(joined[name])) for name in (a, b))
            if first == second:
                joined[b] = joined[a]
            elif first.overlaps(second):
                raise overlap_error(a, b)
    return joined


def have_one_base(a: Tensor, b: Tensor) -> bool:
    """If an op writes both, functionalization makes them views of one copy. A DTensor is copied by itself."""
    return a is b or (base_of(a) is base_of(b) and a.dtype == b.dtype and local_shard(a) is a)


def would_undo_each_other(written: Sequence[Tensor]) -> bool:
    """Functionalization writes each base's copy back whole, so of two in one storage only the last counts."""
    return any(
        _share_storage(*pair) and not have_one_base(*pair) for pair in itertools.combinations(written, 2)
    )


class Separation(NamedTuple):
    """The pairs of an op's operands, by place, that had different storages when its graph was made."""

    certain: Sequence[Sequence[int]] = ()
    """Pairs of a read and a written operand, of which the graph itself makes at least one."""

    assumed: Sequence[Sequence[int]] = ()
    """Pairs of the graph's inputs, which a later call may make views of one tensor. The second is written.

    Two more places follow: where the op also reads each, to see it as it was before it was copied.
    """

    def restore(self, tensors: list[Tensor], places: Mapping[str, int]) -> None:
        """Changes the operands of a call, so that they share what the graph's source code says."""
        for read, written in self.certain:
            if _share_storage(tensors[read], tensors[written]):
                tensors[read] = tensors[read].clone()
        for other, written, *originals in self.assumed:
            a, b = (tensors[place] for place in originals)
            if not _share_memory(a, b) or _share_memory(tensors[other], tensors[written]):
                continue
            names = {place: name for name, place in places.items()}
            if other not in names:  # it is an operand only to keep its place in the order
                continue
            if in_memory(a) != in_memory(b):
                if in_memory(a).overlaps(in_memory(b)):
                    raise overlap_error(names[written], names[other])
            elif other == originals[0]:
                tensors[other] = tensors[written]
            else:
                raise WaveError(
                    f"`{names[other]}` and `{names[written]}` are the same memory, "
                    "but this graph was made for a call in which they were not",
                    "Pass one tensor object for both, and compile or export the model for such a call.",
                )


def separation(read: Sequence[Tensor], written: Sequence[Tensor]) -> tuple[Separation, list[Tensor]]:
    """The operands' separation, and the written tensors that the op must also read, after `read`."""
    inputs, operands = _input_storages(), [*read, *written]
    if inputs is None or any(
        local_shard(x) is not x for x in written
    ):  # a DTensor is always written in a copy
        return Separation(), []
    are_inputs = [_storage(without_functionalization(x)) in inputs for x in operands]
    pairs = [
        (a, b)
        for b in range(len(read), len(operands))
        for a in range(b)
        if not _share_storage(operands[a], operands[b])
    ]
    assumed = [(a, b) for a, b in pairs if are_inputs[a] and are_inputs[b]]
    originals = list(written) if assumed else []

    def moved(place: int) -> int:
        return place if place < len(read) else place + len(originals)

    return Separation(
        [(a, moved(b)) for a, b in pairs if a < len(read) and (a, b) not in assumed],
        [(moved(a), moved(b), a, b) for a, b in assumed],
    ), originals


def _input_storages() -> set[int] | None:
    """The storages of the inputs of the graph that is being traced on fake tensors, if one is."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    mode: Any = get_proxy_mode()
    if mode is None or fake_mode() is None:
        return None
    nodes = (
        node for op in ("placeholder", "get_attr") for node in mode.tracer.graph.find_nodes(op=op, sort=False)
    )
    values = (node.meta.get("val") for node in nodes)
    return {_storage(x) for x in values if isinstance(x, Tensor) and x.layout == torch.strided}


def _storage(tensor: Tensor) -> int:
    return storage_id(local_shard(tensor))


def _share_storage(a: Tensor, b: Tensor) -> bool:
    return _storage(a) == _storage(b)


def _share_memory(a: Tensor, b: Tensor) -> bool:
    """Whether real tensors' storages overlap, as two do that borrow the memory of one array."""
    first, second = a.untyped_storage(), b.untyped_storage()
    return -first.nbytes() < first.data_ptr() - second.data_ptr() < second.nbytes()
