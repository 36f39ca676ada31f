"""A seeded sample of `masked_softmaxes.py`, with the loops that are found run by the interpreter."""

import pytest
from found_loops import with_loops
from masked_softmaxes import case, compare


@pytest.mark.parametrize("seed", range(30))
def test_a_generated_formula_means_the_same_with_its_loops(seed):
    text, kernel, arguments = case(seed)
    compare(with_loops(kernel, *arguments)[1](*arguments), text, kernel, arguments)
