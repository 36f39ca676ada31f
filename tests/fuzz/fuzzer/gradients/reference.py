"""Runs a kernel's function on PyTorch's ops in f64, with autograd recording. It uses no rule of Wave's."""

from functools import partial
from unittest import mock

import torch

import wave_dsl as wave
from wave_dsl.jit import interpret
from wave_dsl.ops.elementwise import FUNCTIONS, Bitcast, Cast, Elementwise, Function, is_call
from wave_dsl.ops.leaves import Parameter
from wave_dsl.ops.mma import Mma
from wave_dsl.ops.reduce import Reduce
from wave_dsl.ops.scan import Scan
from wave_dsl.tracing.interpreter import Interpreter
from wave_dsl.tracing.named import Named
from wave_dsl.tracing.values import apply, as_operand

_CHOICES = ("where", "maximum", "minimum", "neg", "abs", "torch.clamp", "torch.detach")
_EXACT_IF_SHORT = ("add", "sub", "mul", "div", "fma", "mod", "floordiv", "floor", "ceil", "round", "trunc")
_REDUCTIONS = {"add": "sum", "maximum": "amax", "minimum": "amin"}
_NOISE_OF_A_SUM = 16  # roundings
_SHORT = 256  # sums of multiples of its reciprocal are exact in any order, so their ties are certain


def rounding(dtype):
    """A 16-bit value is rounded once. An f32 may come from a math function, and f64 has digits to spare."""
    return torch.finfo(dtype).eps * {2: 0.25, 4: 1, 8: 64}[dtype.itemsize]


class Noise:
    """Stands in for rounding. It moves what any run computes exactly, and so a tie, not at all."""

    def __init__(self, seed, narrowest):
        self._generator, self._narrowest = torch.Generator().manual_seed(seed), narrowest
        self._drops_peaks, self._rounds = seed % 2 == 1, seed % 4 == 2
        self.largest = 0.0
        """Of the finite values and gradients."""

    def __call__(self, x, dtype, may_be_exact):
        with torch.no_grad():
            is_exact = ((x * _SHORT).frac() == 0) & (x.to(dtype) == x) & may_be_exact
        x = x * self._factors(x, dtype).masked_fill(is_exact | self._rounds, 1)
        if self._rounds:  # only that makes numbers equal that were not
            x = x + (x.to(dtype) - x).detach().nan_to_num(0, 0, 0)
        return _on_gradient(x, lambda grad: grad * self._factors(grad, self._narrowest))

    def of_slope(self, x, operand):
        """A slope such as `1 - tanh * tanh` is off by a rounding of 1, however small it is."""
        zero = (operand - operand.detach()).nan_to_num(0, 0, 0)
        return x + zero * (self._factors(x, self._narrowest) - 1)

    def of_peak(self, x):
        """A softmax's peak gets only noise, which would cancel that of its row. Wave may leave it out."""
        least = _NOISE_OF_A_SUM * rounding(self._narrowest)
        x = _on_gradient(x, lambda grad: grad * self._factors(grad, self._narrowest))
        return _on_gradient(x, lambda grad: grad.masked_fill((grad.abs() < least) & self._drops_peaks, 0))

    def _factors(self, x, dtype):
        if x.numel():
            self.largest = max(self.largest, x.detach().nan_to_num(0, 0, 0).abs().max().item())
        steps = torch.randint(-2, 2, x.shape, generator=self._generator, dtype=x.dtype)
        return 1 + (steps + (steps >= 0)) * rounding(dtype)


def _on_gradient(x, change):
    if x.requires_grad:
        x.register_hook(lambda grad: grad if grad is None else change(grad))
    return x


def differentiable_run(kernel, arguments, leaves, noise=None):
    """The kernel's results, as functions of the f64 `leaves`, which stand for its float tensors."""
    functions = {
        "floordiv": FUNCTIONS["floordiv"]._replace(reference=partial(torch.div, rounding_mode="floor")),
        "torch.clamp": Function(lambda *x: torch.clamp(*torch.broadcast_tensors(*x)), "float"),
        "torch.detach": Function(torch.detach, "any"),
    }
    with (
        mock.patch.object(interpret, "Interpreter", partial(_Recording, leaves, noise)),
        mock.patch.dict(FUNCTIONS, functions),
        mock.patch.object(wave, "clamp", _clamp),
        mock.patch.object(wave, "detach", partial(_call, "torch.detach")),
    ):
        return kernel.with_options(target="interpret")(**arguments)


def _call(function, *operands):
    return wave.Register(apply(function, *map(as_operand, operands)))


def _clamp(x, min=-torch.inf, max=torch.inf):
    """In two steps: below equal limits, PyTorch would give the gradient to neither."""
    return _call("torch.clamp", _call("torch.clamp", x, min, torch.inf), -torch.inf, max)


class _Recording(Interpreter):
    def __init__(self, leaves, noise, inputs, _, tensors, device):
        # A loop without step= has the gradient of one trip, which decides how a maximum's ties are shared.
        super().__init__(inputs, lambda dim, sizes: sizes[dim], tensors | leaves, device)
        self._noise = noise

    def execute(self, op):
        if isinstance(op, Bitcast):
            self._values[op] = self._values[op.source].detach().to(op.source.dtype).view(op.dtype)
        elif isinstance(op, Parameter) and op.source.kind == "scalar" and op.source.name in self._tensors:
            self._values[op] = self._tensors[op.source.name]
        elif op.dtype.is_floating_point:
            wide = op.replace(type=op.type.as_dtype(torch.float64))
            wide = wide.replace(reproducible=False) if isinstance(op, Mma) else wide
            exact = {x: self._values[x] for x in self._terms(op)}
            self._values.update({x: self._noise(terms, op.dtype, True) for x, terms in exact.items()})
            self._values[op] = self._rounded(op, self._expanded(self._compute(wide), op.dims).double())
            self._values.update(exact)
        else:
            super().execute(op)

    def _terms(self, op):
        """A sum's error goes by its terms, which may cancel."""
        is_sum = isinstance(op, Mma | Scan) or (isinstance(op, Reduce) and op.function == "add")
        return [x for x in op.operands if x.dtype.is_floating_point] if self._noise and is_sum else []

    def _rounded(self, op, x):
        if (
            not self._noise
            or is_call(op, *_CHOICES)
            or not isinstance(op, Elementwise | Cast | Reduce | Mma | Scan)
        ):
            return x
        if isinstance(op, Reduce) and op.function in _CHOICES:
            return self._noise.of_peak(x)
        if (
            isinstance(op, Cast)
            and op.source.dtype.is_floating_point
            and op.source.dtype.itemsize < op.dtype.itemsize
        ):
            return x
        if is_call(op, "tanh", "sigmoid", "expm1"):
            x = self._noise.of_slope(x, self._values[op.operands[0]])
        return self._noise(x, op.dtype, not isinstance(op, Elementwise) or op.function in _EXACT_IF_SHORT)

    def _scan(self, op):
        def widened(inner):
            is_float = inner.dtype.is_floating_point
            return inner.replace(type=inner.type.as_dtype(torch.float64)) if is_float else inner

        real = Scan.combine
        with mock.patch.object(Scan, "combine", lambda *x: real(*x[:-1], lambda y, z: x[-1](widened(y), z))):
            return super()._scan(op)

    def _scatter(self, op, dims, values, allowed):
        if op.atomic not in _REDUCTIONS or not values.is_floating_point():
            return super()._scatter(op, dims, values, allowed)
        whole, offsets = self.written[op.buffer], self._expanded(Named(self._offsets(op, dims), dims), dims)
        total = (
            whole.flatten()
            .clone()
            .scatter_reduce(0, offsets[allowed], values[allowed], _REDUCTIONS[op.atomic])
        )
        total = total.view(whole.shape)
        self._values[op] = torch.zeros_like(values)  # no generated kernel uses what it found
        whole.copy_(
            self._noise(total, op.buffer.dtype, True) if self._noise and op.atomic == "add" else total
        )

    def _fresh_copy(self, buffer):
        copy = super()._fresh_copy(buffer)
        return copy.double() if copy.is_floating_point() else copy

    def _contents(self, buffer):
        """Autograd keeps what is read, and a later write must not change that."""
        return super()._contents(buffer).clone()
