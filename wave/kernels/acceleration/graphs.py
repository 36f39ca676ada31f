"""Puts a call that `torch.compile` meets into its graph as one node, which runs as an eager call does."""

from collections.abc import Mapping
from typing import Any

import torch

from ...torch_internals import add_inductor_pass, has_saved_tensor_hooks, import_dynamo
from .fusion.rewrite import fuse
from .obstacles import outer_mode, subclass_among
from .substitutes import SUBSTITUTES, attempt

_dynamo = import_dynamo()
add_inductor_pass(fuse)
_FUNCTIONS = list(SUBSTITUTES)
_PLACES = {func: place for place, func in enumerate(_FUNCTIONS)}


def send_in_graph(func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], force: bool) -> Any:
    """Dynamo traces this."""
    if (
        _is_exporting()
        or "out" in kwargs
        or subclass_among((*args, *kwargs.values()))
        or outer_mode()
        or (torch.is_grad_enabled() and _guarded_saved_tensor_hooks())
    ):
        return func(*args, **kwargs)
    return _node(_PLACES[func], force, *args, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """If Dynamo traced the question, PyTorch 2.11 would always say yes."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _guarded_saved_tensor_hooks() -> bool:
    """Dynamo calls this as it traces, and makes another graph where the answer differs."""
    answer = has_saved_tensor_hooks()

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(
            lambda _: has_saved_tensor_hooks() == answer,
            [f"has_saved_tensor_hooks() == {answer}"],
            guard.user_stack,
        )

    _dynamo.install_guard(_dynamo.GlobalStateSource().make_guard(add))
    return answer


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _node(place: int, force: bool, /, *args: Any, **kwargs: Any) -> Any:
    return _call(_FUNCTIONS[place], args, kwargs, force)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], force: bool) -> Any:
    result = attempt(func, args, kwargs, force)
    return func(*args, **kwargs) if type(result) is str else result
