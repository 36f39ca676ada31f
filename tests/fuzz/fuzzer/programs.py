"""A strategy for whole scripts: a kernel, its arguments, its schedules, and what may differ."""

import re

from hypothesis import strategies

from . import accesses, folds, loops, pointwise, rearrangements
from .draft import MOST_ERROR, Draft
from .operands import operand

_WEIGHTS = {
    pointwise.arithmetic: 7,
    folds.reduction: 6,
    folds.product: 7,
    accesses.gather: 5,
    accesses.write: 2,
    accesses.atomic: 3,
    accesses.tickets: 2,
    accesses.update: 3,
    pointwise.choice: 2,
    pointwise.comparison: 1,
    pointwise.of_integers: 2,
    pointwise.of_whole_numbers: 1,
    pointwise.function: 2,
    pointwise.quotient: 1,
    pointwise.random_numbers: 1,
    pointwise.conversion: 2,
    pointwise.rearrangement: 3,
    rearrangements.rename: 3,
    rearrangements.take: 2,
    rearrangements.sort: 2,
    rearrangements.restack: 2,
    folds.scan: 2,
    folds.selection: 2,
    loops.softmax: 2,
    lambda draft: loops.loop(draft, _statements): 14,
}
_STATEMENTS = [statement for statement, weight in _WEIGHTS.items() for _ in range(weight)]
_TILES = [16, 1, 2, 3, 4, 5, 8, 12, 24, 32, 48, 64, 128]
_MOST_LINES = 22
_MOST_RESULTS = 3
_SCHEDULES = 5


@strategies.composite
def scripts(draw):
    draft = Draft(draw)
    _statements(draft, 1, 4)
    unused = [x for x in draft.pool if x.text not in draft.used and x.error <= 50 * MOST_ERROR]
    results = unused[-_MOST_RESULTS:] or ([] if draft.tolerances else [operand(draft, exact=True)])
    results += draft.made
    draft.line(f"return [{', '.join(map(str, results))}]")
    tolerances = draft.tolerances | {i: x.error for i, x in enumerate(results)}
    dims = [*draft.sizes, *draft.sizes.unlisted]
    lines = [
        "from fuzzer.case import Case, Tensor",
        "",
        "import wave_dsl as wave",
        "",
        f"{', '.join(dims)} = wave.symbols({' '.join(dims)!r})",
    ]
    return "\n".join(lines + ending(draft, draft.lines, "Case", [f"errors={tolerances}"]))


def ending(draft, body, case, facts):
    """A script's lines from its kernel on. `facts` are more arguments of the class `case`."""
    given = {dim for annotation, _ in draft.parameters.values() for dim in _dims_in(annotation)}
    sizes = {**draft.sizes, **getattr(draft.sizes, "unlisted", {})} | (
        {"P": " * ".join(draft.merged)} if "P" in draft.sizes else {}
    )
    parameters = ", ".join(f"{name}: {annotation}" for name, (annotation, _) in draft.parameters.items())
    return [
        "",
        "",
        "@wave.kernel",
        f"def kernel({parameters}):",
        *(f"    wave.dim({dim!r}, {size})" for dim, size in sizes.items() if dim not in given),
        *body,
        "",
        "",
        f"CASE = {case}(",
        "    kernel,",
        "    arguments={",
        *(f"        {name!r}: {argument!r}," for name, (_, argument) in draft.parameters.items()),
        "    },",
        *(f"    {fact}," for fact in facts),
        "    schedules=[",
        *(f"        {_schedule(draft)}," for _ in range(_SCHEDULES)),
        "    ],",
        ")",
        "",
    ]


def outline(script):
    return tuple(re.findall(r"wave\.(\w+)\(", script.partition("CASE")[0]))


def _statements(draft, least, most):
    for _ in range(draft.integer(least, most)):
        if len(draft.lines) < _MOST_LINES:
            draft.choose(_STATEMENTS)(draft)


def _dims_in(annotation):
    return set(annotation.partition("[")[2][:-1].split(", "))


def _schedule(draft):
    """It keeps to what is likely to be accepted, but may be refused."""
    constraints, tiles = [], {}
    for dim, size in draft.sizes.items():
        if not draft.chance(50):
            continue
        near = [n for n in (size - 1, size + 1) if 0 < n <= 129]
        tile = tiles[dim] = draft.choose([n for n in _TILES + near if size <= 2048 * n] or [512])
        if dim not in draft.serial or draft.chance(4):
            waves = draft.choose([0, 0, 1, 2, 2, 3, 4])
            constraints += [f"wave.WaveConstraint({dim}, {tile})"] * bool(waves)
            constraints += [f"wave.WorkgroupConstraint({dim}, {tile * max(waves, 1)})"]
        elif dim not in draft.fixed:
            constraints += [f"wave.TilingConstraint({dim}, {tile})"]
            if tile % 2 == 0 and draft.chance(15):
                tiles[dim] //= 2
                constraints += [f"wave.WaveConstraint({dim}, {tile // 2})"]
    if draft.chance(30):
        shapes = {
            dim: min(draft.choose([1, 2, 4, 8, 16]), tiles.get(dim, 16))
            for dim in draft.some(draft.sizes, 1, 2)
        }
        spelled = ", ".join(f"{dim}: {shape}" for dim, shape in shapes.items())
        constraints += [f"wave.HardwareConstraint(vector_shapes={{{spelled}}})"]
    options = {"constraints": f"[{', '.join(constraints)}]"}
    if draft.chance(40):
        options["dynamic"] = f"[{', '.join(draft.some(draft.sizes, 1, 4))}]"
    if draft.chance(10):
        options["reciprocal_division"] = True
    if draft.chance(15):
        options["cpu"] = repr("x86-64-v2")
    return f"dict({', '.join(f'{name}={value}' for name, value in options.items())})"
