"""Checks a call's arguments against the kernel's signature."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from ..elements import byte_span, strides_of
from ..errors import WaveError
from ..ir.core import Buffer
from ..ir.dtypes import NAMES, DType, Number, i1, limits
from ..ir.launch import ALIGNMENT
from ..ir.layout import Dim
from ..targets.detection import device_for
from ..tracing.memory import MemoryType
from ..tracing.session import Inputs, is_tracing
from ..tracing.signature import Signature
from ..tracing.size_rules import Sizes
from ..tracing.symbols import LEADING, with_leading
from .constexprs import constexpr_key
from .overlap import aliases
from .shape_classes import shape_class
from .watching.dependencies import locate_constants

_STAND_INS = {torch.SymInt: 0, torch.SymFloat: 0.5, torch.SymBool: False}


class Call(NamedTuple):
    """The arguments of one call. Its tensors are known to be good once its key has made a `CheckedCall`."""

    signature: Signature
    tensors: dict[str, torch.Tensor]
    scalars: dict[str, Number]
    constexprs: dict[str, Any]
    constexpr_keys: Hashable
    device: torch.device
    key: Hashable
    """Equal for two calls that differ only in their tensors' addresses and their scalars' values."""


def check_call(
    signature: Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any], target: str | None
) -> Call:
    """Sorts the arguments. Written for speed: plain loops, and no check that can wait for `CheckedCall`."""
    if is_tracing():
        raise WaveError(
            f"kernel `{signature.name}` is called inside another kernel",
            "Leave @wave.kernel off a helper: plain functions are traced as part of their caller.",
        )
    values = signature.bind(args, kwargs)
    tensors, scalars, constexprs, keys, views = {}, {}, {}, [], []
    first_at: dict[int, str] = {}
    for name in signature.memories:
        x = values[name]
        if x is None and name in signature.optional:
            continue
        try:
            storage, first_name = x.untyped_storage().data_ptr(), first_at.setdefault(x.data_ptr(), name)
            alignment = storage % ALIGNMENT, x.storage_offset() % ALIGNMENT
            views.append(
                (x.device, x.dtype, x.shape, x.stride(), alignment, x.is_neg(), storage > 0, name, first_name)
            )
        except (AttributeError, RuntimeError, TypeError):
            check_tensor(name, x)
            raise
        tensors[name] = x
    device = views[0][0] if views else device_for(target)
    for name, scalar in signature.scalars.items():
        is_unknown = getattr(values[name], "is_meta", False) and device.type == "meta"
        value = _stand_in(values[name]) if is_unknown else values[name]
        scalars[name] = checked_scalar(name, value, scalar.dtype)
    for name in signature.constexprs:
        constexprs[name] = values[name]
        keys.append(constexpr_key(name, values[name]))
    key = tuple(keys)
    return Call(signature, tensors, scalars, constexprs, key, device, (device, key, *views))


class CheckedCall:
    """A call that has passed every check, with the sizes of its dimensions and each tensor's buffer."""

    def __init__(self, call: Call) -> None:
        for name, tensor in call.tensors.items():
            check_tensor(name, tensor)
        self.signature = signature = call.signature
        self.tensors, self.scalars, self.constexprs = call.tensors, call.scalars, call.constexprs
        self.device, self.sizes = call.device, Sizes()
        self.leading, own_buffers = _buffers(signature, call.tensors)
        self.buffers: dict[str, Buffer] = {}
        self.strides: dict[Buffer, tuple[int, ...]] = {}
        self.misalignments: dict[Buffer, int] = {}
        same_as = aliases(signature, call.tensors)
        for name, tensor in call.tensors.items():
            buffer = self.buffers[name] = own_buffers[same_as[name]]
            for dim, size in zip(buffer.dims, tensor.shape):
                self.sizes.give(dim, size, f"`{name}`")
            self.strides[buffer] = strides_of(tensor)
            if elements := int(tensor.storage_offset()) % (ALIGNMENT // tensor.element_size()):
                self.misalignments[buffer] = elements
        classes = shape_class(self.sizes, self.strides)
        self.version_key = tuple(self.buffers.items()), classes, call.constexpr_keys
        """Equal for calls that one version can serve, if it is dynamic enough."""

    def inputs(self, subs: Mapping[str, int]) -> Inputs:
        locate = partial(locate_constants, self.signature.function, self.constexprs)
        return Inputs(self.sizes, self.scalars, self.leading, subs, locate)


def check_types(signature: Signature, values: Mapping[str, Any]) -> tuple[tuple[Dim, ...], dict[str, Buffer]]:
    """Checks arguments that may lack data and sizes. Gives the dimensions of `...`, and the buffers."""
    tensors = {
        name: values[name]
        for name in signature.memories
        if values[name] is not None or name not in signature.optional
    }
    for name, tensor in tensors.items():
        _check_dense(name, tensor)
    for name, scalar in signature.scalars.items():
        checked_scalar(name, _stand_in(values[name]), scalar.dtype)
    return _buffers(signature, tensors)


def _stand_in(scalar: Any) -> Any:
    """A number of the same kind as a scalar whose value may not be known."""
    if isinstance(scalar, torch.Tensor) and not scalar.dim():
        return 0.5 if scalar.is_floating_point() else 0
    return _STAND_INS.get(type(scalar), scalar)


def _buffers(
    signature: Signature, tensors: Mapping[str, torch.Tensor]
) -> tuple[tuple[Dim, ...], dict[str, Buffer]]:
    _check_devices(tensors)
    leading, buffers = _leading_dims(signature, tensors), {}
    for name, tensor in tensors.items():
        type = signature.memories[name]
        buffers[name] = Buffer(name, with_leading(type.dims, leading), tensor.dtype)
        _check_type(name, tensor, type, len(buffers[name].dims))
    return leading, buffers


def _leading_dims(signature: Signature, tensors: Mapping[str, torch.Tensor]) -> tuple[Dim, ...]:
    """The dimensions that `...` stands for. The first argument that has it decides how many there are."""
    for name, tensor in tensors.items():
        dims = signature.memories[name].dims
        if LEADING in dims:
            return tuple(f"{LEADING}{i}" for i in range(tensor.dim() - len(dims) + 1))
    return ()


def _check_dense(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise WaveError(
            f"`{name}` must be a tensor or an array, not {type(value).__name__}",
            "Pass a tensor, or give the parameter a default of None to make it optional."
            if value is None
            else "Pass a tensor; torch.tensor makes one of a list.",
        )
    if value.layout != torch.strided or value.is_nested:
        raise WaveError(f"`{name}` is not a dense tensor", "Convert it with .to_dense().")


def check_tensor(name: str, value: Any) -> None:
    _check_dense(name, value)
    if value.is_neg():
        raise WaveError(f"`{name}` is a lazily negated view", f"Pass {name}.resolve_neg().")
    # Compiled code trusts the address, so a tensor that only pretends to have elements must stop here.
    try:
        has_memory = value.untyped_storage().data_ptr() or value.is_meta or not value.numel()
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise WaveError(
            f"`{name}` has no memory of its own to pass",
            "Pass a plain torch.Tensor. In place of torch.vmap, give the kernel a `...`.",
        )
    check_storage_holds(name, value, byte_span(value))


def check_not_on_vulkan(call: CheckedCall, what: str) -> None:
    if call.device.type == "vulkan":
        raise WaveError(f"{what} cannot take tensors that are on the Vulkan device", "Pass their .cpu().")


def check_storage_holds(name: str, tensor: torch.Tensor, span: int) -> None:
    """A storage can be resized under its views, between one call and the next."""
    needed = tensor.storage_offset() * tensor.itemsize + span
    if needed > tensor.untyped_storage().nbytes() and span and not tensor.is_meta:
        raise WaveError(
            f"`{name}` needs {needed:,} bytes of its storage, "
            f"which has been shrunk to {tensor.untyped_storage().nbytes():,}",
            "Resize the storage to hold it again, or pass a view that fits.",
        )


def checked_scalar(name: str, value: Any, dtype: DType) -> Number:
    if type(value) is float and dtype.is_floating_point:
        return value
    if getattr(value, "ndim", None) == 0:  # a scalar of PyTorch's or NumPy's
        if getattr(value, "is_meta", False):
            raise WaveError(f"`{name}` is a meta tensor, which has no value", "Pass a number.")
        value = value.item()
    if dtype.is_floating_point and isinstance(value, float | int | numbers.Real):
        with suppress(OverflowError):
            return float(value)
        raise WaveError(f"`{name}` is too large for a float", "Pass a smaller number, or math.inf.")
    least, greatest = limits(dtype)
    if not isinstance(value, int | numbers.Integral) or not least <= int(value) <= greatest:
        wanted = "a number" if dtype.is_floating_point else f"an integer from {int(least)} to {int(greatest)}"
        if isinstance(value, float):
            wanted = f"int({name}), or annotate it `float`"
        shown = repr(value) if isinstance(value, numbers.Number) else f"a {type(value).__name__}"
        raise WaveError(f"`{name}` is a scalar of type {NAMES[dtype]}, but got {shown}", f"Pass {wanted}.")
    return bool(value) if dtype == i1 else int(value)


def _check_type(name: str, tensor: torch.Tensor, type: MemoryType, rank: int) -> None:
    if tensor.dim() != rank:
        raise WaveError(
            f"`{name}` is Memory[{', '.join(type.dims)}], of rank {rank}{' here' * (LEADING in type.dims)}, "
            f"but got a tensor of shape {list(tensor.shape)}",
            "The first argument with `...` decides how many axes that is. Reshape one of them."
            if LEADING in type.dims and tensor.dim() >= len(type.dims) - 1
            else "Reshape the tensor, or change the annotation.",
        )
    if type.dtype not in (None, tensor.dtype):
        raise WaveError(
            f"`{name}` is declared {NAMES[type.dtype]} but got a tensor of {tensor.dtype}",
            f"Convert it with .to({type.dtype}), or leave the dtype out of the annotation.",
        )
    if tensor.dtype not in NAMES:
        raise WaveError(
            f"`{name}` has dtype {tensor.dtype}, which Wave lacks", f"Use one of {', '.join(NAMES.values())}."
        )


def _check_devices(tensors: Mapping[str, torch.Tensor]) -> None:
    device = next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise WaveError(
                f"`{next(iter(tensors))}` is on device {device} but `{name}` is on {tensor.device}",
                "Move them to one device, with wave.to_vulkan(tensor) or .cpu()."
                if "vulkan" in (tensor.device.type, device.type)
                else "Move them to one device with .to(device).",
            )
