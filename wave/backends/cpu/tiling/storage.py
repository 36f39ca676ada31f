"""A CPU's scratch, which may hold words of narrow elements, and panels for a product."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ....analysis.footprint import Footprint
from ....ir.core import Buffer, Op
from ....ir.launch import ceil_div, round_up, scratch_extents
from ....ir.layout import Dim
from ....ops.integers import Int
from ....ops.memory import Stage
from ....tiling.storage import (
    NO_EXTRAS,
    Extras,
    Memories,
    Storage,
    contiguous_dim,
    scratch_for,
    scratch_shape,
)
from ....tiling.sweep import Span, Spans, View
from ..ops import Word, Words


@dataclass(frozen=True, kw_only=True)
class PackedStorage(Storage):
    word: Word | None
    """What each element stands for, if it holds `Words`."""
    panel: int | None
    panel_strides: Mapping[Dim, Int]
    """For the dimension that is packed in panels: the stride by which a panel's first position counts."""

    def offset(self, spans: Spans) -> Int:
        return Storage.offset(replace(self, strides={**self.strides, **self.panel_strides}), spans)


def packing_of(storage: Storage | None) -> tuple[Word | None, int | None]:
    """Its word and the width of its panels, if it has those."""
    return (storage.word, storage.panel) if isinstance(storage, PackedStorage) else (None, None)


def view_in_words(view: View, word: Word | None) -> View:
    if word is None:
        return view
    (offset, size, limit), terms = view.spans[word.dim], word.terms
    span = Span(offset // terms, size // terms, ceil_div(limit, terms))
    return View({**view.spans, word.dim: span}, view.unit)


class CpuMemories(Memories):
    stand_ins: Mapping[Buffer, Storage] = {}
    """Scratch that takes the place of a tensor for the time being."""

    def tensor(self, buffer: Buffer) -> Storage:
        return self.stand_ins.get(buffer) or super().tensor(buffer)

    def view_in_memory(self, storage: Storage | Footprint, view: View) -> View:
        """Whole vectors along the memory's unit stride, and a transpose, beat a gather."""
        unit_dim, vector_dim, width = storage.unit_dim, view.unit.vector_dim, view.unit.width
        if unit_dim is None or unit_dim == vector_dim or vector_dim not in storage.dims:
            return view
        return view if view.spans[unit_dim].size % width else view.along(unit_dim, width)

    def allocate_stage(self, stage: Stage, steps: Mapping[Dim, int]) -> Storage:
        plan, along, panel = self.plan, contiguous_dim(self.plan, stage), stage.panel
        word = stage.source.word if isinstance(stage.source, Words) else None
        if word is not None and (capacity := plan.capacity(word.dim, steps)):
            steps = {**steps, word.dim: ceil_div(capacity, word.terms)}
        if panel is None or along is None:
            storage = self.allocate(stage.type, steps, along)
            return PackedStorage(**vars(storage), word=word, panel=panel, panel_strides={})
        lengths, _ = scratch_shape(plan, stage.type, steps, along)
        if (capacity := plan.capacity(along, steps)) is not None:
            lengths[along] = round_up(capacity, panel)
        storage = self.place(stage.type, lengths, 0, along)
        *rows, _ = scratch_extents(scratch_for(plan, stage.dtype, lengths, 0), self.size)
        strides = {dim: math.prod([*rows, panel][i + 1 :]) for i, dim in enumerate(lengths)}
        storage = replace(storage, strides=strides)
        return PackedStorage(**vars(storage), word=word, panel=panel, panel_strides={along: math.prod(rows)})

    def load(self, storage: Storage, view: View) -> Op:
        return super().load(storage, view_in_words(view, packing_of(storage)[0]))

    def store(self, storage: Storage, value: Op, view: View, extras: Extras = NO_EXTRAS) -> None:
        super().store(storage, value, view_in_words(view, packing_of(storage)[0]), extras)
