"""An explanation as text, and as HTML."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from ..ir.core import Buffer, Program
from ..ir.layout import Dim
from ..pipeline import Lowered
from .facts import Facts
from .picture import Picture
from .spelling import named
from .work import work_table

_LEFT = "text-align:left;vertical-align:top"


class _Section(NamedTuple):
    heading: str
    table: Mapping[str, Sequence[str]]
    pictures: Sequence[Picture] = ()

    def text(self) -> Iterator[str]:
        yield from filter(None, [self.heading])
        for topic, rows in self.table.items():
            yield from (f"  {'' if i else topic:15}{row}" for i, row in enumerate(rows))

    def html(self) -> Iterator[str]:
        yield f"<p><b>{escape(self.heading)}</b></p>" * bool(self.heading) + "<table>"
        for topic, rows in self.table.items():
            lines = "<br/>".join(map(escape, rows))
            yield f'<tr><th style="{_LEFT};width:9em">{topic}</th><td style="{_LEFT}">{lines}</td></tr>'
        yield "</table>"
        for picture in self.pictures:
            yield f'<div style="overflow-x:auto">{picture.svg()}</div><p>{picture.caption()}</p>'


class Explanation:
    """What `Kernel.explain` returns. Print it, or let a notebook show it with a picture of the lanes."""

    def __init__(
        self,
        kernel: str,
        target: str,
        launches: Sequence[Lowered],
        sizes: Mapping[Dim, int],
        printed: Collection[Buffer],
        tuning: str | None,
    ) -> None:
        dynamic = launches[0].shapes.dynamic
        spelled = (f"{named(dim)}={n:,}{' (dynamic)' * (dim in dynamic)}" for dim, n in sizes.items())
        title = f"{kernel} on {target}{', with ' * bool(sizes)}{', '.join(spelled)}"
        program = launches[0].stages["canonicalize"]
        assert isinstance(program, Program)
        self._sections = [
            _Section(title, work_table(program, sizes, printed) | ({"tuning": [tuning]} if tuning else {}))
        ]
        for number, launch in enumerate(launches, 1):
            facts = Facts(launch, sizes)
            heading = f"launch {number} of {len(launches)}" * (len(launches) > 1)
            pictures = [Picture(layout, facts.lanes_in_a_wave) for layout in facts.tiles.values()]
            self._sections.append(_Section(heading, facts.table(), pictures))

    def __repr__(self) -> str:
        return "\n".join(line for section in self._sections for line in section.text())

    def _repr_html_(self) -> str:
        return f"<div>{''.join(part for section in self._sections for part in section.html())}</div>"
