"""Sends an unmodified model's calls to the library."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function, resolve_name

from .. import WaveError
from .attention import scaled_dot_product_attention
from .convolution import conv2d
from .layers import linear
from .losses import cross_entropy
from .normalization import layer_norm, rms_norm
from .products import matmul
from .sequences import cumsum, embedding, topk
from .softmaxes import log_softmax, softmax

_PLAIN = (Tensor, torch.nn.Parameter)
_NOT_IN_THE_LIBRARY = "the library has no such function"
_NO_BACKWARD = "the library has no backward for it"


def _product_of_rank(rank: int) -> Callable[..., Tensor]:
    def product(input: Tensor, mat2: Tensor) -> Tensor:
        if not input.dim() == mat2.dim() == rank or input.shape[:-2] != mat2.shape[:-2]:
            raise WaveError(f"the operands are not alike, or not of rank {rank}", "Use matmul.")
        return matmul(input, mat2)

    return product


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    if not mat1.dim() == mat2.dim() == 2:
        raise WaveError("the operands are not of rank 2", "Use linear.")
    return linear(mat1, mat2.T, input)


def _with_dtype_third(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, dim, dtype=None: function(input, dim, dtype=dtype)


def _both(name: str, function: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    return {getattr(torch, name): function, getattr(Tensor, name): function}


_FORWARD_ONLY: dict[Any, Callable[..., Any]] = {
    F.conv2d: conv2d,
    F.embedding: embedding,
    **_both("cumsum", cumsum),
    **_both("topk", topk),
}
_LIBRARY: dict[Any, Callable[..., Any]] = {
    **_FORWARD_ONLY,
    **_both("matmul", matmul),
    **_both("mm", _product_of_rank(2)),
    **_both("bmm", _product_of_rank(3)),
    **_both("addmm", _addmm),
    **_both("softmax", _with_dtype_third(softmax)),
    **_both("log_softmax", _with_dtype_third(log_softmax)),
    Tensor.__matmul__: matmul,
    torch.rms_norm: rms_norm,
    F.cross_entropy: cross_entropy,
    F.layer_norm: layer_norm,
    F.linear: linear,
    F.log_softmax: log_softmax,
    F.rms_norm: rms_norm,
    F.scaled_dot_product_attention: scaled_dot_product_attention,
    F.softmax: softmax,
}

# PyTorch shows a mode this call as a whole, though it is Python that calls the functions above.
_COMPOSITE = F.multi_head_attention_forward


class Report:
    """Where the calls went. Print it, or read `wave` and `pytorch`. Compiled graphs are not counted."""

    def __init__(self) -> None:
        self._taken: Counter[Any] = Counter()
        self._refused: Counter[tuple[Any, str]] = Counter()
        self._others: dict[Any, int] = {}

    @property
    def wave(self) -> Mapping[str, int]:
        """How often each of PyTorch's functions ran in the library."""
        return _totals((_name(function), n) for function, n in self._taken.items())

    @property
    def pytorch(self) -> Mapping[tuple[str, str], int]:
        """How often each was left to PyTorch, for each reason."""
        left = self._refused + Counter({(f, _NOT_IN_THE_LIBRARY): n for f, n in self._others.items()})
        named = (((_name(function), reason), n) for (function, reason), n in left.items())
        return _totals(entry for entry in named if entry[0][0] != "__get__")

    def __str__(self) -> str:
        left = self.pytorch
        others = ", ".join(name for name, reason in left if reason == _NOT_IN_THE_LIBRARY)
        lines = [f"Wave    {n:7} {name}" for name, n in self.wave.items()]
        lines += [
            f"PyTorch {n:7} {name}: {why}" for (name, why), n in left.items() if why != _NOT_IN_THE_LIBRARY
        ]
        if count := sum(n for (_, reason), n in left.items() if reason == _NOT_IN_THE_LIBRARY):
            lines.append(f"PyTorch {count:7} not in the library: {others}")
        return "\n".join(lines)


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", None) or resolve_name(function))


def _totals(counts: Iterator[tuple[Any, int]]) -> dict[Any, int]:
    totals: Counter[Any] = Counter()
    for key, n in counts:
        totals[key] += n
    return dict(totals.most_common())


class _Accelerator(TorchFunctionMode):
    def __init__(self, report: Report) -> None:
        self._report, self._others = report, report._others

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Every call of PyTorch's passes through here, so the common way out comes first."""
        if func not in _LIBRARY and func is not _COMPOSITE:
            if not torch.compiler.is_dynamo_compiling():
                self._others[func] = self._others.get(func, 0) + 1
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if func is _COMPOSITE:
            if torch.compiler.is_dynamo_compiling():
                return func(*args, **kwargs)
            with self:
                return redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        reason = _obstacle(func, args, kwargs)
        if reason is None:
            try:
                result = _LIBRARY[func](*args, **kwargs)
            except (WaveError, TypeError) as error:  # the latter for an argument that only PyTorch takes
                reason = error.args[0]
        if not torch.compiler.is_dynamo_compiling():
            if reason is None:
                self._report._taken[func] += 1
            else:
                self._report._refused[func, reason] += 1
        return result if reason is None else func(*args, **kwargs)


def _obstacle(func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
    """What the library would accept, though PyTorch does it better."""
    for x in (*args, *kwargs.values()):
        if isinstance(x, Tensor):
            if type(x) not in _PLAIN and not torch.compiler.is_exporting():
                return f"an argument is a {type(x).__name__}, which has its own way"
            if x.requires_grad and func in _FORWARD_ONLY and torch.is_grad_enabled():
                return _NO_BACKWARD
    if func is F.cross_entropy and getattr(kwargs.get("weight"), "requires_grad", False):
        return _NO_BACKWARD
    return None


@contextmanager
def accelerate() -> Iterator[Report]:
    """Inside, this thread's calls of PyTorch run in the library where it supports them. Gives a report."""
    report = Report()
    with _Accelerator(report):
        yield report
