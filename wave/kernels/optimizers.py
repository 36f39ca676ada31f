"""AdamW, as one kernel over the lists of all parameters."""

from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from .. import Memory, WaveError, fma, kernel, maximum, sqrt, write
from .arguments import FLOATS, check, real
from .common import read_wide

_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


@kernel(static=[])
def adamw_step(
    params: Memory[...], grads: Memory[...], exp_avgs: Memory[...], exp_avg_sqs: Memory[...],
    max_exp_avg_sqs: Memory[...] | None = None, *, sign: float, beta1: float, beta2: float, decay: float,
    step_size: float, correction: float, eps: float,
) -> None:  # fmt: skip
    for memory in (params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs):
        if memory is not None and memory.dtype not in FLOATS:
            raise WaveError(f"AdamW got a tensor of {memory.dtype}", "Pass tensors of floats.")
    grad, mean = read_wide(grads) * sign, read_wide(exp_avgs)
    write(mean := fma(grad - mean, 1 - beta1, mean), exp_avgs)
    write(square := fma(grad * (1 - beta2), grad, read_wide(exp_avg_sqs) * beta2), exp_avg_sqs)
    if max_exp_avg_sqs is not None:
        write(square := maximum(read_wide(max_exp_avg_sqs), square), max_exp_avg_sqs)
    write(read_wide(params) * decay - step_size * mean / fma(sqrt(square), correction, eps), params)


def adamw(
    params: Sequence[Tensor], grads: Sequence[Tensor], exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor], max_exp_avg_sqs: Sequence[Tensor], state_steps: Sequence[Tensor], *,
    amsgrad: bool, beta1: float, beta2: float, lr: float | Tensor, weight_decay: float, eps: float,
    maximize: bool,
) -> None:  # fmt: skip
    """`torch.optim.adamw.adamw`: one step, in place. The host reads `state_steps`: keep them on the CPU."""
    if torch.compiler.is_compiling():  # a graph would be made again for each step's count
        return torch.compiler.disable(adamw)(  # type: ignore[no-untyped-call]
            params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps, amsgrad=amsgrad, beta1=beta1,
            beta2=beta2, lr=lr, weight_decay=weight_decay, eps=eps, maximize=maximize,
        )  # fmt: skip
    lr, beta1, beta2, eps, weight_decay = _checked_options(lr, (beta1, beta2), eps, weight_decay)
    lists = {"params": params, "grads": grads, "exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    lists |= {"max_exp_avg_sqs": max_exp_avg_sqs} if amsgrad else {}
    for name, tensors in (*lists.items(), ("state_steps", state_steps)):
        if not isinstance(tensors, list | tuple) or len(tensors) != len(params):
            raise WaveError(
                f"`{name}` must be a list as long as `params`", "Pass a tensor for each parameter."
            )
    if params and getattr(params[0], "is_cuda", False) and torch.cuda.is_current_stream_capturing():
        raise WaveError(
            "AdamW counts its steps on the host, so a CUDA graph would repeat one count",
            "Take the step outside the graph.",
        )
    by_step = _by_next_step(state_steps)
    if len(by_step) > 1:  # `foreach` checks only the tensors that it is given
        for name, tensors in lists.items():
            for param, tensor in zip(params, tensors):
                check(name, tensor, FLOATS, getattr(param, "shape", None))
    with torch.no_grad():
        for step, numbers in by_step.items():
            chosen = lists if len(by_step) == 1 else {x: [lists[x][i] for i in numbers] for x in lists}
            adamw_step.foreach(
                **chosen,
                sign=-1.0 if maximize else 1.0, beta1=beta1, beta2=beta2, decay=1 - lr * weight_decay,
                step_size=lr / (1 - beta1**step), correction=(1 - beta2**step) ** -0.5, eps=eps,
            )  # fmt: skip
            for i in numbers:
                state_steps[i].fill_(step)


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, with its state. `foreach` and `fused` change nothing."""

    def __init__(
        self, params: Iterable[Any], lr: float | Tensor = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 1e-2, amsgrad: bool = False, *, maximize: bool = False,
        foreach: bool | None = None, capturable: bool = False, differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:  # fmt: skip
        _checked_options(lr, betas, eps, weight_decay)
        if capturable or differentiable:
            name = "capturable" if capturable else "differentiable"
            raise WaveError(f"`{name}` is not supported", "Leave it out, or use torch.optim.AdamW.")
        defaults = {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad,
            "maximize": maximize, "foreach": None, "capturable": False, "differentiable": False,
            "fused": None, "decoupled_weight_decay": True,
        }  # fmt: skip
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also ends `load_state_dict`. A fused optimizer of PyTorch's keeps its counts on the device."""
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("maximize", False)
            group.update(fused=None, capturable=False)
        for kept in filter(None, self.state.values()):
            kept["step"] = _count(float(kept["step"]))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Gives what `closure` returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            params = [x for x in group["params"] if x.grad is not None]
            names = _MOMENTS if group["amsgrad"] else _MOMENTS[:2]
            states = [self.state[x] or self._first_state(x, names) for x in params]
            means, squares, peaks, steps = ([x.get(name) for x in states] for name in (*_MOMENTS, "step"))
            options = {name: group[name] for name in ("amsgrad", "lr", "weight_decay", "eps", "maximize")}
            beta1, beta2 = group["betas"]
            grads = [x.grad for x in params]
            adamw(params, grads, means, squares, peaks, steps, beta1=beta1, beta2=beta2, **options)  # type: ignore[arg-type]
        return loss

    def _first_state(self, param: Tensor, moments: Sequence[str]) -> dict[str, Tensor]:
        self.state[param] = {"step": _count(0), **{name: torch.zeros_like(param) for name in moments}}
        return self.state[param]


def _count(steps: float) -> Tensor:
    return torch.tensor(steps, dtype=torch.float32, device="cpu")


def _by_next_step(state_steps: Sequence[Tensor]) -> dict[float, list[int]]:
    """A parameter that had no gradient in some step lags behind the others."""
    try:
        counts = list(map(Tensor.item, state_steps))
    except (TypeError, RuntimeError):
        counts = [-1]
    groups: dict[float, list[int]] = {}
    for i, count in enumerate(counts):
        groups.setdefault(count + 1, []).append(i)
    if not all(step >= 1 for step in groups):
        raise WaveError(
            "`state_steps` holds something other than a count", "Pass tensors of one number each."
        )
    return groups


def _checked_options(lr: object, betas: Any, eps: object, weight_decay: object) -> list[float]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise WaveError(f"`betas` cannot be {betas!r}", "Pass two numbers.")
    numbers = []
    options = ("lr", lr, inf), *(("betas", x, 1) for x in betas), ("eps", eps, inf)
    for name, value, limit in (*options, ("weight_decay", weight_decay, inf)):
        numbers.append(
            real(name, value.item() if isinstance(value, Tensor) and value.numel() == 1 else value)
        )
        if not 0 <= numbers[-1] < limit:
            raise WaveError(f"`{name}` cannot be {value}", f"Pass a number from 0 up to, but below, {limit}.")
    return numbers
