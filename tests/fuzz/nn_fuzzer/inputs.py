"""The tensors and modules that a generated program is called with."""

import math

import torch

_HUGE = {torch.float16: 30.0}
_FILLS = {
    "normal": lambda x, dtype: x,
    "huge": lambda x, dtype: x * _HUGE.get(dtype, 1e4),
    "tiny": lambda x, dtype: x * torch.finfo(dtype).tiny,
    "offset": lambda x, dtype: x + 20,
    "ties": lambda x, dtype: x.round(),
    "zeros": lambda x, dtype: x * 0,
    "constant rows": lambda x, dtype: x[..., :1].expand_as(x) if x.dim() else x,
    "probabilities": lambda x, dtype: x.sigmoid(),
    "nan": lambda x, dtype: _sprinkled(x, math.nan),
    "inf": lambda x, dtype: _sprinkled(x, math.inf),
    "-inf": lambda x, dtype: _sprinkled(x, -math.inf),
    "hiding": lambda x, dtype: x.masked_fill(~_visible(x.shape), -math.inf),
}


def _sprinkled(x, value):
    if x.numel():
        x.view(-1)[torch.randint(x.numel(), (2,))] = value
    return x


def _visible(shape):
    """Some rows are hidden altogether."""
    return (torch.rand(shape) < 0.7) & (torch.rand((*shape[:-1], 1)[: len(shape)]) < 0.8)


class Maker:
    """Each input has a seed of its own, so that it stays the same when a program is shrunk."""

    def __init__(self, device, in_f64=False):
        self.device, self.in_f64 = device, in_f64

    def _widened(self, x):
        return x.double() if self.in_f64 else x

    def floats(self, seed, shape, dtype, fill="normal", order=None, grad=False):
        torch.manual_seed(seed)
        values = _FILLS[fill](torch.randn(shape, dtype=torch.float64), dtype)
        blank = torch.empty_permuted(shape, order or [*range(len(shape))], dtype=dtype, device=self.device)
        return self._widened(blank.copy_(values)).requires_grad_(grad)

    def integers(self, seed, shape, stop, dtype=torch.int64, stray=None):
        torch.manual_seed(seed)
        values = torch.randint(max(stop, 1), shape)
        return (values if stray is None else _sprinkled(values, stray)).to(self.device, dtype)

    def mask(self, seed, shape):
        torch.manual_seed(seed)
        return _visible(shape).to(self.device)

    def padding(self, seed, batch, length):
        torch.manual_seed(seed)
        return (torch.arange(length) >= torch.randint(1, length + 1, (batch, 1))).to(self.device)

    def module(self, seed, build, dtype, training, grad):
        torch.manual_seed(seed)
        return self._widened(build().to(self.device, dtype)).train(training).requires_grad_(grad)
