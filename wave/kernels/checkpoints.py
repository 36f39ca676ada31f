"""Tells whether a call is inside `torch.utils.checkpoint`, without reentrance.

The backward pass makes that call again, outside `accelerate`, and hands the first call's backward whatever
the second saves. So both must be PyTorch's.
"""

from typing import Any

import torch


def is_checkpointed() -> bool:
    return _guarded() if torch.compiler.is_dynamo_compiling() else _has_its_hooks()


def _has_its_hooks() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def _guarded() -> bool:
    """Dynamo calls this as it traces, and makes another graph where the answer differs."""
    from torch._dynamo.guards import install_guard  # slow to import
    from torch._dynamo.source import GlobalStateSource

    answer = _has_its_hooks()

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(
            lambda _: _has_its_hooks() == answer, [f"is_checkpointed() == {answer}"], guard.user_stack
        )

    install_guard(GlobalStateSource().make_guard(add))
    return answer


vars(_guarded)["_dynamo_marked_constant"] = True  # `assume_constant_result` would import Dynamo
