"""Makes it an error, never a zero, to differentiate through what has no backward."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import Location, WaveError
from ..torch_internals import base_of, is_recording, is_unwritable_view

_library = torch.library.Library("wave", "FRAGMENT")  # type: ignore[no-untyped-call]


def missing_gradient(
    grads: Sequence[Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    cause: str,
    way_out: str,
    location: Location | None = None,
) -> Tensor:
    """torch.compile traces a backward pass that may never run, so there the error waits in the graph."""
    if not is_recording() or any(hasattr(grad, "device_mesh") for grad in grads):
        raise WaveError(cause, way_out, location)
    zero: Tensor = torch.ops.wave.missing_gradient(grads, cause, way_out)
    return zero.to(dtype).expand(shape)


def _refuse(grads: Sequence[Tensor], cause: str, way_out: str) -> Tensor:
    """A compiled graph is given zeros for the results that the loss does not use."""
    if any(grad.ne(0).any() for grad in grads):
        raise WaveError(cause, way_out)
    return _zero(grads, cause, way_out)


def _zero(grads: Sequence[Tensor], cause: str, way_out: str) -> Tensor:
    return grads[0].new_zeros((), dtype=torch.float32)


_library.define(  # type: ignore[no-untyped-call]
    "missing_gradient(Tensor[] grads, str cause, str way_out) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],  # it reads the gradients on the host
)
_library.impl("missing_gradient", _refuse, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("wave::missing_gradient", _zero, lib=_library)


def check_overwritable(written: Mapping[str, Tensor]) -> None:
    """What autograd would refuse once it was too late."""
    way_out = "Call the kernel under torch.no_grad(), or pass a detached tensor."
    for name, x in written.items():
        if (base := base_of(x)).requires_grad and base.is_leaf:
            raise WaveError(f"`{name}` requires grad and is a leaf, so a kernel cannot write to it", way_out)
        if x.is_inference():
            raise WaveError(f"autograd does not allow a write to `{name}`, an inference tensor", way_out)
        if is_unwritable_view(x):
            raise WaveError(
                f"autograd does not allow a write to `{name}`: it is a view that was made without grad, "
                "by a custom function, or together with others as by `unbind`",
                way_out,
            )


def mark_overwritten(kernel: str, written: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> None:
    """Tells autograd that each written tensor depends on the `inputs`, in a way that it cannot follow."""
    for name, x in written.items():
        _Overwritten.apply(x, f"kernel `{kernel}` writes `{name}`", *inputs.values())  # type: ignore[no-untyped-call]


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, what: str, *inputs: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.what, ctx.types = what, [(x.shape, x.dtype) for x in (tensor, *inputs)]
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        cause = f"{ctx.what}, and no gradient flows through a write"
        way_out = "Return the value from the kernel, or detach the tensor."
        first, *others = (
            missing_gradient([grad], shape, dtype, cause, way_out) for shape, dtype in ctx.types
        )
        return first, None, *others
