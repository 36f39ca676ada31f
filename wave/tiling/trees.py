"""The expression that one loop nest computes: a value, and whatever is inlined into it."""

from __future__ import annotations

from collections.abc import Iterable

from ..ir.core import Argument, Op, postorder
from ..ops.elementwise import pointwise_cost
from ..ops.indexed import Previous
from ..ops.loop import GetResult
from ..ops.memory import Stage
from ..schedule.plan import Plan


def is_kept(plan: Plan, value: Op) -> bool:
    """Whether the value already stands in registers or in scratch when it is used."""
    return plan.is_resident(value) or isinstance(value, Argument | GetResult | Previous | Stage)


def inlined(plan: Plan, root: Op) -> list[Op]:
    """What computing `root` takes, if nothing more is staged."""
    return [value for value in postorder([root], lambda v: is_kept(plan, v)) if not is_kept(plan, value)]


def instructions(values: Iterable[Op]) -> int:
    return sum(map(pointwise_cost, values))
