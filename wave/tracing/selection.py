"""`argmax` and `topk`, written in terms of reductions over integer keys, or of a sort."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..errors import WaveError, user_location
from ..ir.core import union, without
from ..ir.dtypes import Number, i64, limits
from ..ops.memory import Read
from . import dimensions, reductions
from .functions import index, minimum, permute, where
from .loops import reduction
from .register import Register, filled, wrap
from .session import current
from .size_guard import symbol
from .size_rules import Selection
from .sorting import keys_of, sorted_positions, sorting_cost, staged
from .symbols import as_dim, as_dims
from .values import as_value

# `topk` ranks the groups of a long row by their maxima, and then only the elements of the best groups.
_GROUP_SIZE = 16
_LEAST_GROUPS_PER_PICK = 2  # with fewer, the best groups are over half of the row, so it is ranked whole


def argmax(x: Any, *, dim: Any) -> Register:
    """The position of the greatest element in the whole of `dim`: the first of equals, and NaN wins."""
    value = as_value(x)
    # The keys are read twice. They are staged, since arithmetic that was done twice might round differently.
    keys = keys_of(wrap(value)) if isinstance(value, Read) else staged(keys_of(wrap(value)))
    greatest = reductions.max(keys, dim=symbol(as_dim(dim)))
    current().require(Selection(as_dim(dim), None, user_location()))
    return _Candidates(keys, index(dim), (dim,), dim).first(keys == greatest)


def topk(x: Any, *, dim: Any, into: Any) -> tuple[Register, Register]:
    """The greatest values along `dim` and their positions, descending along `into`, by `argmax`'s rule."""
    session, value, along, count = current(), as_value(x), as_dim(dim), as_dim(into)
    session.check_not_sliced([along])
    if along not in value.dims or count in value.dims:
        raise WaveError(
            f"topk cannot pick along {along} into {count} from a value over [{', '.join(value.dims)}]",
            "dim= is one of the value's dimensions, and into= is a new one, such as wave.dim makes.",
        )
    session.check_sized(count)
    session.require(Selection(along, count, user_location()))
    kept, rows = staged(wrap(value)), union(without(value.dims, (along,)), session.bound_dims((along,)))
    keys, found = staged(keys_of(kept)), filled(-1, (*rows, count), i64)
    # Groups would lose track of which elements are padding.
    if session.loop_over(along) or session.loop_over(count) or along in session.bound_dims(value.dims):
        found = _ranked(_Candidates(keys, index(dim), (dim,), dim), found, f"{count} rounds", into)
    else:
        found = _ranked_or_sorted(kept, keys, found, dim, into)
    dims = union([count if name == along else name for name in value.dims], rows)
    positions = permute(found, [symbol(name) for name in dims])
    values = _taken(kept, dim, positions, positions >= 0, limits(value.dtype)[0])  # a tile may have too few
    return permute(values, positions.dims), positions


class _Candidates(NamedTuple):
    keys: Register
    positions: Register
    over: tuple[Any, ...]
    """The dimensions along which the candidates compete."""
    end: Any
    """A position from here on stands for no element."""

    def first(self, condition: Register) -> Register:
        return reductions.min(where(condition, self.positions, self.end), dim=self.over)


def _ranked(candidates: _Candidates, found: Register, name: str, count: Any) -> Register:
    """Fills the last dimension of `found` with positions: each round finds the next best candidate."""
    (keys, positions, over, end), (*rows, into) = candidates, found.dims
    least, greatest = limits(keys.dtype)
    start = [filled(greatest, as_dims(rows), keys.dtype), filled(-1, as_dims(rows), i64), found, 0]

    @reduction(dimensions.dim(name, count), init_args=start, step=1)
    def rounds(last_key: Register, last: Register, found: Register, rank: Register) -> tuple[Register, ...]:
        left = (keys < last_key) | ((keys == last_key) & (positions > last))
        key = reductions.max(where(left, keys, least), dim=over)
        position = candidates.first(left & (keys == key))
        return key, position, where((index(into) == rank) & (position < end), position, found), rank + 1

    result: Register = rounds[2]
    return result


def _ranked_or_sorted(x: Register, keys: Register, found: Register, dim: Any, into: Any) -> Register:
    """Splits a long row into groups. The K best elements lie in the K groups with the greatest maxima.

    In a short row each element is a group of its own, and the second ranking has no rounds. Where K is so
    large that the row is better sorted, neither has.
    """
    name, least = f"for {into} of {dim}", limits(keys.dtype)[0]
    is_long = minimum(dim // (_GROUP_SIZE * _LEAST_GROUPS_PER_PICK * into + 1), 1)
    member = dimensions.dim(f"members {name}", 1 + (_GROUP_SIZE - 1) * is_long)
    group = dimensions.dim(f"groups {name}", (dim + member - 1) // member)
    looked_at = into * (group + into * member * is_long)
    is_sorted = minimum(looked_at // (sorting_cost(dim) * dim + 1), 1)
    rounds = into * (1 - is_sorted)

    def members(groups: Register, over: tuple[Any, ...]) -> _Candidates:
        positions = groups + index(member) * group
        return _Candidates(_taken(keys, dim, positions, positions < dim, least), positions, over, dim)

    everything = members(index(group), (member,))
    best = staged(reductions.max(everything.keys, dim=member))
    maxima = _Candidates(best, staged(everything.first(everything.keys == best)), (group,), dim)
    found = _ranked(maxima, found, f"first rounds {name}", rounds)
    finalists = members(found % group, (into, member))
    finalists = finalists._replace(keys=staged(finalists.keys))
    found = _ranked(finalists, found, f"last rounds {name}", rounds * is_long)
    in_order = sorted_positions(x, dim, into, True, f"{dim} for {into}", is_sorted)
    return where(dimensions.dim(f"sorts {name}", is_sorted) > 0, in_order, found)


def _taken(source: Register, dim: Any, positions: Register, exists: Register, fill: Number) -> Register:
    taken = dimensions.taken(as_value(source), {as_dim(dim): as_value(positions)}, as_value(exists))
    return where(exists, wrap(taken), fill)
