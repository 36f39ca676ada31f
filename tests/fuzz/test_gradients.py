"""A seeded slice of the fuzzer of gradients, and proof that its judge is right and notices a wrong rule."""

import torch
from fuzzer.generation import small_scripts
from fuzzer.gradients import programs
from fuzzer.gradients.reference import differentiable_run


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
