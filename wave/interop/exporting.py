"""Refuses to export a call that must see a write which the exported graph does not tie it to."""

from __future__ import annotations

import torch

from ..errors import WaveError
from ..torch_internals import fake_mode, version_counter
from .contract import Values
from .runnable import Changes, Runnable


def check_order(kernel: Runnable, values: Values) -> None:
    """Once a program is functionalized, its writes to buffers come last, after any kernel has read them."""
    mode = fake_mode()
    if mode is None:
        return
    converter = mode.fake_tensor_converter.meta_converter
    pairs = [(x, converter.tensor_memo.get(key)) for x, key in converter.describer.lookup_tensor.items()]
    # While a module is exported, its own attributes hold the fakes.
    written = [x for real, fake in pairs if _is_written(fake) for x in (real, fake)]
    constexprs = {name: values[name] for name in kernel._signature.constexprs}
    if written and kernel._may_read(Changes(set(), set(), written), constexprs):
        raise WaveError(
            f"kernel `{kernel._signature.name}` may read from outside what this model has just written",
            "To export the model, pass that to the kernel as an argument.",
        )


def _is_written(fake: torch.Tensor | None) -> bool:
    return fake is not None and not fake.is_inference() and version_counter(fake) > 0
