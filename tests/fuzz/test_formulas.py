"""A seeded slice of the fuzzer whose judge is PyTorch, and proof that it would notice a wrong last digit."""

import re

import pytest
import torch
from fuzzer import formulas
from fuzzer.generation import small_scripts

from wave_dsl.codegen.math import expr
from wave_dsl.ops.elementwise import FUNCTIONS

SLICE = [*["cpu"] * 4, "sim:gfx942", "sim:sm_80"]


def having(pattern):
    scripts = (script for seed in range(2, 10) for script in small_scripts(formulas, seed)[::-1])
    return (script for script in scripts if re.search(pattern, script))


@pytest.mark.parametrize("number,target", [*enumerate(SLICE)])
def test_a_generated_formula_agrees_with_pytorch(number, target, case):
    assert case(small_scripts(formulas, 2)[number]).check(target, 1)


def test_a_product_that_is_fused_unasked_is_found(case, monkeypatch):
    def fusable(a, stem, b):
        return a.apply(f"arith.{stem}f", b, flags=" fastmath<contract>")

    with monkeypatch.context() as patched, pytest.raises(AssertionError, match=r"^result . is wrong"):
        patched.setattr(expr, "rounded_as_written", fusable)
        for script in having(r" \* \S+ [-+] "):
            case(script).check("sim:sm_80", 1)
    assert case(script).check("sim:sm_80", 1)


def test_an_assumption_that_the_interpreter_shares_is_found(case, monkeypatch):
    monkeypatch.setitem(
        FUNCTIONS, "div", FUNCTIONS["div"]._replace(reference=lambda a, b: a * torch.reciprocal(b))
    )
    with pytest.raises(AssertionError, match=r"the interpreter's result . is wrong"):
        for script in having(" / "):
            case(script).check("cpu", 0)
