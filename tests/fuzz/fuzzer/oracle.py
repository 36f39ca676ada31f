"""Wave's functions, done by PyTorch alone on the bounds of what a correct kernel may compute.

Correctly rounded operations are monotonic, so PyTorch's results at the bounds are the new bounds. Those stay
equal, and a result must match to the bit, until a sum or an approximated function sets them apart.
"""

import itertools
import operator
from dataclasses import dataclass, replace
from functools import partial, reduce

import torch

AXES = "MNKL"
_FUNCTION_ULPS = 4
_MOST_SUM_ULPS = 128  # of the terms' magnitudes together, however many they are


@dataclass(frozen=True, eq=False)
class Bounds:
    """Each tensor has all of `AXES`, with size 1 where the value lacks one."""

    low: torch.Tensor
    high: torch.Tensor
    unknown: torch.Tensor
    """Where any result will do, as where an overflow depends on the order of a sum."""
    is_read: bool = False
    """Then the sign of a zero is certain."""
    is_product: bool = False
    """Then a sum may take it unrounded."""

    @property
    def is_inexact(self):
        return (self.low != self.high) & ~self.low.isnan()

    @property
    def may_be_zero(self):
        return (self.low <= 0) & (self.high >= 0)

    @property
    def size(self):
        return torch.maximum(self.low.double().abs(), self.high.double().abs())

    def unless(self, unknown):
        return replace(self, unknown=self.unknown | unknown)

    def to(self, dtype):
        return replace(_at_corners(lambda x: x.to(dtype), self), is_product=self.is_product)

    def __neg__(self):
        return _at_corners(operator.neg, self)

    def __add__(self, other):
        if self.low.is_floating_point() and not isinstance(other, Bounds):
            # Only on a CPU does PyTorch round the scalar to 16 bits first.
            return _at_corners(lambda x: (x.to(_working(x.dtype)) + other).to(x.dtype), self)
        return _at_corners(operator.add, self, other)

    def __sub__(self, other):
        return _at_corners(operator.sub, self, other)

    def __mul__(self, other):
        product = replace(_at_corners(operator.mul, self, other), is_product=True)
        return product.unless(_is_inexact(self, other) & product.size.isinf())

    def __truediv__(self, other):
        return _at_corners(operator.truediv, self, other).unless(_has_pole(other))

    def __floordiv__(self, other):
        return _divided(operator.floordiv, self, other)

    def __mod__(self, other):
        return _divided(operator.mod, self, other)

    def __lt__(self, other):
        return _at_corners(operator.lt, self, other)

    def __ge__(self, other):
        return _at_corners(operator.ge, self, other)

    def __eq__(self, other):
        return _at_corners(operator.eq, self, other).unless(_is_inexact(self, other))


def argument(tensor, dims):
    order = sorted(range(len(dims)), key=lambda axis: AXES.index(dims[axis]))
    shape = [tensor.shape[dims.index(dim)] if dim in dims else 1 for dim in AXES]
    tensor = tensor.permute(order).reshape(shape).contiguous()
    return Bounds(tensor, tensor, torch.zeros(shape, dtype=torch.bool), is_read=True)


def read(x):
    return x


def permute(x, dims):
    return x


def _at_corners(function, *operands):
    choices = (
        (x.low, x.high)[: 1 + (x.low is not x.high)] if isinstance(x, Bounds) else [x] for x in operands
    )
    results = [function(*corner) for corner in itertools.product(*choices)]
    unknown = reduce(operator.or_, (x.unknown for x in operands if isinstance(x, Bounds)))
    for result in results:
        unknown = unknown | (result.isnan() != results[0].isnan())
    return Bounds(reduce(torch.minimum, results), reduce(torch.maximum, results), unknown)


def _is_inexact(*operands):
    return reduce(operator.or_, (x.is_inexact for x in operands if isinstance(x, Bounds)))


def _has_pole(divisor):
    return isinstance(divisor, Bounds) and divisor.may_be_zero & (not divisor.is_read)


def _divided(divide, a, b):
    if torch.result_type(a.low, b.low).is_floating_point:
        return _at_corners(divide, a, b).unless(_is_inexact(a, b) | _has_pole(b))
    traps = (b.low == 0) | (b.low.long() == -1)
    return _at_corners(lambda x, y: divide(x, y.masked_fill(traps, 1)), a, b).unless(
        traps | _is_inexact(a, b)
    )


def _widened(exact, error, dtype):
    """Rounded to the type that `dtype` computes in, and then to `dtype`."""
    error = error.where(exact.size.isfinite(), 0)
    low, high = (x.to(_working(dtype)).to(dtype) for x in (exact.low - error, exact.high + error))
    return Bounds(low, high, exact.unknown | (exact.is_inexact & exact.size.isinf()))


def _working(dtype):
    return torch.promote_types(dtype, torch.float32)


def _ulp(size, dtype):
    """At least one, and at most two."""
    info = torch.finfo(_working(dtype))
    return size.clamp(min=info.tiny) * info.eps


def _function(function, x):
    dtype = function(x.low).dtype
    exact = _at_corners(function, x.to(dtype).to(torch.float64))
    # f64 has no wider type here, so PyTorch's own error counts too.
    ulps = _FUNCTION_ULPS + 2 * (dtype == torch.float64)
    result = _widened(exact, ulps * _ulp(exact.size, dtype), dtype)
    if function is torch.sigmoid:  # PyTorch's own has no subnormal results
        return replace(result, low=result.low.masked_fill(result.low < torch.finfo(_working(dtype)).tiny, 0))
    if function in (torch.sin, torch.cos):
        return result.unless(x.is_inexact)
    return result.unless(_has_pole(x) & (function is torch.rsqrt))


exp, exp2, log, log2, tanh, erf, sigmoid, sin, cos, rsqrt = (
    partial(_function, getattr(torch, name))
    for name in ("exp", "exp2", "log", "log2", "tanh", "erf", "sigmoid", "sin", "cos", "rsqrt")
)
floor, ceil, round, maximum, minimum, where = (
    partial(_at_corners, getattr(torch, name))
    for name in ("floor", "ceil", "round", "maximum", "minimum", "where")
)


def sqrt(x):
    """PyTorch's own is not always correctly rounded."""
    dtype = x.low.sqrt().dtype
    if dtype == torch.float64:
        return _function(torch.sqrt, x)
    return _at_corners(lambda x: x.to(dtype).double().sqrt().float().to(dtype), x)


def abs(x):
    size = _at_corners(torch.abs, x)
    return replace(size, low=size.low.masked_fill(x.may_be_zero, 0))


def _extreme(function, x, *, dim):
    x = replace(x, unknown=x.unknown.any(AXES.index(dim.name), keepdim=True))
    return _at_corners(lambda x: function(x, AXES.index(dim.name), keepdim=True), x)


max, min = partial(_extreme, torch.amax), partial(_extreme, torch.amin)


def argmax(x, *, dim):
    return _extreme(torch.argmax, x.unless(x.is_inexact), dim=dim)


def _added(add, x, terms):
    """`add` is a sum or a cumulative one."""
    if not x.low.is_floating_point():
        return _at_corners(add, replace(x, unknown=add(x.unknown | x.is_inexact) > 0))
    dtype, is_finite = x.low.dtype, x.size.isfinite()
    unknown = x.unknown | (x.size.isinf() & (x.is_inexact | x.is_product))
    magnitude = add(x.size.where(is_finite, 0))
    may_overflow = magnitude > 0.999 * torch.finfo(_working(dtype)).max
    exact = _at_corners(add, replace(x.to(torch.float64), unknown=(add(unknown) > 0) | may_overflow))
    ulps = torch.tensor(terms).clamp(max=_MOST_SUM_ULPS) * (1 + (dtype == torch.float64))
    underflow = terms * _ulp(torch.zeros_like(magnitude), dtype) * x.is_product
    return _widened(exact, ulps * _ulp(magnitude, dtype) + underflow, dtype)


def sum(x, *, dim):
    axis = AXES.index(dim.name)
    return _added(partial(torch.sum, dim=axis, keepdim=True), x, x.low.shape[axis])


def cumsum(x, *, dim):
    axis = AXES.index(dim.name)
    return _added(partial(torch.cumsum, dim=axis), x, x.low.shape[axis])


def mma(a, b, *, dim):
    dtype = _working(a.low.dtype)
    return sum(a.to(dtype) * b.to(dtype), dim=dim)


def assert_within(got, bounds, label):
    low, high, unknown = torch.broadcast_tensors(bounds.low, bounds.high, bounds.unknown)
    assert got.dtype == low.dtype, f"{label} is {got.dtype}, and PyTorch's is {low.dtype}"
    got = got.reshape(low.shape)
    is_wrong = ~(unknown | (got.isnan() & low.isnan()) | ((low <= got) & (got <= high)))
    if is_wrong.any():
        at = tuple(is_wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{label} is wrong in {is_wrong.sum()} of {got.numel()} elements. At {at} it is "
            f"{got[at].item()}, and PyTorch gives from {low[at].item()} to {high[at].item()}"
        )
