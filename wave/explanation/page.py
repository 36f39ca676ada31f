"""An explanation as text, and as HTML."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from ..ir.core import Program
from ..jit.arguments import CheckedCall
from ..jit.options import Tuned
from ..jit.version import Version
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

    def __init__(self, version: Version, call: CheckedCall, tuning: Tuned | None) -> None:
        launches, sizes = version.launches, version.geometry_seen(call).sizes
        dynamic = launches[0].shapes.dynamic
        spelled = (f"{named(dim)}={n:,}{' (dynamic)' * (dim in dynamic)}" for dim, n in sizes.items())
        title = f"{call.signature.name} on {version.target.name}{', with ' * bool(sizes)}{', '.join(spelled)}"
        program = launches[0].stages["canonicalize"]
        assert isinstance(program, Program)
        work = work_table(program, sizes, version.returned.printed)
        self._sections = [_Section(title, work | ({"tuning": [tuning.story]} if tuning else {}))]
        for number, launch in enumerate(launches, 1):
            facts = Facts(launch, sizes)
            heading = f"launch {number} of {len(launches)}" * (len(launches) > 1)
            pictures = [Picture(layout, facts.lanes_in_a_wave) for layout in facts.tiles.values()]
            self._sections.append(_Section(heading, facts.table(), pictures))

    def __repr__(self) -> str:
        return "\n".join(line for section in self._sections for line in section.text())

    def _repr_html_(self) -> str:
        return f"<div>{''.join(part for section in self._sections for part in section.html())}</div>"
