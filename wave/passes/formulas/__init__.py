"""Finds the loops of a plain formula, so that no value grows with two long dimensions.

    scores = where(index(N) <= index(M), mma(q, k, dim=D), -inf)
    weights = exp(scores - max(scores, dim=N))
    return mma(weights, v, dim=N) / sum(weights, dim=N)

becomes one loop over N that stops at `index(M) + 1`, and carries a peak and two sums that it rescales. It is
the loop that a person would write, so later passes need not know where it came from.

`groups.py` chooses the reductions that share a loop. `repairs.py` and `summaries.py` let those join that need
another's result, `masks.py` and `intervals.py` find the bounds, and `loops.py` writes the loop. A reduction
that cannot join gets a later loop, which computes its operands again.
"""

from __future__ import annotations

from ...ir.core import Program
from ...ir.layout import Dim
from ...ir.shapes import Shapes
from ...schedule.constraints import Requests
from ..canonicalize import canonicalize
from ..normalize import normalize
from ..ties import in_fixed_order
from .groups import next_group
from .loops import with_loop


def find_loops(program: Program, shapes: Shapes, requests: Requests) -> Program:
    looped: set[Dim] = set()
    while group := next_group(program, shapes, requests, looped):
        if group.repeated:
            program = in_fixed_order(program, group.repeated)
        else:
            program = canonicalize(with_loop(program, group))
            looped.add(group.dim)
    return normalize(program) if looped else program
