"""A seeded slice of the fuzzer of gradients, and proof that its judge is right and notices a wrong rule."""

import pytest
import torch
from fuzzer.generation import small_scripts
from fuzzer.gradients import programs
from fuzzer.gradients.reference import differentiable_run

from wave_dsl.gradients import recurrences
from wave_dsl.gradients.sweep import Sweep
from wave_dsl.ops.elementwise import FUNCTIONS


def scripts(*seeds):
    return [script for seed in seeds for script in small_scripts(programs, seed)]


def agrees_with_finite_differences(case):
    arguments, leaves = case.reference_arguments()

    def results(*tensors):
        found = differentiable_run(case.kernel, arguments, dict(zip(leaves, tensors)))
        return torch.cat([x.flatten() for x in found])

    away_from_ties = [(x.detach() + torch.rand_like(x) / 4).requires_grad_() for x in leaves.values()]
    is_finite = results(*away_from_ties).isfinite().all()
    return not is_finite or torch.autograd.gradcheck(results, away_from_ties, eps=1e-7, fast_mode=True)


def test_the_judge_agrees_with_finite_differences(case):
    smooth = [script for script in scripts(2) if "detach" not in script and "wave.f32" not in script]
    assert smooth and all(agrees_with_finite_differences(case(script)) for script in smooth)


@pytest.mark.parametrize("seed", [2, 3])
def test_generated_gradients_agree_with_pytorch_in_the_interpreter(seed, case):
    assert sum(case(script).check("interpret") for script in scripts(seed)) > 5


@pytest.mark.parametrize("number,target", [(-4, "cpu"), (-5, "cpu"), (-6, "sim:sm_80")])
def test_a_compiled_gradient_agrees_with_pytorch(number, target, case):
    assert case(scripts(2)[number]).check(target, 1)


def wrong_slope(monkeypatch):
    monkeypatch.setitem(
        FUNCTIONS, "sin", FUNCTIONS["sin"]._replace(derivative=lambda g, y, x: g * (1 - y * y))
    )


def unshared_ties(monkeypatch):
    def derivative(g, y, a, b):
        return (a < b).where(0, g), (a < b).where(g, 0)

    monkeypatch.setitem(FUNCTIONS, "maximum", FUNCTIONS["maximum"]._replace(derivative=derivative))


def masks_that_multiply(monkeypatch):
    def masked(sweep, value, conditions):
        return sweep.apply("mul", value, sweep.converted(sweep.all(conditions), value.dtype))

    monkeypatch.setattr(Sweep, "masked", masked)


def trips_in_their_own_order(monkeypatch):
    real = recurrences.Reduction
    monkeypatch.setattr(recurrences, "Reduction", lambda *x, reverse: real(*x, reverse=not reverse))


@pytest.mark.parametrize(
    "plant,needs",
    [
        (wrong_slope, "wave.sin"),
        (unshared_ties, "wave.maximum"),
        (masks_that_multiply, "junk)"),
        (trips_in_their_own_order, "wave.loop"),
    ],
)
def test_a_planted_mistake_is_found(plant, needs, case, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(AssertionError, match=r"gradient . of .* is wrong"):
        plant(patched)
        for script in (x for seed in range(2, 20) for x in scripts(seed)[::-1] if needs in x):
            case(script).check("interpret")
    assert case(script).check("interpret")
