"""Draws which lane holds which element of a register tile, as SVG."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from html import escape

from ..ir.layout import Dim, Layout
from .spelling import named

_CELL = 18  # pixels, which hold a lane's number
_LEFT, _TOP = 52, 40  # the margins for the axes' labels
_MOST_ROWS, _MOST_COLUMNS = 32, 48  # what fits a notebook's cell
_GOLDEN_ANGLE = 137.5  # between the hues of neighbours


class Picture:
    """`lanes` are those of a GPU's wave. With just one, the lanes drawn are a vector's."""

    def __init__(self, layout: Layout, lanes: int) -> None:
        self._layout, self._lanes = layout, lanes
        longest = sorted((dim for dim in layout.dims if layout.extent(dim) > 1), key=layout.extent)[-2:]
        # The dimension along which a thread holds neighbours runs across.
        *down, self._across = sorted(longest, key=lambda dim: dim == layout.vector_dim)
        self._down: Dim = down[0] if down else ""
        self._rows = min(layout.extent(self._down), _MOST_ROWS)
        self._columns = min(layout.extent(self._across), _MOST_COLUMNS)

    def caption(self) -> str:
        shown = {self._down: self._rows, self._across: self._columns}
        is_whole = all(self._layout.extent(dim) == shown.get(dim, 1) for dim in self._layout.dims)
        what = "The register tile" if is_whole else "A corner of the register tile"
        if self._lanes == 1:
            return f"{what}. A number is a lane of a vector, and each colour is one register."
        return f"{what}. A number is the lane that holds the element. Waves after the first are paler."

    def svg(self) -> str:
        width, height = _LEFT + _CELL * self._columns + 4, _TOP + _CELL * self._rows + 4
        return "".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" width="{max(width, 200)}" height="{height}" '
                'font-family="sans-serif" font-size="10" text-anchor="middle" fill="currentColor">',
                *self._axes(),
                *itertools.starmap(self._cell, itertools.product(range(self._rows), range(self._columns))),
                "</svg>",
            ]
        )

    def _axes(self) -> Iterator[str]:
        name = 'font-size="13" font-weight="bold" text-anchor="start"'
        yield f'<text x="{_LEFT}" y="16" {name}>{escape(named(self._across))} →</text>'
        for column in range(0, self._columns, 4):
            yield f'<text x="{_LEFT + _CELL * column + _CELL // 2}" y="{_TOP - 6}">{column}</text>'
        if self._down:
            turned = f'transform="translate(8 {_TOP}) rotate(90)"'
            yield f"<text {turned} {name}>{escape(named(self._down))} →</text>"
            for row in range(0, self._rows, 4):
                yield f'<text x="{_LEFT - 14}" y="{_TOP + _CELL * row + 13}">{row}</text>'

    def _cell(self, row: int, column: int) -> str:
        at = {dim: n for dim, n in ((self._down, row), (self._across, column)) if dim}
        thread, element = self._layout.holder(at)
        if self._lanes == 1:
            wave, lane, colour = 0, element, (row * self._columns + column) // self._layout.width
        else:
            wave, lane = divmod(thread, self._lanes)
            colour = lane
        where = ", ".join(f"{named(dim)}={n}" for dim, n in at.items())
        x, y = _LEFT + _CELL * column, _TOP + _CELL * row
        return (
            f"<g><title>{escape(where)}: {f'wave {wave}, ' * (self._lanes > 1)}lane {lane}</title>"
            f'<rect x="{x}" y="{y}" width="{_CELL}" height="{_CELL}" stroke="white" '
            f'fill="hsl({colour * _GOLDEN_ANGLE % 360:.0f},65%,{91 if wave else 76}%)"/>'
            f'<text x="{x + _CELL // 2}" y="{y + 13}" fill="black">{lane}</text></g>'
        )
