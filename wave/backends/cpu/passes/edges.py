"""Makes plain vector loads of reads at clamped, mirrored or wrapped positions.

    read(x, at={N: maximum(index(N) - 1, 0)})

would fetch each element by itself. It becomes a choice between the read at `index(N) - 1` and that at 0,
each under its own range check.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import islice

from ....analysis.dependents import cone
from ....ir.core import Op, Program, Type, union
from ....ir.dtypes import i64, limits
from ....ir.layout import Dim
from ....ir.shapes import Shapes
from ....ops.elementwise import Broadcast, Elementwise, broadcast, is_call
from ....ops.indexed import Gather, reach
from ....ops.leaves import Index, constant_value, index, size
from ....passes.base import Pass
from ....passes.canonicalize import canonicalize

_MOST_STRETCHES = 4  # as many as mirroring at both ends has
_LINEAR = "add", "sub", "neg"
_CHOICES = "minimum", "maximum", "abs", "where"
_SMALL = 1 << 60  # the sum of such a number and a position cannot wrap


def read_in_stretches(program: Program, shapes: Shapes) -> Program:
    if not any(isinstance(op, Gather) and op.indexing.at for op in program.body.walk()):
        return program
    return canonicalize(_Stretches(program, shapes).run())


class _Stretches(Pass):
    def __init__(self, program: Program, shapes: Shapes) -> None:
        super().__init__(program)
        self.shapes = shapes

    def rewrite(self, op: Op) -> Op:
        is_mod = is_call(op, "mod") and op.dtype == i64
        if is_mod and (wrapped := self._wrapped(*self.on_new_operands(op).operands)):
            return self.add(broadcast(wrapped, op.dims))
        if isinstance(op, Gather) and (axis := self.shapes.unit_dim(op.buffer) or "") in op.indexing.at:
            new = self.on_new_operands(op)
            if dim := self._longest_counted(position := new.positions[axis]):
                slopes = [*islice(self._slopes(position, dim), _MOST_STRETCHES + 1)]
                if 1 < len(slopes) <= _MOST_STRETCHES and {*slopes} <= {-1, 0, 1}:
                    return self.add(broadcast(self._read(new, axis, position, dim), op.dims))
        return self.copy(op)

    def _longest_counted(self, position: Op) -> Dim | None:
        """Of the dimensions whose `index` the position follows from, the likeliest to lie along vectors."""
        dims = (x.dims[0] for x in cone([position], position.dims) if isinstance(x, Index))
        return max(dims, key=self.shapes.sizes.__getitem__, default=None)

    def _slopes(self, position: Op, dim: Dim) -> Iterator[int | None]:
        """How far the position moves in a step along `dim`, in each of its stretches."""
        if (choice := _first_choice(position, dim)) is None:
            yield _slope(position, dim)
            return
        for branch in self._as_where(choice)[1:]:
            yield from self._slopes(self._replaced(position, choice, branch, dim), dim)

    def _read(self, op: Gather, axis: Dim, position: Op, dim: Dim) -> Op:
        if choice := _first_choice(position, dim):
            condition, *branches = self._as_where(choice)
            reads = (self._read(op, axis, self._replaced(position, choice, x, dim), dim) for x in branches)
            return self.apply("where", condition, *reads)
        positions = {**op.positions, axis: position}
        mask = reduce(
            lambda a, b: self.apply("and", a, b), map(self._in_range, positions, positions.values())
        )
        new = op.replace(positions=positions, mask=mask)
        return self.add(new.replace(type=Type(union(reach(new), mask.dims), op.dtype)))

    def _in_range(self, axis: Dim, position: Op) -> Op:
        above = self.apply("le", self.constant(0), position)
        return self.apply("and", above, self.apply("lt", position, self._size(axis)))

    def _size(self, dim: Dim) -> Op:
        known = self.shapes.static_size(dim)
        return self.add(size(dim)) if known is None else self.constant(known)

    def _as_where(self, choice: Op) -> tuple[Op, ...]:
        if is_call(choice, "where"):
            return choice.operands
        if is_call(choice, "abs"):
            (x,) = choice.operands
            return self.apply("le", self.constant(0), x), x, self.apply("neg", x)
        # The operand that varies is preferred, so that ranges can decide the comparison.
        a, b = sorted(choice.operands, key=lambda x: -len(x.dims))
        return self.apply("le", *((a, b) if is_call(choice, "minimum") else (b, a))), a, b

    def _replaced(self, root: Op, old: Op, new: Op, dim: Dim) -> Op:
        done = {old: new}
        for op in cone([root], [dim]):
            if op not in done and not done.keys().isdisjoint(op.operands):
                operands = [done.get(x, x) for x in op.operands]
                if isinstance(op, Elementwise):
                    done[op] = self.apply(op.function, *operands)
                elif isinstance(op, Broadcast):
                    done[op] = operands[0]
        return done.get(root, root)

    def _wrapped(self, x: Op, modulus: Op) -> Op | None:
        """`(index + shift) % modulus` as a choice, where the index stays below the modulus."""
        dim = self._longest_counted(x)
        if dim is None or _slope(x, dim) != 1 or self.shapes.sizes[dim] <= 1:
            return None
        if modulus is not self._size(dim) and (constant_value(modulus) or 0) < self.shapes.largest(dim):
            return None
        position = self.add(index(dim))
        shift = self._replaced(x, position, self.constant(0), dim)
        first, known = self.apply("mod", shift, modulus), constant_value(shift)
        if known is not None and abs(known) < _SMALL:
            if fixed := constant_value(modulus):
                first = self.constant(known % fixed)
            return self._rotated(position, first, modulus)
        # A sum that passes the greatest i64 wraps, as if the least one had been added twice.
        least = self.apply("mod", self.constant(limits(i64)[0]), modulus)
        later = self._rotated(least, self._rotated(least, first, modulus), modulus)
        ways = (self._rotated(position, start, modulus) for start in (first, later))
        return self.apply("where", self.apply("le", shift, x), *ways)

    def _rotated(self, a: Op, b: Op, modulus: Op) -> Op:
        """`(a + b) % modulus` of two numbers from 0 to below the modulus."""
        rest = self.apply("sub", modulus, b)
        return self.apply(
            "where", self.apply("lt", a, rest), self.apply("add", a, b), self.apply("sub", a, rest)
        )


def _first_choice(position: Op, dim: Dim) -> Op | None:
    """One from which the position follows by sums and differences alone."""
    pending, seen = [position], set()
    while pending:
        if dim in (op := pending.pop()).dims and op not in seen:
            seen.add(op)
            if is_call(op, *_CHOICES):
                return op
            pending += op.operands * (isinstance(op, Broadcast) or is_call(op, *_LINEAR))
    return None


def _slope(position: Op, dim: Dim) -> int | None:
    slopes: dict[Op, int] = {}
    for op in cone([position], [dim]):
        of = [slopes.get(x, 0) for x in op.operands]
        if isinstance(op, Index):
            slopes[op] = 1
        elif isinstance(op, Broadcast) or is_call(op, "add"):
            slopes[op] = sum(of)
        elif is_call(op, "sub", "neg"):
            slopes[op] = sum(of[:-1]) - of[-1]
        else:
            return None
    return slopes.get(position, 0)
