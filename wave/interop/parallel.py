"""The dimensions along which a kernel may run on shards, and what its results then are.

    dx = grad * weight                  each shard of M gives its rows
    dweight = sum(grad * x, dim=M)      each gives a term, and the terms add up: a partial result
    dweight + 1                         neither, for the 1 would be counted once for each shard

Every value and memory starts with all the facts of `_Facts`, and loses those that its op does not keep.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Flag, auto
from functools import reduce
from typing import NamedTuple

from ..analysis.sites import Site, sites
from ..ir.core import Buffer, Op, Program, RegionOp, union, without
from ..ir.dtypes import DType, bf16, f16, f32, f64, i32, i64
from ..ir.layout import Dim
from ..ops.elementwise import Broadcast, Cast, Elementwise, is_call, uniform_value
from ..ops.indexed import Indexed, Previous, Reshape, Take, atomic_of, reach
from ..ops.leaves import Constant, Index, Parameter
from ..ops.loop import GetResult, Reduction
from ..ops.memory import Read, Sorted, Stage, Write
from ..ops.reduce import Contraction, combining_function
from ..ops.scan import Scan
from ..tracing.requirements import Requirement
from ..tracing.scalar_expressions import sources
from ..tracing.size_rules import Definition, Factoring, Rule, Selection

_SUMMABLE = (f16, bf16, f32, f64, i32, i64)  # by both gloo's and NCCL's collectives


class Parallel(NamedTuple):
    """On a slice along `dim`, a call gives that slice of the tensors that have it."""

    dim: Dim
    partial: frozenset[str]
    """Of the others, those that are the sum of what the slices give. The rest are whole."""


def parallel_dims(
    trace: Program, arguments: Mapping[str, Buffer], rules: Collection[Rule], fixed: Collection[Dim]
) -> tuple[Parallel, ...]:
    """The dimensions that may be sharded. The sizes of those in `fixed` are given."""
    tied = [*fixed, *(dim for rule in rules for dim in _sized_by(rule))]
    everywhere, kept = list(sites(trace.body)), _keeping_contents(trace, arguments.values())
    dims = without(union(*(buffer.dims for buffer in arguments.values())), tied)
    return tuple(filter(None, (_Shard(dim, everywhere, kept).outcome() for dim in dims)))


def _sized_by(rule: Rule) -> Iterator[Dim]:
    if isinstance(rule, Definition | Requirement):
        used = sources(rule.size if isinstance(rule, Definition) else rule.value)
        yield from (source.name for source in used if source.kind == "size")
    if isinstance(rule, Definition):
        yield rule.dim
    elif isinstance(rule, Factoring):
        yield from (rule.whole, *rule.parts)
    elif isinstance(rule, Selection):
        yield from filter(None, (rule.dim, rule.into))


def _keeping_contents(trace: Program, arguments: Collection[Buffer]) -> set[Buffer]:
    """The memories whose contents before the call matter. Arguments of one shape may be one tensor."""
    plain = (op for op in trace.body.ops if type(op) is Write)
    replaced = {op.buffer for op in plain if uniform_value(op.mask)}
    replaced -= {op.reads for op in trace.body.walk()}
    replaced -= {x for x in arguments for other in arguments if x is not other and {*x.dims} == {*other.dims}}
    return {*arguments} - replaced | {*trace.buffers()} - trace.written()


class _Facts(Flag):
    """What a shard's value is, beside the value that one process would compute. Zeros are all of these."""

    LOCAL = auto()
    """The same, at the shard's own positions."""
    WHOLE = auto()
    """The same in every shard, and so LOCAL too."""
    FACTOR = auto()
    """The same in every shard that is not empty. It may scale a term, as an empty shard's is 0."""
    TERM = auto()
    """The shards' values add up to it. In a loop over the dimension, it is a sum over the tile."""


_NONE, _LOCAL, _TERM = _Facts(0), _Facts.LOCAL, _Facts.TERM
_SAME = _LOCAL | _Facts.WHOLE | _Facts.FACTOR
_ALL = _SAME | _TERM


def _common(facts: Iterable[_Facts]) -> _Facts:
    return reduce(operator.and_, facts, _ALL)


def _product(a: _Facts, b: _Facts) -> _Facts:
    is_term = (_TERM in a and _Facts.FACTOR in b) or (_TERM in b and _Facts.FACTOR in a)
    return a & b & _SAME | (_TERM if is_term else _NONE)


def _keeps_sums(source: DType, result: DType) -> bool:
    """A term of integers may have wrapped, which only a type that is no wider hides."""
    if source.is_floating_point:
        return result.is_floating_point
    return not result.is_floating_point and result.itemsize <= source.itemsize


def _is_size(op: Op, dim: Dim) -> bool:
    return isinstance(op, Parameter) and (op.source.kind, op.source.name) == ("size", dim)


def _asks_for_positions(op: Op, dim: Dim) -> bool:
    """Whether it is `size > 0`, with which a derived gradient guards the factors of a sum."""
    return is_call(op, "gt") and _is_size(op.operands[0], dim) and uniform_value(op.operands[1]) == 0


class _Shard:
    def __init__(self, dim: Dim, everywhere: Sequence[Site], kept: Collection[Buffer]) -> None:
        self._dim, self._sites = dim, everywhere
        self._facts: dict[Op | Buffer, _Facts] = {x: _LOCAL if dim in x.dims else _SAME for x in kept}
        self._loop_of: dict[Op, Reduction] = {}
        """For each value that is made in a loop over the dimension, that loop."""
        for site in everywhere:
            if loop := next((loop for loop in site.loops if loop.body.dim == dim), None):
                inner = site.op.body.arguments if isinstance(site.op, RegionOp) else ()
                self._loop_of |= dict.fromkeys((site.op, *inner), loop)
        self._has_changed = True

    def outcome(self) -> Parallel | None:
        while self._has_changed:
            self._has_changed = False
            for site in self._sites:
                self._visit(site)
        written = {op.writes: self._facts[op.writes] for op, _ in self._sites if op.writes}
        if not all(facts & (_LOCAL | _TERM) for facts in written.values()):
            return None
        return Parallel(self._dim, frozenset(x.name for x, facts in written.items() if facts == _TERM))

    def _limit(self, x: Op | Buffer, facts: _Facts) -> None:
        facts &= _LOCAL if self._dim in x.dims else _ALL if x.dtype in _SUMMABLE else _SAME
        old = self._facts.get(x, _ALL)
        self._facts[x] = old & facts
        self._has_changed |= old not in facts

    def _of(self, x: Op | Buffer, user: Op) -> _Facts:
        """A term from outside a loop over the dimension would be counted once for each trip."""
        facts = self._facts.get(x, _ALL)
        return _NONE if facts == _TERM and user in self._loop_of and x not in self._loop_of else facts

    def _visit(self, site: Site) -> None:
        op = site.op
        if isinstance(op, Reduction):
            self._visit_loop(op)
        elif isinstance(op, Write):
            self._limit(op.buffer, self._stored(op, site) if all(map(self._follows, site.loops)) else _NONE)
        else:
            self._limit(op, self._computed(op, site))

    def _follows(self, loop: Reduction) -> bool:
        """Whether a shard's rows take the trips that they would in one process."""
        if loop.body.dim == self._dim:
            return loop.covers_dim
        return all((_LOCAL if self._dim in x.dims else _SAME) in self._of(x, loop) for x in loop.controls)

    def _visit_loop(self, loop: Reduction) -> None:
        is_across = loop.body.dim == self._dim
        self._limit(loop.position, _NONE if is_across else _SAME)
        for init, carried, yielded in zip(loop.init_args, loop.iter_args, loop.body.yields):
            facts = self._of(init, loop) & self._of(yielded, loop)
            self._limit(carried, facts if self._follows(loop) and not is_across else _NONE)

    def _computed(self, op: Op, site: Site) -> _Facts:
        operands = [self._of(x, op) for x in op.operands]
        match op:
            case Constant():
                return _SAME if op.value else _ALL
            case Parameter():
                return _NONE if _is_size(op, self._dim) else _SAME
            case Index():
                return _NONE if self._dim in op.dims else _SAME
            case GetResult(source=Reduction() as loop):
                if loop.body.dim != self._dim:
                    return self._of(loop.iter_args[op.res_idx], op)
                is_sum = loop.covers_dim and self._only_adds(loop, op.res_idx)
                return self._of(loop.init_args[op.res_idx], op) & _TERM if is_sum else _NONE
            case Read() | Take():
                source = self._of(op.source if isinstance(op, Take) else op.buffer, op)
                address = self._address(op, site)
                return source if _SAME in address else source & address
            case Previous():
                return self._of(op.buffer, op) & _SAME
            case Contraction():
                return self._contracted(op, operands)
            case Elementwise() if _asks_for_positions(op, self._dim):
                return _Facts.FACTOR
            case Elementwise():
                return self._combined(op.function, operands)
            case Scan(dim=along) | Sorted(along=along):
                return _NONE if along == self._dim else _common(operands) & _SAME
            case Cast():
                is_kept = _keeps_sums(op.source.dtype, op.dtype) or operands[0] == _ALL
                return operands[0] if is_kept else operands[0] & _SAME
            case Broadcast() | Reshape() | Stage():
                return operands[0]
        return _common(operands) & _SAME

    def _combined(self, function: str, operands: Sequence[_Facts]) -> _Facts:
        match function, operands:
            case "add" | "sub" | "neg", _:
                return _common(operands)
            case "mul", [a, b]:
                return _product(a, b)
            case "div", [a, b]:
                return _product(a, b & _SAME)
            case "fma", [a, b, c]:
                return _product(a, b) & c
            case "where", [condition, a, b]:
                return _product(a & b, condition & _SAME)
        return _common(operands) & _SAME

    def _contracted(self, op: Contraction, operands: Sequence[_Facts]) -> _Facts:
        terms = reduce(_product, operands)
        is_sum = combining_function(op) == "add"
        if self._dim in op.contracted:
            return _TERM if is_sum and _LOCAL in terms else _NONE
        is_linear = is_sum and all(_keeps_sums(x.dtype, op.dtype) for x in op.inputs)
        return terms if is_linear else terms & _SAME

    def _address(self, op: Read | Write | Take, site: Site) -> _Facts:
        """Of the positions and the mask. The dimension may only be taken at its own position."""
        given = dict(op.positions) if isinstance(op, Indexed) else {}
        if self._dim in given and self._dim not in site.sliced:
            return _NONE
        facts = _SAME if given.pop(self._dim, None) is None else _LOCAL
        masks = [op.mask] if hasattr(op, "mask") else []
        return facts & _common(self._of(x, op) for x in (*given.values(), *masks))

    def _stored(self, op: Write, site: Site) -> _Facts:
        address, value = self._address(op, site), self._of(op.value, op)
        address &= _common(self._of(x, op) for x in filter(None, [getattr(op, "expected", None)]))
        if self._dim in op.buffer.dims:
            return address & value
        is_sum, loop = atomic_of(op) == "add", self._loop_of.get(op)
        if self._dim in site.space or (loop and loop.step == 1 and _LOCAL in value):
            return _TERM if is_sum and _LOCAL in address & value else _NONE
        if _SAME not in address:
            return _NONE
        if loop:
            return value & _TERM if is_sum else _NONE
        # Where several values meet in an element, the shards might not keep the same one.
        at = op.indexing.at if isinstance(op, Indexed) else ()
        is_sole = not atomic_of(op) and not without(at, site.sliced) and not without(site.space, reach(op))
        return value if is_sum or is_sole else value & _SAME

    def _only_adds(self, loop: Reduction, res_idx: int) -> bool:
        """Whether each trip adds to that iter_arg its tile's term, and does nothing else to it."""
        value = loop.body.yields[res_idx]
        while value is not loop.iter_args[res_idx]:
            if value not in self._loop_of:
                return False
            if isinstance(value, Broadcast) or (
                isinstance(value, Cast) and _keeps_sums(value.source.dtype, value.dtype)
            ):
                value = value.source
            elif is_call(value, "add", "sub") and self._is_term(value.operands[1], value):
                value = value.operands[0]
            elif is_call(value, "add") and self._is_term(value.operands[0], value):
                value = value.operands[1]
            elif isinstance(value, GetResult) and isinstance(inner := value.source, Reduction):
                if not self._follows(inner) or not self._only_adds(inner, value.res_idx):
                    return False
                value = inner.init_args[value.res_idx]
            else:
                return False
        return True

    def _is_term(self, x: Op, user: Op) -> bool:
        """With a step of 1, the shards' trips together are those of one process."""
        facts = self._of(x, user)
        return _TERM in facts or (_LOCAL in facts and self._loop_of[user].step == 1)
