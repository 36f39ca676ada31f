"""Draws scripts from a generator: a module with the strategy `scripts` and the function `outline`.

Hypothesis follows each script with mutations of it. Those that keep its outline are not worth a compile.
"""

import ast
import re
from functools import cache

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity

_LARGEST_SMALL_SIZE = 129


def each_script(generator, attempt, seed, count, shrink=False):
    """Calls `attempt` with each, until it raises."""
    settings = hypothesis.settings(
        max_examples=count,
        phases=[Phase.generate, *[Phase.shrink] * shrink],
        deadline=None,
        database=None,
        derandomize=False,
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
    hypothesis.seed(seed)(settings(hypothesis.given(generator.scripts())(attempt)))()


@cache
def small_scripts(generator, seed):
    """Distinct ones over small tensors, the longest first."""
    found = {}
    each_script(generator, lambda script: found.update({generator.outline(script): script}), seed, count=100)
    return sorted(filter(_is_small, found.values()), key=len, reverse=True)


def _is_small(script):
    shapes = re.findall(r"Tensor\('\w+', (\(.*?\))", script)
    return all(size <= _LARGEST_SMALL_SIZE for shape in shapes for size in ast.literal_eval(shape))
