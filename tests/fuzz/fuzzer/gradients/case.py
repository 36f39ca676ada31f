"""Compares a kernel's results and derived gradients with PyTorch's.

The tolerance comes from PyTorch too: it runs again with noise the size of a rounding error on each step.
"""

import math
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

from wave_dsl.interop import derived
from wave_dsl.passes import fission
from wave_dsl.passes.formulas import groups

from ..case import Case, Tensor, cutting_everything
from .reference import Noise, differentiable_run, rounding

__all__ = ["GradientCase", "Tensor"]

_MARGIN = 8  # times as far as noise moves PyTorch's own
_MOST_NOISY_RUNS = 12  # two sums that would be equal but for rounding change places in every other one
_HEADROOM = 64  # Wave may add up in another order, and so meet larger numbers on the way
_UNASKED = {
    "loops": lambda: mock.patch.object(groups, "LONGEST_WHOLE", 2),
    "fission": lambda: mock.patch.object(fission, "_WORTH_SPLITTING", 0),
    "parts": cutting_everything,
    "saving": lambda: mock.patch.object(derived, "INTERPRET", None),
}


@dataclass(kw_only=True)
class GradientCase(Case):
    """The kernel's `junk` is what it hides behind masks. PyTorch would let NaN through, so it is given 0."""

    dtype: torch.dtype
    """The narrowest float."""
    wanted: list
    """The arguments that require grad."""
    pushed: list
    """The results that are given a gradient."""
    order: int = 1
    is_deterministic: bool = False
    unasked: tuple = ()
    """What of `_UNASKED` is done whatever the sizes and the target."""

    def __post_init__(self):
        """Each schedule takes several compiles, and a formula's loops are found best without constraints."""
        self.schedules = [self.schedules[0] | {"constraints": []}, self.schedules[1]]

    def _check_in_parts(self, target, expected):
        """`unasked` says when."""

    def _check_schedule(self, target, options, expected, is_worth_running):
        if target == "interpret" and options["constraints"]:
            return False
        with ExitStack() as stack:
            for name in self.unasked:
                stack.enter_context(_UNASKED[name]())
            return super()._check_schedule(target, options, expected, is_worth_running)

    def _verify(self, kernel):
        """Only autograd knows which backward it will compile."""

    def _run(self, kernel, is_simulated=False):
        arguments, _ = self._arguments()
        inputs = {name: arguments[name].requires_grad_() for name in self.wanted}
        with _deterministic(self.is_deterministic):
            return self._derivatives(kernel(**arguments), inputs) | self._written(arguments)

    def _expected(self):
        return _Expected(self)

    def reference(self, noise=None):
        arguments, leaves = self.reference_arguments()
        results = differentiable_run(self.kernel, arguments, leaves, noise)
        return self._derivatives(results, {x: leaves[x] for x in self.wanted}) | self._written(arguments)

    def reference_arguments(self):
        arguments = self._arguments()[0] | {"junk": 0}
        floats = {name: x for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}
        copies = {name: x.to(torch.float64, copy=True).contiguous() for name, x in floats.items()}
        leaves = {name: x.requires_grad_(name in self.wanted) for name, x in copies.items()}
        return arguments, leaves | {name: leaves[x] for name, x in self.arguments.items() if x in [*leaves]}

    def _written(self, arguments):
        return {f"`{name}` after the backward pass": arguments[name].detach() for name in self.errors}

    def _derivatives(self, results, inputs):
        found = {f"result {i}": x for i, x in enumerate(results)}
        outputs = {f"result {i}": results[i] for i in self.pushed}
        for order in range(1, self.order + 1):
            is_last = order == self.order
            pushes = {name: _push(x, name).requires_grad_(not is_last) for name, x in outputs.items()}
            outputs = _gradients(outputs, pushes, inputs, not is_last)
            outputs = {f"gradient {order} of {name}": x for name, x in outputs.items()}
            found |= outputs
            inputs = inputs | {f"the gradient given to {name}": x for name, x in pushes.items()}
        return {name: x.detach() for name, x in found.items()}

    def _compare(self, got, expected):
        for name, x in got.items():
            while (off := expected.misses(name, x)).any() and expected.noisy_runs < _MOST_NOISY_RUNS:
                expected.run_with_noise()
            if off.any():
                place, want = tuple(off.nonzero()[0].tolist()), expected.values[name]
                raise AssertionError(
                    f"{name} is wrong in {off.sum()} of {off.numel()} places: at {place} it is {x[place]}, "
                    f"not {want[place]} within {expected.tolerance(name):.3g}"
                )


class _Expected:
    def __init__(self, case):
        self._case, self.values = case, case.reference()
        self._moved, self.noisy_runs, self.overflows = dict.fromkeys(self.values, 0.0), 0, False

    def run_with_noise(self):
        noise = Noise(self.noisy_runs, self._case.dtype)
        for name, x in self._case.reference(noise).items():
            self._moved[name] = max(self._moved[name], _largest(x.double() - self.values[name].double()))
            self.values[name] = self.values[name].where(x.isfinite(), x.double())
        largest = max(noise.largest, *map(_largest, self.values.values()))
        self.overflows |= largest * _HEADROOM > torch.finfo(self._case.dtype).max
        self.noisy_runs += 1

    def tolerance(self, name):
        return _MARGIN * (
            self._moved[name] + rounding(self._case.dtype) * max(_largest(self.values[name]), 0.25)
        )

    def misses(self, name, got):
        """Where PyTorch has no finite answer, or the dtype is too narrow for it, any will do."""
        want = self.values[name]
        assert got.shape == want.shape, f"{name} has the shape {got.shape}, not {want.shape}"
        return want.isfinite() & (not self.overflows) & ~((got.double() - want).abs() <= self.tolerance(name))


def _largest(x):
    return x.double().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0.0


def _push(like, name):
    """Eighths, which every dtype holds."""
    generator = torch.Generator().manual_seed(math.prod(name.encode()) % 65521)
    return torch.randint(-8, 9, like.shape, generator=generator).to(like.dtype) / 8


def _gradients(outputs, pushes, inputs, create_graph):
    names = [name for name, x in outputs.items() if x.requires_grad]
    if not names:
        return {name: torch.zeros_like(x) for name, x in inputs.items()}
    given = [outputs[name] for name in names], [*inputs.values()], [pushes[name] for name in names]
    return dict(zip(inputs, torch.autograd.grad(*given, create_graph=create_graph, materialize_grads=True)))


@contextmanager
def _deterministic(is_on):
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
