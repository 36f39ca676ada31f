"""An explanation as text, and as HTML."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from html import escape

from ..ir.layout import Dim
from ..pipeline import Lowered
from .facts import Facts
from .picture import Picture


class Explanation:
    """What `Kernel.explain` returns. Print it, or let a notebook show it with a picture of the lanes."""

    def __init__(
        self,
        kernel: str,
        target: str,
        launches: Sequence[Lowered],
        sizes: Mapping[Dim, int],
        dynamic: Collection[Dim],
    ) -> None:
        spelled = (f"{dim}={n:,}{' (dynamic)' * (dim in dynamic)}" for dim, n in sizes.items())
        self._title = f"{kernel} on {target}{', with ' * bool(sizes)}{', '.join(spelled)}"
        self._launches = {
            f"launch {i} of {len(launches)}" * (len(launches) > 1): Facts(launch, sizes)
            for i, launch in enumerate(launches, 1)
        }

    def __repr__(self) -> str:
        lines = [self._title]
        for heading, facts in self._launches.items():
            lines += [heading] * bool(heading)
            for topic, rows in facts.table().items():
                lines += (f"  {'' if i else topic:15}{row}" for i, row in enumerate(rows))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = (part for heading, facts in self._launches.items() for part in _html(heading, facts))
        return f"<div><p><b>{escape(self._title)}</b></p>{''.join(parts)}</div>"


def _html(heading: str, facts: Facts) -> Iterator[str]:
    left = 'style="text-align:left;vertical-align:top"'
    yield f"<p>{heading}</p>" * bool(heading) + "<table>"
    for topic, rows in facts.table().items():
        yield f"<tr><th {left}>{topic}</th><td {left}>{'<br/>'.join(map(escape, rows))}</td></tr>"
    yield "</table>"
    if facts.main_op is not None:
        picture = Picture(facts.layout, facts.lanes_in_a_wave)
        yield f'<div style="overflow-x:auto">{picture.svg()}</div><p>{picture.caption()}</p>'
