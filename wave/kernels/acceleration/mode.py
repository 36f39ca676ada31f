"""Intercepts an unmodified model's calls, and reports where each one went."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

from ...torch_internals import function_mode_count, has_saved_tensor_hooks, is_recording
from ..arguments import check_choice
from .fast_paths import fast_paths_kept
from .obstacles import PLAIN, TransparentMode, outer_mode, subclass_among
from .substitutes import SUBSTITUTES, attempt

# PyTorch shows a mode this call as a whole, though it is Python that calls functions with substitutes.
_COMPOSITE = F.multi_head_attention_forward
_WATCHED = frozenset((*SUBSTITUTES, _COMPOSITE))
# Inside any mode, Dynamo would step into this method and break its graph there.
_UNFLATTEN = torch.Tensor.unflatten
_COMMON_TYPES = frozenset((*PLAIN, type(None), bool, int, float, str, tuple, torch.dtype))
_HAS_NAMED_TENSORS = hasattr(torch.Tensor, "has_names")  # PyTorch 2.13 has none


class Report:
    """Where the calls of functions that the library has went. Those in compiled graphs are not counted."""

    def __init__(self) -> None:
        self.wave: Counter[str] = Counter()
        """By the function's name."""
        self.pytorch: Counter[tuple[str, str]] = Counter()
        """By the function's name and the reason."""

    def __str__(self) -> str:
        lines = [f"Wave    {n:7} {name}" for name, n in self.wave.most_common()]
        lines += [f"PyTorch {n:7} {name}: {reason}" for (name, reason), n in self.pytorch.most_common()]
        return "\n".join([*lines, "PyTorch has the rest, for which the library has no function."])


class _Accelerator(TransparentMode):
    def __init__(self, report: Report, force: bool) -> None:
        self._report, self._force = report, force

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Every call of PyTorch's passes through here, thousands for each token of a language model."""
        if func in _WATCHED:
            return self._send(func, args, kwargs or {})
        if func is _UNFLATTEN and torch.compiler.is_dynamo_compiling():
            func = torch.unflatten
        return func(*args, **kwargs) if kwargs else func(*args)

    def _send(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from .graphs import send_in_graph  # it imports Dynamo, which takes seconds

            return (
                func(*args, **kwargs)
                if func is _COMPOSITE
                else send_in_graph(func, args, kwargs, self._force)
            )
        outcome = _obstacle((*args, *kwargs.values()) if kwargs else args)
        if outcome is None:
            if func is _COMPOSITE:
                with self:
                    return _opened(func)(*args, **kwargs)
            outcome = attempt(func, args, kwargs, self._force)
            if type(outcome) is not str:
                self._report.wave[func.__name__] += 1
                return outcome
        self._report.pytorch[func.__name__, outcome] += 1
        return func(*args, **kwargs)


def _obstacle(arguments: tuple[Any, ...]) -> str | None:
    if is_recording():
        return "PyTorch's ops are being recorded or counted"
    if torch.is_grad_enabled() and has_saved_tensor_hooks():
        return "a checkpoint or a hook handles what PyTorch saves for the backward pass"
    if _HAS_NAMED_TENSORS and any(type(x) in PLAIN and x.has_names() for x in arguments):
        return "an argument has named dimensions"
    if _COMMON_TYPES.issuperset(map(type, arguments)) and not function_mode_count():
        return None  # the common case, in less time
    return subclass_among(arguments) or outer_mode()


def _opened(function: Any) -> Callable[..., Any]:
    """The same code, less its first step of offering the whole call to the mode."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


@contextmanager
def accelerate(*, force: bool = False) -> Iterator[Report]:
    """Inside, this thread's calls of PyTorch run in the library where that only makes them faster.

    With `force`, they do so even where PyTorch would be faster. Gives a report of where they went.
    """
    check_choice("force", force, (False, True))
    report = Report()
    with fast_paths_kept(), _Accelerator(report, force):
        yield report
