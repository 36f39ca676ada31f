"""Fetches rows ahead, where a CPU's memory would otherwise sit idle while it computes."""

from __future__ import annotations

import itertools

from ....ir.builder import Builder
from ....ir.core import NO_VALUE
from ....ir.launch import CACHE_LINE, ceil_div
from ....ir.layout import Dim
from ....ops.integers import as_op
from ....schedule.powers import power_of_two_above
from ....tiling.storage import Storage
from ....tiling.sweep import Spans
from ..ops import Prefetch


def prefetch_next_rows(builder: Builder, storage: Storage, spans: Spans, dim: Dim) -> None:
    """While a register tile goes along its rows, goes as far through the next ones, as if they were one."""
    along, rows = storage.unit_dim, spans[dim].size
    if along is not None:
        offset = storage.offset(spans) + rows * storage.strides[dim] + (rows - 1) * spans[along].offset
        builder.add(Prefetch(NO_VALUE, (as_op(builder, offset),), storage.buffer))


def prefetch_by_steps(builder: Builder, storage: Storage, spans: Spans, depth: Dim) -> None:
    """In each step along `depth`, fetches one line of the register tile that takes the next rows."""
    along = storage.unit_dim
    rows = [dim for dim in storage.dims if dim != along and dim in spans and spans[dim].size > 1]
    if along is None or len(rows) != 1 or not spans.keys() >= set(storage.dims):
        return
    line, height = CACHE_LINE // storage.buffer.dtype.itemsize, spans[rows[0]].size
    step = spans[depth].offset // spans[depth].size
    lines = power_of_two_above(ceil_div(spans[along].size, line))
    row = height + step // lines % power_of_two_above(height)
    offset = storage.offset(spans) + row * storage.strides[rows[0]] + step % lines * line
    builder.add(Prefetch(NO_VALUE, (as_op(builder, offset),), storage.buffer))


def prefetch(
    builder: Builder, storage: Storage, spans: Spans, dim: Dim, ahead: int, into_l1: bool = False
) -> None:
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
        builder.add(Prefetch(NO_VALUE, (offset,), storage.buffer, into_l1))
