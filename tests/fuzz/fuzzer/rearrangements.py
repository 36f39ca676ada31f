"""Statements that move a register's elements."""

from .operands import converted, operand, positions
from .values import Value, union, without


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


def take(draft):
    x = operand(draft)
    moved = draft.some(whole_dims(draft, x), 1, 2)
    dims, at = without(x.dims, moved), {}
    for dim in moved:
        at[dim] = positions(draft, draft.sizes[dim], beside=union(dims, x.dims))
        dims = union(dims, at[dim].dims)
    draft.serial.update(moved)
    spelled = ", ".join(f"{dim}: {position}" for dim, position in at.items())
    text = f"wave.take({x}, at={{{spelled}}}, fill={draft.integer(0, 1)})"
    draft.keep(x.but(text, dims=dims, size=max(x.size, 1)))


def restack(draft):
    """Unbinds a short dimension, and stacks some of its slices and perhaps another value."""
    x = operand(draft, exact=True)
    short = [dim for dim in without(whole_dims(draft, x), "P") if 0 < draft.sizes[dim] <= 5]
    if not short:
        return
    dim = draft.choose(short)
    draft.serial.add(dim)
    parts = draft.named(x.but(f"wave.unbind({x}, wave.dim({dim!r}, {draft.sizes[dim]}))"))
    slices = [x.but(f"{parts}[{i}]", dims=without(x.dims, [dim])) for i in range(draft.sizes[dim])]
    other = converted(draft, operand(draft, within=slices[0].dims, exact=True), x.dtype)
    chosen = [slices[-1], *(draft.choose([*slices, *[other] * (not other.error)]) for _ in slices[1:])]
    text = f"wave.stack([{', '.join(map(str, chosen))}], {dim})"
    draft.keep(x.but(text, size=max(x.size, other.size), wild=max(x.wild, other.wild)))


def sort(draft):
    x = operand(draft, exact=True)
    if x.error or not (dims := draft.some(whole_dims(draft, x), 1, 1)):
        return
    draft.serial.update(dims)
    text = f"wave.sort({x}, dim={dims[0]}, descending={draft.chance(50)})"
    draft.keep(
        x.but(f"{text}[0]") if draft.chance(50) else Value(f"{text}[1]", x.dims, "i64", draft.sizes[dims[0]])
    )
