"""Records a call for autograd, and runs its kernel's backwards, attached or derived."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..errors import WaveError
from ..ir.layout import Dim
from ..jit.runner import listed
from ..torch_internals import forward_ad_level, is_zero_tensor
from .contract import Contract, Values
from .derived import DerivedCall
from .missing_gradients import check_overwritable, mark_overwritten, missing_gradient
from .operator import Backward, Operator

_NEEDED = "needed"
_DERIVED = "derived: "
"""Begins the names of what is kept for a derived backward."""
_OF_RESULTS = re.compile(r"(grad|result)\d*")


def attach_backward(kernel: Operator, function: Any, operator: Operator | None, of: Sequence[object]) -> None:
    """`operator` is the function's, if it is a kernel."""
    signature = kernel.signature
    if not callable(function):
        raise WaveError(f"a backward cannot be a {type(function).__name__}", "Pass a kernel or a function.")
    tensors = [*signature.memories, *signature.scalars]
    for name in of:
        if name not in tensors or of.count(name) > 1:
            raise WaveError(
                f"kernel `{signature.name}` has no gradient of {name!r} to give, or it is named twice",
                f"Name some of {', '.join(map(repr, tensors))}, once each.",
            )
    own = operator.signature.python if operator else inspect.signature(function)
    parameters = []
    for name, parameter in own.parameters.items():
        is_special = name == _NEEDED or bool(_OF_RESULTS.fullmatch(name))
        by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if is_special and name in signature.names:
            raise WaveError(
                f"`{name}` means one thing to kernel `{signature.name}`, and another to a backward",
                "Rename the kernel's parameter.",
            )
        if by_name and (is_special or name in signature.names):
            parameters.append(name)
        elif parameter.default is parameter.empty:
            raise WaveError(
                f"kernel `{signature.name}` has nothing to give its backward's parameter `{name}`",
                f"A backward takes, by name, any of {', '.join(signature.names)}, grad, result and needed. "
                "With several results, they are grad0, result0 and so on.",
            )
    backward = Backward(function, operator, tuple(parameters), tuple(map(str, of or signature.memories)))
    kernel.backwards.update(dict.fromkeys(backward.of, backward))


def differentiably(
    kernel: Operator, values: Values, run: Callable[[Operator], Any], arrays: Collection[str] = ()
) -> Any:
    """`run` makes the call, of this kernel or of one that saves more for its backward.

    `arrays` names the tensors that view another library's arrays.
    """
    if forward_ad_level() >= 0 and any(map(_has_tangent, values.values())):
        raise WaveError(
            f"kernel `{kernel.signature.name}` has no forward-mode derivative",
            "Use reverse mode: .backward().",
        )
    inputs = {name: x for name, x in values.items() if isinstance(x, Tensor) and x.requires_grad}
    if not inputs or not torch.is_grad_enabled():
        return run(kernel)
    contract = kernel.contract(values)
    written = contract.returned.written
    floats = {name: values[name] for name in sorted(written) if values[name].is_floating_point()}
    check_overwritable(floats)
    names = tuple(name for name in inputs if name not in written or _reaches_results(name, kernel, contract))
    wanted = tuple(name for name in names if name not in kernel.backwards and name not in written)
    derived = (
        DerivedCall(kernel, contract, wanted)
        if wanted and contract.returned.buffers and contract.traced
        else None
    )
    with torch.no_grad():  # first, so that a refused call leaves no mark
        returned, saved = derived.run(values, run) if derived else (run(kernel), {})
    if floats.keys() & inputs or (
        floats and contract.may_flow((*inputs,), tuple(contract.buffers[name] for name in floats))
    ):
        mark_overwritten(kernel.signature.name, floats, inputs)
    if not names or not contract.returned.buffers:
        return returned
    call = _Call(kernel, values, contract, returned, names, arrays, derived, saved)
    return _Recorded.apply(call, *map(inputs.get, names))  # type: ignore[no-untyped-call]


def _reaches_results(name: str, kernel: Operator, contract: Contract) -> bool:
    """A running mean that the kernel only updates is no input to autograd, whatever its history."""
    return name in contract.read and (
        name in kernel.backwards or contract.may_flow((name,), (*contract.returned.buffers,))
    )


def _plain(grad: Tensor | None) -> Tensor | None:
    """Autograd may give a gradient that is sparse, lazily negated, or zeros without memory."""
    if grad is None:
        return None
    if is_zero_tensor(grad):
        return torch.zeros_like(grad)
    return grad.to_dense() if grad.layout != torch.strided else grad.resolve_neg() if grad.is_neg() else grad


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None  # type: ignore[no-untyped-call]


class _Call(NamedTuple):
    kernel: Operator
    values: Values
    contract: Contract
    returned: Any
    inputs: tuple[str, ...]
    """The arguments that require grad."""
    arrays: Collection[str]
    derived: DerivedCall | None
    saved: Values
    """What the derived backward takes."""


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> Any:
        returned = call.returned
        results, as_tuple = listed(returned), call.contract.returned.as_tuple
        suffixes = [str(i) if as_tuple else "" for i in range(len(results))]
        known = {**call.values, **{f"result{suffix}": x for suffix, x in zip(suffixes, results)}}
        ctx.step = step = _Step(call, suffixes, results)
        kept = {name: known[name] for b in step.backwards for name in b.parameters if name in known}
        # No version counter would tell that an array has changed before the backward pass.
        kept |= {_DERIVED + name: x for name, x in call.saved.items()}
        kept |= {name: x.clone() for name, x in kept.items() if name.removeprefix(_DERIVED) in call.arrays}
        ctx.saved_names = [name for name, x in kept.items() if isinstance(x, Tensor)]
        ctx.save_for_backward(*[kept.pop(name) for name in ctx.saved_names])
        ctx.others = kept
        ctx.set_materialize_grads(False)
        return returned

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        known = {**ctx.others, **dict(zip(ctx.saved_names, ctx.saved_tensors))}
        return None, *ctx.step.gradients([*map(_plain, grads)], known)


class _Step:
    """One call's part in the backward pass. It keeps no tensor."""

    def __init__(self, call: _Call, suffixes: Sequence[str], results: Sequence[Tensor]) -> None:
        attached, values, contract = call.kernel.backwards, call.values, call.contract
        self.name, self.inputs, self.buffers = call.kernel.signature.name, call.inputs, contract.buffers
        self.derived, self.written = call.derived, contract.returned.written
        self.attached = {name: attached.get(name) for name in call.inputs}
        self.backwards = [*{id(b): b for b in self.attached.values() if b is not None}.values()]
        self.grads = {f"grad{suffix}": (x.shape, x.dtype) for suffix, x in zip(suffixes, results)}
        self.differentiable = {
            name: (x.shape, x.dtype)
            for name, x in values.items()
            if isinstance(x, Tensor) and x.is_floating_point()
            if name in contract.read or name not in contract.returned.written
        }

    def gradients(self, grads: Sequence[Tensor | None], known: dict[str, Any]) -> list[Tensor | None]:
        given = {name: grad for name, grad in zip(self.grads, grads) if grad is not None}
        if not given:
            return [None] * len(self.inputs)
        found: dict[str, Any] = {}
        if self.derived:
            saved = {name.removeprefix(_DERIVED): x for name, x in known.items() if name.startswith(_DERIVED)}
            found = self.derived.gradients(grads, saved)
        for name in self.inputs:
            if self.attached[name] is None and name not in found:
                cause, way_out = self._why_missing(name)
                found[name] = missing_gradient([*given.values()], *self.differentiable[name], cause, way_out)
        for backward in self.backwards:
            needed = frozenset(name for name in self.inputs if self.attached[name] is backward)
            found |= self._run(backward, given, known | {_NEEDED: needed})
        return [found[name] for name in self.inputs]

    def _why_missing(self, name: str) -> tuple[str, str]:
        way_out = f"Attach one with {self.name}.register_backward, or pass {name}.detach()."
        if name in self.written:
            return f"kernel `{self.name}` writes `{name}`, and no gradient flows through a write", way_out
        return f"kernel `{self.name}` has no backward for `{name}`, and no trace to derive one from", way_out

    def _run(self, backward: Backward, given: dict[str, Tensor], known: dict[str, Any]) -> dict[str, Tensor]:
        arguments, any_grad = {}, next(iter(given.values()))
        for name in backward.parameters:
            if name in self.grads:
                shape, dtype = self.grads[name]
                arguments[name] = given[name] if name in given else any_grad.new_zeros(shape, dtype=dtype)
            elif name in known:
                arguments[name] = known[name]
            else:
                raise WaveError(
                    f"the backward of kernel `{self.name}` takes `{name}`, which this call does not have",
                    f"Its results' gradients are {', '.join(self.grads)}, and the results are named alike.",
                )
        returned = listed(backward.function(**arguments))
        of = backward.of
        if len(returned) != len(of):
            of = tuple(name for name in of if name in self.differentiable)
        if len(returned) != len(of):
            raise WaveError(
                f"the backward of kernel `{self.name}` returns {len(returned)} values, "
                f"for the gradients of {', '.join(of)}",
                'Return one for each, or name those that it gives: register_backward(backward, "x").',
            )
        dims: list[Any] = [None] * len(of)
        if kernel := backward.operator:
            contract = kernel.contract(kernel.signature.bind((), arguments))
            dims = [buffer.dims for buffer in contract.returned.buffers]
        found = {
            name: self._fitted(name, *x) for name, *x in zip(of, returned, dims) if name in known[_NEEDED]
        }
        if ignored := [name for name in given if name not in backward.parameters]:
            cause = f"the backward of kernel `{self.name}` does not take {ignored[0]}, which has a gradient"
            way_out = f"Give it a parameter `{ignored[0]}`, or detach that result."
            lost = missing_gradient([given[name] for name in ignored], (), any_grad.dtype, cause, way_out)
            found = {name: x + lost for name, x in found.items()}
        return found

    def _fitted(self, name: str, gradient: Any, dims: Sequence[Dim] | None) -> Tensor:
        """A kernel's result is transposed and broadcast by the names of its dimensions."""
        shape, _ = self.differentiable[name]
        wanted = self.buffers[name].dims if name in self.buffers else ()
        if dims is not None and dims != wanted and set(dims) <= set(wanted):
            ordered = gradient.permute([dims.index(dim) for dim in wanted if dim in dims])
            sizes = [size if dim in dims else 1 for dim, size in zip(wanted, shape)]
            if [*ordered.shape] == [size for dim, size in zip(wanted, shape) if dim in dims]:
                gradient = ordered.view(sizes).expand(shape)
        if not isinstance(gradient, Tensor) or gradient.shape != shape:
            got = f"shape {list(gradient.shape)}" if isinstance(gradient, Tensor) else repr(gradient)
            raise WaveError(
                f"the backward of kernel `{self.name}` gives {got} for `{name}`, of shape {list(shape)}",
                "Return a tensor of each argument's shape, in the order of the arguments.",
            )
        return gradient
