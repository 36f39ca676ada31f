"""Fetches rows ahead, where a CPU's memory would otherwise sit idle while it computes."""

from __future__ import annotations

import itertools

from ....ir.builder import Builder
from ....ir.core import NO_VALUE
from ....ir.launch import CACHE_LINE
from ....ir.layout import Dim
from ....ops.integers import as_op
from ....tiling.storage import Storage
from ....tiling.sweep import Spans
from ..ops import Prefetch


def prefetch_next_rows(builder: Builder, storage: Storage, spans: Spans, dim: Dim) -> None:
    """While a register tile goes along its rows, goes as far through the next ones, as if they were one."""
    along, rows = storage.unit_dim, spans[dim].size
    if along is not None:
        offset = storage.offset(spans) + rows * storage.strides[dim] + (rows - 1) * spans[along].offset
        builder.add(Prefetch(NO_VALUE, (as_op(builder, offset),), storage.buffer))


def prefetch(builder: Builder, storage: Storage, spans: Spans, dim: Dim, ahead: int) -> None:
    """Fetches the register tile that is `ahead` positions on along `dim`. Edges are left out."""
    along = storage.unit_dim
    if along is None or dim not in storage.dims or not spans.keys() >= set(storage.dims):
        return
    if spans[along].limit != spans[along].size:
        return
    line = CACHE_LINE // storage.buffer.dtype.itemsize
    positions = [range(0, spans[each].size, line if each == along else 1) for each in storage.dims]
    for at in itertools.product(*positions):
        steps = ((i + ahead * (each == dim)) * storage.strides[each] for each, i in zip(storage.dims, at))
        offset = as_op(builder, sum(steps, storage.offset(spans)))
        builder.add(Prefetch(NO_VALUE, (offset,), storage.buffer))
