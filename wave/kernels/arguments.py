"""The checks of the functions' arguments."""

import numbers
from collections.abc import Collection, Sequence
from types import EllipsisType

import torch
from torch import Tensor

from .. import WaveError, bf16, f16, f32, f64, i8, i16, i32, i64, u8

FLOATS = (f32, f16, bf16, f64)
NUMBERS = (*FLOATS, i8, u8, i16, i32, i64)
INDICES = (i64, i32)
_INTEGERS, _REALS = (int, numbers.Integral, torch.SymInt), (float, numbers.Real, torch.SymFloat)


def check(
    name: str,
    tensor: object,
    dtypes: Collection[torch.dtype],
    shape: Sequence[int | str | EllipsisType] | None = None,
) -> None:
    """In `shape`, a name stands for any size, and a leading `...` for any number of dimensions."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        kind = "a sparse or nested one" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise WaveError(f"`{name}` must be a dense torch.Tensor, not {kind}", "Pass such a tensor.")
    if tensor.dtype not in dtypes:
        raise WaveError(f"`{name}` has dtype {tensor.dtype}", f"Convert it to {_either(dtypes)}.")
    if shape is None:
        return
    is_open = len(shape) > 0 and shape[0] is ...
    sizes = tensor.shape
    fits = len(sizes) >= len(shape) - 1 if is_open else len(sizes) == len(shape)
    for place in range(is_open - len(shape), 0):
        if fits and type(shape[place]) is not str and sizes[place] != shape[place]:
            fits = False
    if not fits:
        wanted = ", ".join("..." if size is ... else str(size) for size in shape)
        raise WaveError(f"`{name}` has shape {list(tensor.shape)}", f"Pass a tensor of shape [{wanted}].")


def check_optional(name: str, tensor: object, dtypes: Collection[torch.dtype], shape: Sequence[int]) -> None:
    if tensor is not None:
        check(name, tensor, dtypes, shape)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    for choice in choices:
        if isinstance(value, type(choice)) and value == choice:
            return
    raise WaveError(f"`{name}` cannot be {value!r}", f"Pass {_either(choices)}.")


def refuse(**arguments: object) -> None:
    """Raises unless each is None. These are arguments of PyTorch's that the library does not support."""
    for name, value in arguments.items():
        if value is not None:
            raise WaveError(f"`{name}` is not supported", "Leave it out, or call PyTorch's own function.")


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def integer(name: str, value: object, least: int, greatest: int = 2**63 - 1) -> int:
    if not isinstance(value, _INTEGERS) or not least <= int(value) <= greatest:
        span = f"at least {least}" if greatest == 2**63 - 1 else f"from {least} to {greatest}"
        raise WaveError(f"`{name}` cannot be {value!r}", f"Pass an integer that is {span}.")
    return int(value)


def real(name: str, value: object) -> float:
    if not isinstance(value, _REALS):
        raise WaveError(f"`{name}` cannot be {value!r}", "Pass a number.")
    return float(value)


def probability(name: str, value: object) -> float:
    if not 0 <= (number := real(name, value)) <= 1:
        raise WaveError(f"`{name}` cannot be {value!r}", "Pass a probability, from 0 to 1.")
    return number


def pair(name: str, value: object, least: int) -> tuple[int, int]:
    """A height and a width, from two integers or from one that stands for both."""
    values = value if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, 2):
        raise WaveError(f"`{name}` cannot be {value!r}", "Pass one integer or two.")
    return integer(name, values[0], least), integer(name, values[-1], least)


def axis(dim: object, tensor: Tensor) -> int:
    """As in PyTorch, a tensor of no dimensions counts as having one."""
    rank = tensor.dim() or 1
    return integer("dim", dim, -rank, rank - 1) % rank


def _either(choices: Collection[object]) -> str:
    return " or ".join(dict.fromkeys(map(repr, choices)))
