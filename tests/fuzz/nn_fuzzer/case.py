"""Runs a script with and without `accelerate()`, and compares all that a user could see.

Two correct runs differ by rounding, which a program may magnify without bound. So PyTorch also runs it in
f64, and with a little noise on each input and result. How far that moves a value sets the value's tolerance.
"""

import math
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import Unsupported
from torch._functorch import config as aot_config
from torch.autograd import forward_ad, grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from wave_dsl import kernels

from .inputs import Maker

_NOISY_RUNS = 3
_SLACK = 8
"""How many times as far as the noise does, `accelerate()` may move a value."""


def hooked(x):
    x = x.clone()
    if x.requires_grad:
        x.register_hook(lambda grad: grad if grad is None else grad * 2)
    return x


NAMES = {"torch": torch, "nn": nn, "F": F, "hooked": hooked}


@contextmanager
def _changed(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


class _DoubledLinears(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {}) * 2 if func is F.linear else func(*args, **kwargs or {})


def _halved(x):
    """Not indices: PyTorch's backward passes trust those, and would write out of bounds."""
    return x.detach() / 2 if x.is_floating_point() else x


SETTINGS = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "math attention": partial(sdpa_kernel, SDPBackend.MATH),
    "flash attention": partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION),
    "deterministic": partial(
        _changed, torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
    "less precision": partial(
        _changed,
        partial(getattr, torch.backends, "fp32_precision"),
        partial(setattr, torch.backends, "fp32_precision"),
        "tf32",
    ),
    "lossy saving": partial(torch.autograd.graph.saved_tensors_hooks, _halved, lambda x: x),
    "another mode": _DoubledLinears,
}


def _compiled(forward, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(forward, backend=backend, fullgraph=True, **options)


def _with_tangents(forward):
    def run(*inputs):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x, _like(x)) if _is_float(x) else x for x in inputs]
            return [part for y in forward(*duals) for part in forward_ad.unpack_dual(y) if part is not None]

    return run


WRAPPERS = {
    "checkpoint": lambda forward: partial(checkpoint, forward, use_reentrant=False),
    "compile": _compiled,
    "compile for any size": partial(_compiled, dynamic=True),
    "forward mode": _with_tangents,
    "vmap": lambda forward: (
        lambda *inputs: torch.vmap(lambda z: [y * z for y in forward(*inputs)])(torch.ones(2))
    ),
}


def _is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def _like(x, *batch):
    generator = torch.Generator().manual_seed(x.numel())
    return torch.randn((*batch, *x.shape), generator=generator).to(x.device, x.dtype)


def _plain(results, leaves, **options):
    return grad(results, leaves, [*map(_like, results)], allow_unused=True, **options)


def _accumulated(results, leaves):
    loss = sum(y.float().sum() + y.sgn().float().sum() for y in results[-2:])
    loss.backward(retain_graph=True)
    torch.autograd.backward(loss)
    return [x.grad for x in leaves]


def _second_order(results, leaves):
    first = [x for x in _plain(results, leaves, create_graph=True) if x is not None and x.requires_grad]
    return [*first, *(_plain([*first, results[-1]], leaves) if first else ())]


def _batched(results, leaves):
    return grad(results[-1], leaves, _like(results[-1], 2), allow_unused=True, is_grads_batched=True)


def _mapped(results, leaves):
    def one(cotangent):
        return [x for x in grad(results[-1], leaves, cotangent, allow_unused=True) if x is not None]

    return torch.vmap(one)(_like(results[-1], 2))


GRADIENTS = {
    "plain": _plain,
    "of one leaf": lambda results, leaves: _plain(results[-1:], leaves[-1:]),
    "accumulated": _accumulated,
    "second order": _second_order,
    "batched": _batched,
    "vmap": _mapped,
}


BEYOND_INDUCTOR = ("second order", "batched", "vmap")
"""PyTorch's compiled backward passes do not allow these."""


class Outcome(NamedTuple):
    results: list
    gradients: list
    error: Exception | None


class Case:
    def __init__(self, script, device="cpu"):
        scope = dict(NAMES)
        exec(compile(script, "<generated>", "exec"), scope)
        self.inputs, self.forward, self.options = scope["inputs"], scope["forward"], scope["OPTIONS"]
        self.device = device

    def check(self):
        """Raises an AssertionError where `accelerate()` makes a difference. Gives its report."""
        reports = []

        @contextmanager
        def accelerated():
            with kernels.accelerate(force=True) as report:
                reports.append(report)
                yield

        want, got = self.run(nullcontext), self.run(accelerated)
        if isinstance(want.error, Unsupported) and not got.error:  # the block mends one of Dynamo's own gaps
            return reports[0]
        if _gist(got.error) != _gist(want.error):
            raise AssertionError(f"it raised {got.error!r}, and PyTorch {want.error!r}") from got.error
        unit = self._rounding_unit(want)
        noisy = [
            self.run(nullcontext, partial(_disturb, unit, torch.Generator().manual_seed(i)))
            for i in range(_NOISY_RUNS)
        ]
        # Nothing is wider than f64. There, plain attention shows how far PyTorch's fused one is off.
        precise = SETTINGS["math attention"] if unit == torch.finfo(torch.float64).eps else nullcontext
        noisy.append(self.run(precise, lambda x: x, in_f64=True))
        for kind in ("results", "gradients"):
            ours, theirs, *others = (getattr(outcome, kind) for outcome in (got, want, *noisy))
            assert len(ours) == len(theirs), f"there are {len(ours)} {kind}, not {len(theirs)}"
            for i, (a, b) in enumerate(zip(ours, theirs)):
                name = f"{kind}[{i}]"
                is_alike = _form(a, kind) == _form(b, kind) or self._is_inductors_form(a, kind, i)
                assert is_alike, f"{name} is {_form(a, kind)}, not {_form(b, kind)}"
                if b is not None:
                    disturbed = [x[i] for x in others if len(x) == len(theirs) and x[i] is not None]
                    _compare(name, a, b, disturbed, unit)
        return reports[0]

    def _is_inductors_form(self, x, kind, i):
        """A convolution's layout may go by the stride of an axis of size 1, which PyTorch can trace otherwise
        than it computes. Inductor then keeps to the trace, and the quicker back end used here does not."""
        if kind != "results" or not self.options.get("wrapper", "").startswith("compile"):
            return False
        return _form(x, kind) in (
            _form(y, kind) for y in self.run(nullcontext, backend="inductor").results[i : i + 1]
        )

    def run(self, block, disturb=None, in_f64=False, **compile_options):
        with warnings.catch_warnings(action="ignore"):
            inputs, options = self.inputs(Maker(self.device, in_f64)), self.options
        tensors = [x for y in inputs for x in (y.parameters() if isinstance(y, nn.Module) else [y])]
        wrapper = options.get("wrapper", "")
        if disturb:
            for x in tensors:
                disturb(x)
        # The noise is only for values, which these wrappers do not change.
        if disturb and wrapper.startswith(("compile", "checkpoint")):
            wrapper = ""
        forward = partial(self.forward, disturb if disturb and not wrapper else lambda x: x)
        forward = WRAPPERS[wrapper](forward, **compile_options) if wrapper else forward
        results, gradients = [], []
        torch.manual_seed(0)
        try:
            with ExitStack() as stack:
                stack.enter_context(warnings.catch_warnings(action="ignore"))
                stack.enter_context(SETTINGS.get(options.get("setting"), nullcontext)())
                # Whether a compiled graph could be retained would depend on what it happens to save.
                stack.enter_context(aot_config.patch(donated_buffer=False))
                stack.enter_context(block())
                narrow = getattr(torch, options.get("autocast", "bfloat16"))
                with torch.autocast(self.device, narrow, enabled="autocast" in options):
                    results = forward(*inputs)
                recorded = [y for y in results if y.requires_grad]
                leaves = [x for x in tensors if x.requires_grad]
                if "gradients" in options and recorded and leaves:
                    gradients = GRADIENTS[options["gradients"]](recorded, leaves)
        except Exception as error:
            return Outcome(results, gradients, error)
        return Outcome(results, gradients, None)

    def _rounding_unit(self, outcome):
        dtypes = [x.dtype for x in (*outcome.results, *outcome.gradients) if _is_float(x)]
        dtypes += [getattr(torch, self.options["autocast"])] if "autocast" in self.options else []
        return max([torch.finfo(dtype).eps for dtype in dtypes], default=0)


def _disturb(unit, generator, x):
    """Unseen by autograd, and on the gradient too."""
    if not _is_float(x) or 0 in x.stride() or x.is_inference() != torch.is_inference_mode_enabled():
        return x
    factors = 1 + 2 * unit * torch.randn(2, *x.shape, generator=generator, dtype=torch.float64).to(x.device)
    x.data.mul_(factors[0])
    if x.requires_grad:
        x.register_hook(lambda grad: grad if grad is None else grad * factors[1].to(grad.dtype))
    return x


def _gist(error):
    """The rest of a message may name a node of autograd's graph, or a node of Dynamo's."""
    return error and (type(error), str(error)[:50])


def _form(x, kind):
    if x is None:
        return None
    if kind == "gradients" or not x.numel():
        return x.dtype, tuple(x.shape), x.requires_grad
    strides = tuple(stride if size > 1 else None for size, stride in zip(x.shape, x.stride()))
    return x.dtype, tuple(x.shape), x.requires_grad, strides


def _compare(name, got, want, noisy, unit):
    if not want.is_floating_point():
        assert torch.equal(got, want), f"{name} is {got}, not {want}"
        return
    least = torch.finfo(want.dtype).tiny * torch.finfo(want.dtype).eps
    got, want, *noisy = (x.detach().double().flatten() for x in (got, want, *noisy))
    is_stable = torch.ones_like(want, dtype=torch.bool)  # near an overflow, rounding decides what is finite
    for x in noisy:
        is_stable &= _category(x) == _category(want)
    is_wrong = is_stable & (_category(got) != _category(want))
    if (finite := is_stable & want.isfinite()).any():
        moved = max([(x - want)[finite].abs().max().item() for x in noisy], default=math.inf)
        tolerance = _SLACK * (moved + unit * want[finite].abs().max().item() + least)
        is_wrong |= finite & ((got - want).abs() > tolerance)
    assert not is_wrong.any(), (
        f"{is_wrong.sum()} of {len(want)} elements of {name} differ: "
        f"{got[is_wrong][:4].tolist()}, not {want[is_wrong][:4].tolist()}"
    )


def _category(x):
    return x.isnan() + 2 * x.isposinf() + 3 * x.isneginf()
