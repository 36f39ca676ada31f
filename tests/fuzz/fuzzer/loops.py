"""Loops, and the values that they carry."""

import math

from .accesses import write
from .draft import Loop
from .folds import accumulator, any_function, factor_dtype, multiplied, reduced
from .operands import converted, finite, is_reducible, loaded, operand, positions, small
from .values import Value, Wild, capacity, epsilon, points, spelled, union, without, working

_STEPS = [4, 1, 2, 3, 7, 8, 16, 17, 32, 64, 100, 256]
_MOST_ITERATIONS = 40  # of a nest, as the interpreter takes them one at a time
_ITER_ARG_SIZE = 128


def loop(draft, statements):
    """`statements` writes a body."""
    by_position = draft.chance(30)
    if (head := _head_of_positions(draft) if by_position else _head(draft, draft.chance(55))) is None:
        return
    (opened, options), count = head, draft.choose([1, 2, 0, 1, 2, 3, 4, 5])
    is_count = by_position and draft.chance(20)
    fuel = _fuel(draft, opened) if opened.step and draft.chance(35) else []
    inits, states = _inits(draft, opened, count), None
    if by_position and not is_count and inits and not draft.loops and draft.has_room_for_output:
        states = _zeros_for_states(draft, opened, inits[0])
    names = [f"v{next(draft.names)}" for _ in range(count + 1)]
    options += ", until=lambda *all: all[-1] <= 0" * len(fuel)
    over = draft.sizes[opened.dim] if is_count else opened.dim
    call = f"wave.{'loop' if by_position else 'reduction'}({over}"
    draft.line(f"@{call}, init_args=[{', '.join(map(str, inits + fuel))}]{options})")
    draft.line(f"def {names[-1]}({', '.join(names[:-1] + [f'{names[-1]}_fuel'] * len(fuel))}):")
    with draft.inside(opened):
        outer, args = len(draft.pool), [init.but(name) for init, name in zip(inits, names)]
        if opened.step:
            args = [_carried(arg) for arg in args]
            draft.pool += args
        if not is_count and draft.chance(70):
            draft.keep(_slice(draft, opened.dim) if by_position else operand(draft, [opened.dim]))
        statements(draft, 0, 3)
        yields = [(_any_yield if opened.step else _folded)(draft, arg, args) for arg in args]
        unused = [x for x in draft.pool[outer:] if x.text not in draft.used and x not in args]
        if not args or (unused and draft.chance(60)):
            write(draft, unused[-1] if unused else None)
        if states:
            draft.line(f"wave.write({yields[0]}, {states})")
        draft.line(f"return [{', '.join([*map(str, yields), *[f'{names[-1]}_fuel - 1'] * len(fuel)])}]")
    for i, (arg, yielded) in enumerate(zip(args, yields)):
        if i == 0 or not draft.chance(20):
            result = arg if opened.step else yielded
            draft.pool.append(
                result.but(f"{names[-1]}[{i - (count + len(fuel)) * draft.chance(20)}]", dims=arg.dims)
            )


def softmax(draft):
    """An average weighted by a running softmax, with which GPUs' passes take liberties."""
    if (head := _head(draft, is_fixed=draft.chance(20))) is None:
        return
    (opened, options), dtype = head, draft.choose(draft.floats)
    dim, wide = opened.dim, working(dtype)
    others = without(draft.some(without(draft.sizes, (dim, *opened.rows)), 3, 3), draft.looped)
    rows = opened.rows or others[2:] or others[:1]
    depth, width = [*without(others, rows), None, None][:2]
    columns = tuple(filter(None, [width or depth]))
    if not depth or draft.sizes[dim] > 1100 or not draft.fits([dim, depth], rows, columns):
        return
    peak, total, acc, name = (f"v{next(draft.names)}" for _ in range(4))
    inits = [_filled(rows, wide, "-3e38"), _filled(rows, wide, 0), _filled(union(rows, columns), wide, 0)]
    query = small(draft, converted(draft, operand(draft, (*rows, depth), (), exact=True, dtype=dtype), dtype))
    query, scale = draft.named(query), draft.choose([0.125, 0.3, -0.0625])
    factor = draft.parameter("float", scale) if draft.chance(40) else scale
    draft.line(f"@wave.reduction({dim}, init_args=[{', '.join(inits)}]{options})")
    draft.line(f"def {name}({peak}, {total}, {acc}):")
    with draft.inside(opened):
        key, value = (
            small(draft, converted(draft, operand(draft, dims, (), exact=True, dtype=dtype), dtype))
            for dims in ((dim, depth), (dim, *columns))
        )
        value = finite(draft, value)
        draft.line(f"score = wave.mma({query}, {key}, dim={depth}) * {factor}")
        draft.line(f"peak = wave.max(score, {peak}, dim={dim})")
        draft.line(f"weight, decay = wave.exp(score - peak), wave.exp({peak} - peak)")
        draft.line(f"total = wave.sum(weight, {total} * decay, dim={dim})")
        draft.line(f"return peak, total, wave.mma(weight.to(wave.{dtype}), {value}, {acc} * decay)")
    draft.serial.add(depth)
    terms, scores = (
        points(draft.sizes, [dim]),
        query.size * key.size * points(draft.sizes, [depth]) * abs(scale),
    )
    # In f16 a small weight is rounded to a multiple of 2**-24.
    relative = epsilon(dtype) + epsilon(wide) * (4 * scores + 4 * terms + 64)
    text = f"{name}[2] / {name}[1]"
    draft.keep(Value(text, union(rows, columns), wide, value.size + 1, relative * value.size, Wild.NAN))


def _head(draft, is_fixed):
    """The loop, and its options as text. None if there is no room for one."""
    dims = [dim for dim in without(draft.sizes, draft.looped + draft.rows()) if draft.fits([dim])]
    if not dims or len(draft.loops) == 3:
        return None
    dim = draft.choose(dims)
    iterations = math.prod(_iterations(draft, x.dim, x.step) for x in draft.loops)
    steps = [step for step in _STEPS if iterations * _iterations(draft, dim, step) <= _MOST_ITERATIONS]
    if not steps and iterations > 1:
        return None
    opened = Loop(dim, draft.choose(steps) if is_fixed and steps else None)
    return opened, _order_and_bounds(draft, opened) + (f", step={opened.step}" if opened.step else "")


def _head_of_positions(draft):
    most = _MOST_ITERATIONS // math.prod(_iterations(draft, x.dim, x.step) for x in draft.loops)
    dim = f"T{len(draft.sizes.unlisted)}"
    draft.sizes.unlisted[dim] = min(draft.choose([3, 1, 2, 5, 8, 17, 40, 0]), most)
    if len(draft.loops) == 3 or not draft.fits([dim]):
        return None
    return (opened := Loop(dim, 1)), _order_and_bounds(draft, opened)


def _order_and_bounds(draft, opened):
    dim, size, options = opened.dim, draft.sizes[opened.dim], ", reverse=True" * draft.chance(25)
    for bound in ("start", "stop"):
        if draft.chance(30 if bound == "stop" else 18):
            x = positions(draft, size, without(draft.sizes, [dim]), union([dim], opened.rows))
            opened.rows, options = union(opened.rows, x.dims), f"{options}, {bound}={x}"
            opened.start_rows = x.dims if bound == "start" else opened.start_rows
    return options


def _fuel(draft, opened):
    """One more init_arg, which counts each row down to its end."""
    beside = union([opened.dim], opened.rows)
    x = positions(
        draft, _iterations(draft, opened.dim, opened.step), without(draft.sizes, [opened.dim]), beside
    )
    opened.until_rows = union(opened.rows, x.dims)
    return [f"{_filled(opened.until_rows, 'i64', 0)} + {x}"]


def _slice(draft, dim):
    if draft.is_full or draft.chance(20):
        return Value(f"wave.index({dim})", (), "i64", draft.sizes[dim])
    memory = draft.tensor(draft.dims([dim]), draft.dtype())
    options = f", at={{{dim}: wave.index({dim}) - 1}}" * draft.chance(20)
    return loaded(draft, memory.but(memory.text, dims=without(memory.dims, [dim])), options)


def _zeros_for_states(draft, opened, init):
    dims = draft.some((opened.dim, *init.dims), 9, 9)
    draft.made.append(
        draft.named(Value(f"wave.zeros({spelled(dims)}, wave.{init.dtype})", dims, init.dtype, 0))
    )
    return draft.made[-1]


def _iterations(draft, dim, step):
    return max(1, -(-draft.sizes[dim] // (step or max(64, draft.sizes[dim] // 64))))


def _inits(draft, opened, count):
    """Several often have one type, so that they can trade places."""
    inits, allowed = [], [dim for dim in without(draft.sizes, [opened.dim]) if draft.fits([dim, opened.dim])]
    rows = union(opened.rows, opened.until_rows)
    for _ in range(count):
        if inits and draft.chance(50):
            like = draft.choose(inits)
            dims, dtype = like.dims, like.dtype
        else:
            dims = draft.dims(rows, allowed, least=draft.chance(85), most=2)
            dims = dims if draft.fits(dims, [opened.dim]) else rows
            dtype = draft.dtype() if draft.chance(50) else accumulator(factor_dtype(draft))
        if draft.chance(35):
            x = small(draft, converted(draft, operand(draft, dims, (), exact=True), dtype))
            inits.append(draft.named(x.but(x.text, dims=dims)))
        else:
            inits.append(
                Value(_filled(dims, dtype, draft.integer(0, 1 if dtype == "i1" else 4)), dims, dtype, 4)
            )
    return inits


def _filled(dims, dtype, value):
    return f"wave.Register[{', '.join([*dims, f'wave.{dtype}'])}]({value})"


def _carried(arg):
    """What holds of it in every iteration of a loop with a fixed step."""
    if arg.is_float:
        return arg.but(arg.text, size=_ITER_ARG_SIZE, wild=Wild.INFINITE)
    return arg.but(arg.text, size=capacity(arg.dtype))


def _any_yield(draft, arg, args):
    kind = draft.choose(["pool", "rotate", "fold", "pool", "rotate", "fold", "same"])
    if kind == "rotate":
        return draft.choose([x for x in args if (set(x.dims), x.dtype) == (set(arg.dims), arg.dtype)])
    x = arg if kind == "same" else _folded(draft, arg, args) if kind == "fold" else _from_pool(draft, arg)
    if x.error:
        return arg
    return small(draft, x) if x.is_float and x.size > _ITER_ARG_SIZE else x


def _from_pool(draft, arg):
    def suits(x):
        return not x.error and is_reducible(draft, without(x.dims, arg.dims), arg.dims)

    if (x := draft.pick(lambda x: suits(x) and draft.fits(x.dims, arg.dims))) is None:
        return arg
    if extra := without(x.dims, arg.dims):
        x = reduced(draft, any_function(draft), x, extra)
    if x.error:
        return arg
    x = converted(draft, x, arg.dtype)
    if set(x.dims) == set(arg.dims) and draft.chance(50):
        return x
    x = small(draft, x) if x.is_float else x
    if not x.dims:  # it would take the dtype of what it meets
        return x.but(_filled(arg.dims, arg.dtype, x), dims=arg.dims)
    return x.but(f"({arg} + {x})", dims=arg.dims, size=arg.size + x.size, wild=max(arg.wild, x.wild))


def _folded(draft, arg, _):
    """The iter_arg with this tile folded in, which comes to the same for any step."""
    dim = draft.looped[-1]
    outer_free = without(draft.free, [dim])

    def suits(x):
        extra = without(x.dims, arg.dims)
        gains = without(draft.rows(extra), union(arg.dims, extra))
        return (
            dim in extra and not gains and set(extra).isdisjoint(outer_free) and draft.fits(x.dims, arg.dims)
        )

    if dim not in draft.sizes or draft.chance(8):
        return arg
    narrow = [x for x in (*draft.floats, "i8", "u8", "i16") if accumulator(x) == arg.dtype]
    if narrow and draft.chance(45):
        return multiplied(draft, (dim,), arg.dims, draft.choose(narrow), arg)
    x = draft.pick(lambda x: suits(x) and (arg.is_float or not x.error))
    x = converted(draft, x or operand(draft, [dim], arg.dims, exact=not arg.is_float), arg.dtype)
    function = any_function(draft)
    if function == "sum" and arg.dtype != working(arg.dtype):
        function = "max"  # each iteration would round it
    return reduced(draft, function, x, without(x.dims, arg.dims), arg)
