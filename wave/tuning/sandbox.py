"""Runs candidates on copies of what a kernel writes, and compares what they leave."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from ..ir.dtypes import f64


class Sandbox:
    def __init__(self, tensors: Mapping[str, torch.Tensor], written: Collection[str]) -> None:
        """Whole storages are copied, so that strides, alignment and what shares memory stay as they are."""
        self._originals = {name: tensors[name].detach() for name in written}
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in self._originals.values()}
        copies = {address: storage.clone() for address, storage in storages.items()}  # type: ignore[no-untyped-call]

        def moved(x: torch.Tensor) -> torch.Tensor:
            copy = copies.get(x.untyped_storage().data_ptr())
            empty = torch.empty(0, dtype=x.dtype, device=x.device)
            return x if copy is None else empty.set_(copy, x.storage_offset(), x.shape, x.stride())

        self.tensors = {name: moved(x) for name, x in tensors.items()}
        self._expected: list[torch.Tensor] | None = None

    def is_right(self, call: Callable[[], Any]) -> bool:
        """The first call sets what is right."""
        for name, original in self._originals.items():
            self.tensors[name].copy_(original)
        returned = call()
        results: Sequence[torch.Tensor] = (
            returned if isinstance(returned, tuple) else () if returned is None else (returned,)
        )
        outputs = [*results, *(self.tensors[name] for name in self._originals)]
        if self._expected is None:
            self._expected = [x.clone() for x in outputs]
        return all(map(_agree, outputs, self._expected))


def _agree(got: torch.Tensor, want: torch.Tensor) -> bool:
    """A schedule changes the order of sums, whose errors follow the large elements and not each one's own."""
    if not want.is_floating_point() or not want.numel():
        return torch.equal(got, want)
    tolerance = max(4 * torch.finfo(want.dtype).eps, 1e-11 if want.dtype == f64 else 1e-4)
    got, want = (x if x.dtype == f64 else x.float() for x in (got, want))
    typical = want.nan_to_num(0, 0, 0).abs().mean().item()
    return torch.allclose(got, want, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
