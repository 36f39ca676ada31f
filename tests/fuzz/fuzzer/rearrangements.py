"""Statements that move a register's elements."""

from .operands import operand
from .values import without


def renaming(draft, dims):
    """A swap of two dimensions of one size, as far as `dims` has them. It is empty if there are none."""
    pairs = [(a, b) for a in dims for b in without(draft.sizes, [a]) if draft.sizes[a] == draft.sizes[b]]
    if not pairs:
        return {}
    a, b = draft.choose(pairs)
    return {a: b, b: a} if b in dims else {a: b}


def renamed(x, names):
    spelled = ", ".join(f"{old}: {new}" for old, new in names.items())
    return x.but(f"wave.rename({x}, {{{spelled}}})", dims=tuple(names.get(dim, dim) for dim in x.dims))


def whole_dims(draft, x):
    """Those along which the elements of `x` may be moved."""
    return without(x.dims, draft.looped + draft.rows(x.dims))


def rename(draft):
    x = operand(draft)
    names = renaming(draft, x.dims)
    if names and names.keys() <= set(whole_dims(draft, x)) and draft.fits(renamed(x, names).dims):
        draft.serial.update(names)
        draft.keep(renamed(x, names))
