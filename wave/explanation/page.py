"""An explanation as text, and as HTML."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from ..ir.core import Program
from ..ir.layout import Dim
from ..pipeline import Lowered
from .facts import Facts
from .picture import Picture
from .work import work_table

_LEFT = "text-align:left;vertical-align:top"


class _Section(NamedTuple):
    heading: str
    table: Mapping[str, Sequence[str]]
    picture: Picture | None = None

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
        if self.picture:
            yield f'<div style="overflow-x:auto">{self.picture.svg()}</div><p>{self.picture.caption()}</p>'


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
        title = f"{kernel} on {target}{', with ' * bool(sizes)}{', '.join(spelled)}"
        program = launches[0].stages["canonicalize"]
        assert isinstance(program, Program)
        self._sections = [_Section(title, work_table(program, sizes))]
        for number, launch in enumerate(launches, 1):
            facts = Facts(launch, sizes)
            heading = f"launch {number} of {len(launches)}" * (len(launches) > 1)
            picture = None if facts.main_op is None else Picture(facts.layout, facts.lanes_in_a_wave)
            self._sections.append(_Section(heading, facts.table(), picture))

    def __repr__(self) -> str:
        return "\n".join(line for section in self._sections for line in section.text())

    def _repr_html_(self) -> str:
        return f"<div>{''.join(part for section in self._sections for part in section.html())}</div>"
