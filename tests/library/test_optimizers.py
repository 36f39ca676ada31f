"""`AdamW` against PyTorch's, step by step."""

import copy

import pytest
import torch
from on_gpu import GPU_TARGETS
from torch.testing import assert_close

from wave_dsl import WaveError, kernels


@pytest.fixture
def models(target, request):
    """Two sets of equal parameters."""
    device = "cuda" if request.node.callspec.params["target"] in GPU_TARGETS else "cpu"
    values = [torch.randn(shape, device=device) for shape in [(8,), (40, 12), (3, 4), (64,)]]
    return [[torch.nn.Parameter(x.clone()) for x in values] for _ in range(2)]


def take_steps(models, optimizers, count):
    """Each parameter in turn misses a step, so that their counts differ."""
    for step in range(count):
        for i, (ours, theirs) in enumerate(zip(*models)):
            ours.grad = theirs.grad = None if i + 1 == step else torch.randn_like(ours)
        assert [optimizer.step(lambda: 7) for optimizer in optimizers] == [7, 7]
        assert_close(*models)


@pytest.mark.also_on("cpu", "sim:sm_80")
def test_steps_and_state_are_pytorchs(models):
    optimizers = kernels.AdamW(models[0], lr=0.1), torch.optim.AdamW(models[1], lr=0.1)
    take_steps(models, optimizers, 4)
    ours, theirs = (x.state_dict() for x in optimizers)
    assert ours["param_groups"] == theirs["param_groups"]
    assert_close(ours["state"], theirs["state"])


def test_each_group_has_its_options(models):
    def groups(model):
        first = {"params": model[:2], "amsgrad": True, "betas": (0.5, 0.2), "lr": torch.tensor(0.25)}
        return [first, {"params": model[2:], "maximize": True, "weight_decay": 2, "eps": 0.5}]

    take_steps(models, [kernels.AdamW(groups(models[0])), torch.optim.AdamW(groups(models[1]))], 4)


@pytest.mark.parametrize("fused", [False, True])
def test_either_goes_on_from_the_others_state(models, fused):
    first = kernels.AdamW(models[0], lr=0.1), torch.optim.AdamW(models[1], lr=0.1, fused=fused)
    take_steps(models, first, 2)
    second = kernels.AdamW(models[0]), torch.optim.AdamW(models[1])
    for optimizer, other in zip(second, reversed(first)):
        optimizer.load_state_dict(copy.deepcopy(other.state_dict()))
    take_steps(models, second, 2)


@pytest.mark.slow
def test_a_step_may_be_inside_a_compiled_function(models):
    optimizers = kernels.AdamW(models[0], lr=0.1), torch.optim.AdamW(models[1], lr=0.1)
    optimizers[0].step = torch.compile(optimizers[0].step, backend="eager")
    take_steps(models, optimizers, 2)


def test_a_refused_step_changes_nothing(models):
    params, before = models
    optimizer = kernels.AdamW(params)
    for param in params:
        param.grad = torch.ones_like(param)
    params[-1].grad = params[-1].grad.to_sparse()
    with pytest.raises(WaveError, match="not a dense tensor"):
        optimizer.step()
    assert_close(params, before, rtol=0, atol=0)
    assert not any(state["step"] for state in optimizer.state.values())
