"""The views of their arguments that the functions pass to kernels."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from .. import WaveError


def same(a: Sequence[int], b: Sequence[int]) -> bool:
    """`a == b`. Tuples compare their items before their lengths, tying a graph to unrelated sizes."""
    return len(a) == len(b) and a == b


def batch_shape(**shapes: Sequence[int]) -> Sequence[int]:
    """What the named arguments' leading dimensions broadcast to."""
    first, *others = shapes.values()
    for other in others:
        if not same(other, first):
            break
    else:
        return first
    try:
        return tuple(torch.broadcast_shapes(first, *others))  # type: ignore[no-untyped-call]
    except RuntimeError:
        listed = " and ".join(f"{list(shape)} of `{name}`" for name, shape in shapes.items())
        raise WaveError(
            f"the leading dimensions {listed} do not broadcast", "Make them equal, or 1 where they differ."
        ) from None


def expanded(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if same(tensor.shape, shape):
        return tensor
    # Dynamo never finds a fixed size `in` a tuple of symbolic ones.
    if tensor.dim() > len(shape) or any(a != b and a != 1 for a, b in zip(tensor.shape[::-1], shape[::-1])):
        raise WaveError(
            f"`{name}` has shape {list(tensor.shape)}", f"Pass a tensor that broadcasts to {list(shape)}."
        )
    return broadcast(tensor, shape)


def broadcast(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`Tensor.expand`, which a DTensor refuses along a dimension that is sharded."""
    if is_sharded(tensor):
        tensor = gathered(tensor, [dim for dim, size in enumerate(tensor.shape) if size == 1])
    return tensor.expand(shape)


def gathered(tensor: Tensor, dims: Collection[int] = ()) -> Tensor:
    """A DTensor that is whole along `dims` and no partial sum, and whose gradient is placed as it was."""
    if not is_sharded(tensor):
        return tensor
    from torch.distributed.tensor import Replicate  # slow to import

    sharded: Any = tensor
    moved = [x.is_partial() or getattr(x, "dim", None) in dims for x in sharded.placements]
    placements = [Replicate() if moves else x for x, moves in zip(sharded.placements, moved)]
    return sharded.redistribute(placements=placements)


def in_even_shards(tensor: Any, dim: int, parts: int) -> Any:
    """A DTensor is gathered along `dim` if its shards would not have equal numbers of its `parts`."""
    if parts == 1 or not is_sharded(tensor):
        return tensor
    dim += tensor.dim()
    sharding = zip(tensor.device_mesh.shape, tensor.placements)
    shards = prod(size for size, placement in sharding if getattr(placement, "dim", None) == dim)
    return gathered(tensor, [dim]) if parts % shards else tensor


def reshaped(tensor: Tensor, start: int, shape: Sequence[int]) -> Tensor:
    """Reshapes the dimensions from `start` on. A DTensor is gathered: uneven shards cannot be reshaped."""
    if not is_sharded(tensor):
        return tensor.reshape((*tensor.shape[:start], *shape))
    whole = gathered(tensor, range(start, tensor.dim())).reshape((*tensor.shape[:start], *shape))
    return gathered(whole, range(start, whole.dim()))


def viewed(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A view costs as much as a small kernel's work, so none is made that changes nothing."""
    if tensor.dim() == len(shape) and tensor.shape == shape:
        return tensor
    return tensor.view(*shape) if shape else tensor.view(())  # PyTorch is slow to parse a torch.Size


def folded(rank: int, *tensors: Any) -> list[Any]:
    """Views in which the first `rank` dimensions, which the tensors share, are as few as strides allow.

    One long dimension schedules better than several, and calls of any rank then share compiled versions.
    None stays None. A batch of one stays too: its calls are the short ones, where a view's cost shows.
    """
    if rank == 1 or (rank and is_sharded(tensors[0])) or (rank == 2 and tensors[0].shape[0] == 1):
        return list(tensors)
    strides = [tensor.stride() for tensor in tensors if tensor is not None]
    sizes: list[int] = []
    outer = 0
    for inner, size in enumerate(tensors[0].shape[:rank]):
        if size != 1:
            if sizes and all(stride[outer] == size * stride[inner] for stride in strides):
                sizes[-1] *= size
            else:
                sizes.append(size)
            outer = inner
    return [None if x is None else x.view(*(sizes or [1]), *x.shape[rank:]) for x in tensors]


def is_sharded(tensor: Tensor) -> bool:
    """Whether `tensor` is a DTensor. Those are not folded, since that would move a sharded one's data."""
    return type(tensor) is not Tensor and hasattr(tensor, "placements")


def around(dim: int, tensor: Tensor) -> tuple[Tensor, int]:
    """A view in which the dimensions on each side of `dim` are folded, and the place of `dim` in it."""
    after = tensor.dim() - 1 - dim
    (view,) = folded(dim, tensor if tensor.dim() else tensor[None])
    place = view.dim() - 1 - max(after, 0)
    if after > 1 and view.is_contiguous() and not is_sharded(view):
        view = view.flatten(place + 1)
    return view, place


def is_transposed(tensor: Tensor) -> bool:
    """Whether [..., heads, tokens, width] is stored as [..., tokens, heads, width], as in most models."""
    return tensor.dim() > 2 and tensor.shape[-2] > 1 and tensor.stride(-2) > tensor.stride(-3) > 0
