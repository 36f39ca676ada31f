"""A strategy for whole scripts: a kernel of floats, and which of its gradients to ask for."""

from hypothesis import strategies

from ..programs import ending, outline
from ..values import points
from . import folds, loops, moves, pointwise
from .sketch import Sketch

__all__ = ["outline", "scripts"]

_WEIGHTS = {
    pointwise.arithmetic: 8,
    pointwise.function: 6,
    pointwise.kink: 4,
    folds.reduction: 6,
    folds.product: 6,
    folds.softmax: 7,
    folds.normalisation: 2,
    pointwise.choice: 2,
    pointwise.masked_junk: 4,
    pointwise.within_its_domain: 2,
    pointwise.dropout: 1,
    moves.gather: 5,
    moves.take: 2,
    moves.rename: 2,
    moves.restack: 2,
    moves.reshape: 3,
    moves.write: 3,
    moves.atomic: 4,
    moves.read_back: 5,
    moves.side_effect: 1,
    moves.replaced_state: 1,
    moves.unusual_input: 2,
    moves.moved_junk: 3,
    folds.window: 2,
    folds.scan: 4,
    folds.selection: 3,
    loops.online_softmax: 2,
    loops.running_sum: 1,
    lambda draft: loops.loop(draft, _statements): 14,
}
_STATEMENTS = [statement for statement, weight in _WEIGHTS.items() for _ in range(weight)]
_MOST_LINES = 24
_MOST_RESULTS = 4
_MOST_ORDERED = 2000  # points: the interpreter may take a trip for each


@strategies.composite
def scripts(draw):
    draft = Sketch(draw)
    _statements(draft, 1, 5)
    results = [x for x in draft.pool if x.text not in draft.used][-_MOST_RESULTS:]
    results += [x.value for x in draft.memories if not x.is_read or draft.chance(50)]
    if not results or not draft.leaves:
        results.append(pointwise.unary(draft, draft.operand()))
    texts = [
        f"{x}.to(wave.{draft.narrow})" if x in draft.pool and draft.chance(50) else x.text for x in results
    ]
    draft.line(
        f"return [{', '.join(texts)}{f', wave.index({draft.choose(draft.sizes)})' * draft.chance(10)}]"
    )
    draft.parameters["junk"] = "wave.constexpr", _Spelled(draft.choose(["math.nan", "math.inf", "-math.inf"]))
    is_small = points(draft.sizes, draft.sizes) <= _MOST_ORDERED
    facts = {
        "errors": draft.tolerances,
        "dtype": f"wave.{draft.narrow}",
        "wanted": _most(draft, draft.leaves),
        "pushed": _most(draft, range(len(results))),
        "order": 1 + draft.chance(20),
        "is_deterministic": is_small and draft.chance(25),
        "unasked": [
            name
            for name, x in {"loops": 50, "fission": 60, "parts": 20, "saving": 60}.items()
            if draft.chance(x)
        ],
    }
    lines = [
        "import math",
        "",
        "from fuzzer.gradients.case import GradientCase, Tensor",
        "",
        "import wave_dsl as wave",
        "",
        f"{', '.join(draft.sizes)} = wave.symbols({' '.join(draft.sizes)!r})",
    ]
    draft.sizes.unlisted.clear()
    body = draft.declarations + draft.lines
    return "\n".join(lines + ending(draft, body, "GradientCase", [f"{x}={y}" for x, y in facts.items()]))


class _Spelled(str):
    __repr__ = str.__str__


def _most(draft, options):
    return [*options] if not draft.chance(35) else sorted(draft.some(options, 1, len(options)))


def _statements(draft, least, most):
    for _ in range(draft.integer(least, most)):
        if len(draft.lines) < _MOST_LINES:
            draft.choose(_STATEMENTS)(draft)
