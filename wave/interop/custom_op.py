"""The ops `wave::call_*`, which stand for any kernel in PyTorch's dispatcher and graphs.

There is one for each number of results, with and without writes: PyTorch can neither functionalise
nor shard an op that returns a list. One without writes works on copies of `written`, and returns them last.

A GPU's launch takes its scalars by value, so a CUDA graph would keep the value that a tensor held when it was
captured. A call with such a scalar goes through `wave::call_uncaptured_*`, which Inductor leaves out.
So does a kernel whose function reads data from outside, since a CUDA graph would not check that again.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..jit.runner import listed
from ..torch_internals import (
    DispatchKey,
    DispatchKeySet,
    add_batch_dim,
    forward_ad_level,
    is_recording,
    redispatch_below_autograd,
    remove_batch_dim,
)
from .aliasing import would_undo_each_other
from .contract import Values
from .gradients import differentiably
from .operator import Operator
from .site import Operands, as_operands, site_of

_READY_RESULTS = 4
"""Ops with up to this many results exist from the start, so that `torch.export.load` finds them."""

_BATCH_LEVELS = range(63, 0, -1)
"""The levels that PyTorch can give nested batches, the innermost first."""

_PLAIN_KEYS = {
    (DispatchKeySet(device) | DispatchKeySet(autograd)).raw_repr()
    for device, autograd in [
        (DispatchKey.CPU, DispatchKey.AutogradCPU),
        (DispatchKey.CUDA, DispatchKey.AutogradCUDA),
    ]
}

_library = torch.library.Library("wave", "FRAGMENT")  # type: ignore[no-untyped-call]
_ops: dict[tuple[int, bool, bool], Any] = {}
_defining = threading.Lock()


def call_as_op(kernel: Operator, values: Values, outside: Sequence[torch.Tensor] = ()) -> Any:
    contract = kernel.contract(values)
    operands, returned = as_operands(kernel, values, contract, outside), contract.returned
    if is_recording():  # a graph drops a call whose results go unused
        returned.check_silent("put in a graph")
    is_uncaptured = any(x.is_cuda for x in (*operands.read, *operands.written)) and (
        contract.reads_data
        or any(isinstance(values[name], torch.Tensor | torch.SymFloat) for name in kernel.signature.scalars)
    )
    count, written = len(returned.buffers), operands.written
    if would_undo_each_other(written):
        outputs = listed(op_for(count + len(written), False, is_uncaptured)(*operands))
        with torch.no_grad():
            for tensor, copy in zip(written, outputs[count:]):
                tensor.copy_(copy)
        results = _as_returned(outputs[:count])
    else:
        results = op_for(count, bool(written), is_uncaptured)(*operands)
    return (*listed(results),) if returned.as_tuple else results


def op_for(results: int, writes: bool, is_uncaptured: bool = False) -> Any:
    key = results, writes, is_uncaptured
    with _defining:
        if key not in _ops:
            _ops[key] = _define(*key)
    return _ops[key]


def _define(results: int, writes: bool, is_uncaptured: bool) -> Any:
    # As overloads of one name, they would abort Python at exit.
    name = f"call{'_uncaptured' * is_uncaptured}{'_writing' * writes}_{results}"
    _library.define(  # type: ignore[no-untyped-call]
        f"{name}(Tensor[] read, Tensor{'(a!)' * writes}[] written, float[] floats, int format, str site, "
        f"SymInt[] integers) -> ({', '.join(['Tensor'] * results)})",
        tags=[torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * is_uncaptured],
    )
    op = getattr(torch.ops.wave, name).default
    _library.impl(name, partial(_run, writes), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    _library.impl(name, partial(_record, op, writes), "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
    if results and not writes:
        _library.impl(name, partial(_run_for_each, op), "Batched")  # type: ignore[no-untyped-call]
    torch.library.register_fake(op, partial(_pretend, writes), lib=_library)
    return op


def _run(writes: bool, *arguments: Any) -> Any:
    operands = Operands(*arguments)
    copies = [] if writes else [x.clone() for x in operands.written]
    site = site_of(operands.format, operands.site)
    return _as_returned(listed(site.run(operands._replace(written=copies) if copies else operands)) + copies)


def _pretend(writes: bool, *arguments: Any) -> Any:
    operands = Operands(*arguments)
    copies = [] if writes else [torch.empty_like(x) for x in operands.written]
    site = site_of(operands.format, operands.site)
    values = site.values(operands)
    return _as_returned(site.contract(values).blank_results(values) + copies)


def _record(op: Any, writes: bool, keys: Any, *arguments: Any) -> Any:
    # A compiled graph's calls are of this kind, and a second dispatch would add half to their cost.
    if keys.raw_repr() in _PLAIN_KEYS and not torch.is_grad_enabled() and forward_ad_level() < 0:
        return _run(writes, *arguments)
    operands = Operands(*arguments)
    site = site_of(operands.format, operands.site)
    values = site.values(operands)

    def below_autograd(kernel: Operator) -> Any:
        if kernel is not site.kernel:
            return call_as_op(kernel, values, operands.read)
        if writes:
            torch.autograd.graph.increment_version(operands.written)
        return redispatch_below_autograd(op, keys, *arguments)

    return differentiably(site.kernel, values, below_autograd)


def _run_for_each(op: Any, read: list[torch.Tensor], *rest: Any) -> Any:
    """The op in a graph's backward pass under `is_grads_batched=True`: one call for each gradient."""
    # A tensor that lacks a level is expanded to the size that is given.
    sizes = ((level, len(remove_batch_dim(x, level, 0, 0))) for level in _BATCH_LEVELS for x in read)
    level, size = next(found for found in sizes if found[1])
    stacks = [remove_batch_dim(x, level, size, 0) for x in read]
    calls = [listed(op([stack[i] for stack in stacks], *rest)) for i in range(size)]
    return _as_returned([add_batch_dim(torch.stack(parts), 0, level) for parts in zip(*calls)])


def _as_returned(results: Sequence[torch.Tensor]) -> Any:
    return None if not results else results[0] if len(results) == 1 else tuple(results)


for _key in itertools.product(range(_READY_RESULTS + 1), (False, True), (False, True)):
    op_for(*_key)
