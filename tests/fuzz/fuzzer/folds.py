"""Statements that reduce, multiply matrices, scan and select."""

from .operands import (
    clamped,
    converted,
    factors,
    finite,
    fp8_operand,
    is_reducible,
    operand,
    product_error,
    small,
)
from .values import FP8_PAIRS, Value, Wild, capacity, points, rounded, spelled, union, without, working

_ACCUMULATORS = {"f16": "f32", "bf16": "f32", "i8": "i32", "u8": "i32", "i16": "i32"}


def reducible_dims(draft, dims, most=1):
    return draft.some([dim for dim in dims if is_reducible(draft, [dim])], 1, most)


def reduced(draft, function, x, dims, init=None):
    """`init` has `x`'s dtype. Its dimensions join the result's."""
    terms, dtype = points(draft.sizes, dims), x.dtype
    may_be_empty = any(draft.sizes[dim] == 0 for dim in dims) or bool(set(x.dims) & set(draft.looped))
    start = init or Value("", (), dtype, 0)
    if function in ("max", "min"):
        size, error, wild = max(x.size, start.size), max(x.error, start.error), max(x.wild, start.wild)
        if may_be_empty and init is None:
            size, wild = (size, Wild.INFINITE) if x.is_float else (capacity(dtype), wild)
    elif x.is_float and function == "sum":
        x = small(draft, x) if x.size * terms > min(capacity(dtype), 1 << 22) else x
        if dtype == "f16" and x.size * terms + start.size > 1 << 15:
            return reduced(draft, "max", x, dims, init)
        size, error, wild = (
            x.size * terms + start.size,
            x.error * terms + start.error,
            max(x.wild, start.wild),
        )
    elif x.is_float:
        if x.error or start.error:
            return reduced(draft, "min", x, dims, init)
        x = clamped(x, 1)
        size, error, wild = max(start.size, 1), 0, max(x.wild, start.wild)
    else:
        dtype = dtype if init else "i64"
        size, error, wild = x.size * terms + start.size if function == "sum" else 2**64, 0, Wild.FINITE
    draft.serial.update(dims)
    text = f"wave.{function}({x}, {f'{init}, ' if init else ''}dim={spelled(dims)})"
    kept = without(union(x.dims, start.dims, draft.rows(dims)), dims)
    roundings = terms if function == "sum" and (error or size > capacity(working(dtype))) else 1
    return rounded(Value(text, kept, dtype, size, error, wild), roundings)


def any_function(draft):
    return draft.choose(["sum", "sum", "sum", "max", "max", "min", "prod"])


def reduction(draft):
    x = operand(draft)
    if dims := reducible_dims(draft, x.dims, 2):
        init = None
        if x.dtype != "i1" and draft.chance(25):
            start = operand(draft, within=without(draft.sizes, dims), beside=x.dims, exact=True)
            init = small(draft, converted(draft, start, x.dtype))
        draft.keep(reduced(draft, any_function(draft), x, dims, init))


def factor_dtype(draft):
    return draft.choose(["i8", "i8", "u8", "i16", "i32"] if draft.chance(25) else draft.floats)


def accumulator(dtype):
    return _ACCUMULATORS.get(dtype, dtype)


def multiplied(draft, dims, within, dtype, acc=None):
    """The product over `dims` of two operands of `dtype`, whose other dimensions are `within`."""
    own = [dim for dim in draft.some(within, 2, 2) if draft.fits(dims, [dim])]
    own = own if draft.fits(dims, own) else own[:1]
    is_integer, operands, taken = dtype[0] in "iu", [], union(dims, own)
    formats = draft.choose(FP8_PAIRS) if accumulator(dtype) == "f32" and draft.chance(20) else ()
    for side in range(2):
        mine, others = own[side : side + 1], own[1 - side : 2 - side]
        allowed = within if draft.chance(20) else without(within, others)
        if formats:
            x = fp8_operand(draft, union(dims, mine), allowed, taken, draft.choose(formats))
        else:
            x = operand(draft, union(dims, mine), allowed, taken, exact=is_integer, dtype=dtype)
            x = converted(draft, x, draft.choose(["i8", "u8"]) if dtype in ("i8", "u8") and side else dtype)
        # The language lets a NaN in an operand that rows share reach other rows.
        operands.append(finite(draft, x) if without(draft.rows(dims), x.dims) else x)
        taken = union(taken, x.dims)
    terms, result = points(draft.sizes, dims), accumulator(dtype)
    a, b = factors(draft, *operands, terms, result)
    start = acc or Value("", (), result, 0)
    size, error = a.size * b.size * terms + start.size, product_error(a, b) * terms + start.error
    draft.serial.update(dims)
    text = f"wave.mma({a}, {b}, {acc})" if acc else f"wave.mma({a}, {b}, dim={spelled(dims)})"
    kept = without(union(a.dims, b.dims, start.dims, draft.rows(dims)), dims)
    return rounded(Value(text, kept, result, size, error, max(a.wild, b.wild, start.wild)), terms + 1)


def product(draft):
    """One that follows another mostly takes its result, as the pool's newest value."""
    newest = draft.pool[-1].dims if draft.pool and draft.chance(70) else ()
    dims = reducible_dims(draft, newest or draft.sizes, 2 if draft.chance(15) else 1)
    if dims and draft.fits(dims):
        draft.keep(multiplied(draft, dims, without(draft.sizes, dims), factor_dtype(draft)))


def scan(draft):
    x = operand(draft, exact=True)
    if not (dims := reducible_dims(draft, without(x.dims, draft.rows(x.dims)))):
        return
    (dim,), kind = dims, draft.choose(["cumsum", "maximum", "affine"])
    starts = (loop.start_rows for loop in draft.loops if loop.dim == dim and loop.start_rows)
    dims, terms = union(x.dims, *starts), points(draft.sizes, dims)
    draft.serial.add(dim)
    if draft.chance(30):
        dims, dim = union(dims, draft.rows([dim])), f"{dim}, reverse=True"
    if kind == "cumsum":
        x = small(draft, converted(draft, x, working(x.dtype)))
        dtype = x.dtype if x.is_float else "i64"
        value = x.but(f"wave.cumsum({x}, dim={dim})", dims=dims, dtype=dtype, size=x.size * terms)
        draft.keep(rounded(value, terms))
    elif kind == "maximum":
        draft.keep(x.but(f"wave.scan(wave.maximum, {x}, dim={dim})", dims=dims))
    else:
        x = draft.named(converted(draft, x, "i32"))
        combine = "lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])"
        text = f"wave.scan({combine}, ({x} | 1, {x}), dim={dim})[{draft.integer(0, 1)}]"
        draft.keep(Value(text, dims, "i32", 2**32))


def selection(draft):
    x, sizes = operand(draft, exact=True), draft.sizes
    if not (dims := reducible_dims(draft, [dim for dim in x.dims if sizes[dim]])):
        return
    (dim,), kept = dims, without(union(x.dims, draft.rows(dims)), dims)
    counts = [count for count in without(sizes, (dim, *kept)) if sizes[count] <= min(sizes[dim], 9)]
    counts = [count for count in counts if draft.fits(x.dims, [count])]
    draft.serial.add(dim)
    if not counts or draft.chance(35):
        draft.keep(Value(f"wave.argmax({x}, dim={dim})", kept, "i64", sizes[dim]))
        return
    count = draft.choose(counts)
    text, dims = f"wave.topk({x}, dim={dim}, into={count})", (*kept, count)
    if draft.chance(50):
        draft.keep(Value(f"{text}[1]", dims, "i64", sizes[dim]))
    elif x.is_float:
        draft.keep(x.but(f"{text}[0]", dims=dims, wild=Wild.INFINITE))
    else:
        draft.keep(x.but(f"{text}[0]", dims=dims, size=capacity(x.dtype)))
