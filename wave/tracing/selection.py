"""`argmax` and `topk`, written in terms of reductions over integer keys, or of a sort."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..errors import WaveError, user_location
from ..ir.core import Op, union, without
from ..ir.dtypes import i32, i64, limits
from ..ops.memory import Read
from . import dimensions, reductions
from .functions import clamp, index, maximum, minimum, permute, where
from .loops import reduction
from .register import Register, filled, wrap
from .session import current
from .size_guard import symbol
from .size_rules import Selection
from .sorting import keys_of, levels_of, sorted_positions, sorting_cost, staged
from .symbols import as_dim, as_dims
from .values import as_value

# `topk` ranks the groups of a long row by their maxima, and then only the elements of the best groups.
_LEAST_GROUP_BITS = 5  # fewer groups would not fill vectors
_LEAST_MEMBER_BITS = 2  # with fewer members, two rankings take as long as one of the whole row


def argmax(x: Any, *, dim: Any) -> Register:
    """The position of the greatest element in the whole of `dim`: the first of equals, and NaN wins."""
    value = as_value(x)
    # The keys are read twice. They are staged, since arithmetic that was done twice might round differently.
    keys = keys_of(wrap(value)) if isinstance(value, Read) else staged(keys_of(wrap(value)))
    greatest = reductions.max(keys, dim=symbol(as_dim(dim)))
    current().require(Selection(as_dim(dim), None, user_location()))
    return _Candidates(keys, index(dim), dim, dim).first(keys == greatest)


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
    kept, rows = (
        staged(wrap(value), is_sampled=True),
        union(without(value.dims, (along,)), session.bound_dims((along,))),
    )
    found = filled(-1, (*rows, count), i64)
    # Groups would lose track of which elements are padding.
    if session.loop_over(along) or session.loop_over(count) or along in session.bound_dims(value.dims):
        found = _ranked(
            _Candidates(staged(keys_of(kept)), index(dim), dim, dim), found, f"{count} rounds", into
        )
    else:
        found = _by_groups(kept, found, dim, into)
    dims = union([count if name == along else name for name in value.dims], rows)
    positions = permute(found, [symbol(name) for name in dims])
    exists = positions >= 0  # a tile may have too few
    values = where(exists, wrap(_take(kept, dim, positions, exists)), limits(value.dtype)[0])
    return permute(values, positions.dims), positions


class _Candidates(NamedTuple):
    keys: Register
    positions: Register
    over: Any
    """The dimension along which the candidates compete."""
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


def _by_groups(x: Register, found: Register, dim: Any, into: Any) -> Register:
    """Deals a long row out to groups. The K best elements lie in the K groups with the greatest maxima.

    There are about as many groups as those K have members. In a short row each element is a group of its
    own, and the second ranking takes no time.
    """
    name, rows, levels = f"for {into} of {dim}", found.dims[:-1], levels_of(dim)
    group_bits = maximum((levels + levels_of(into) + 1) // 2, _LEAST_GROUP_BITS)
    is_long = minimum(maximum(levels - group_bits + 1 - _LEAST_MEMBER_BITS, 0), 1)
    member_bits = (levels - group_bits) * is_long
    group = dimensions.dim(f"groups {name}", (1 << group_bits) * is_long + dim * (1 - is_long))
    member = dimensions.dim(f"members {name}", (maximum(dim, 1) - 1) // maximum(group, 1) + 1)
    finalist = dimensions.dim(f"finalists {name}", (into << member_bits) * is_long)
    # Positions must fit the lower half of a sort's keys.
    is_sorted = minimum(2 * into // (sorting_cost(group) + 1), 1) * (1 - minimum(dim // 2**31, 1))

    def keys_at(positions: Register, exists: Register) -> Register:
        keys = keys_of(wrap(_take(x, dim, positions, exists)))
        return where(exists, keys, limits(keys.dtype)[0])

    def best(positions: Register, along: Any, is_wanted: Any) -> Register:
        positions = staged(permute(positions, (*rows, along)))
        entrants = _Candidates(staged(keys_at(positions, positions < dim)), positions, along, dim)
        sorts = is_wanted * is_sorted
        ranked = _ranked(entrants, found, f"rounds of {along}", into * (is_wanted - sorts))
        in_order = sorted_positions(x, dim, into, True, str(along), positions, sorts)
        return where(dimensions.dim(f"sorts of {along}", sorts) > 0, in_order, ranked)

    # All that is computed for each element stays within 32 bits.
    before = index(member) * group
    keys = keys_at(before + index(group), index(group) < clamp(dim - before, 0, group))
    is_greatest = keys == staged(reductions.max(keys, dim=member))
    leaders = reductions.min(where(is_greatest, index(member).to(i32), limits(i32)[1]), dim=member)
    winners = best(index(group) + leaders.to(i64) * group, group, 1)
    bits = wrap(as_value(dimensions.dim(f"bits of members {name}", member_bits)))
    chosen = wrap(_take(winners, into, index(finalist) >> bits, True)) & (group - 1)
    finalists = minimum(chosen + (index(finalist) & (1 << bits) - 1) * group, dim)
    return where(finalist > 0, best(finalists, finalist, is_long), winners)


def _take(source: Register, dim: Any, positions: Register, exists: Register | bool) -> Op:
    """What does not exist means nothing."""
    return dimensions.taken(as_value(source), {as_dim(dim): as_value(positions)}, as_value(exists))
