"""Loops of every kind, and the values that they carry."""

import math

from ..values import spelled, union, without
from . import moves
from .folds import any_function, damping, factor, multiplied, reduced
from .pointwise import binary, junk_outside, unary
from .sketch import OpenLoop

_STEPS = [2, 1, 3, 4, 7, 16, 32, 64, 100]
_MOST_TRIPS = 40  # of a nest, as PyTorch takes them one at a time
_MOST_LONE_TRIPS = 150  # enough for a recurrence to need several checkpoints


def loop(draft, statements):
    """`statements` writes a body."""
    if (
        head := _head(draft, draft.choose(["free", "positions", "step", "free", "positions", "count"]))
    ) is None:
        return
    opened, call, options = head
    inits = _inits(draft, opened, draft.choose([1, 2, 1, 0, 1, 2, 3]))
    until, fuel = _until(draft, opened, inits) if opened.step and inits and draft.chance(25) else ("", [])
    name, args = draft.name(), [init.but(draft.name()) for init in inits + fuel]
    draft.line(f"@{call}, init_args=[{', '.join(map(str, inits + fuel))}]{options}{until})")
    draft.line(f"def {name}({', '.join(map(str, args))}):")
    with draft.inside(opened):
        outer, carried = len(draft.pool), args[: len(inits)]
        draft.pool += carried if opened.step else []
        if opened.dim in draft.present and draft.chance(60):
            draft.keep(draft.operand([opened.dim]))
        statements(draft, 0, 3)
        yields = [(_any_yield if opened.step else _folded)(draft, arg, carried) for arg in carried]
        yields = [draft.named(x) for x in yields]
        unused = [x for x in draft.pool[outer:] if x.text not in draft.used] + yields * bool(opened.step)
        if not inits or (unused and draft.chance(50)):
            moves.write(draft, draft.choose(unused) if unused else None)
        draft.line(f"return [{', '.join([*map(str, yields), *(f'{x} - 1' for x in args[len(inits) :])])}]")
    draft.pool += [x.but(f"{name}[{i}]") for i, x in enumerate(inits) if i == 0 or draft.chance(80)]


def online_softmax(draft):
    if (head := _head(draft, draft.choose(["free", "free", "step"]))) is None:
        return
    opened, call, options = head
    dim, others = opened.dim, without(draft.present, (opened.dim, *opened.rows, *draft.looped))
    rows = opened.rows or draft.some([x for x in others if draft.fits([dim, x])], 1, 1)
    depth = draft.some(
        [x for x in without(others, rows) if draft.fits([dim, x]) and draft.fits(rows, [x])], 1, 1
    )
    if not depth or not draft.fits([dim], rows):
        return
    least = -1000 if opened.within else "-math.inf"  # PyTorch has no gradient for a row that is left out
    inits = [draft.filled(rows, least), draft.filled(rows, 0), draft.filled(rows + depth, 0)]
    query, name = draft.named(factor(draft, draft.operand(rows + depth, ()))), draft.name()
    draft.line(f"@{call}, init_args=[{', '.join(map(str, inits))}]{options})")
    draft.line(f"def {name}(peak, total, acc):")
    with draft.inside(opened):
        key, value = (factor(draft, draft.operand((dim, *depth), ())) for _ in range(2))
        scores = f"wave.mma({query}, {key}, dim={depth[0]}) * {damping(draft, depth)}"
        masked = f"wave.where({opened.within}, {scores}, -2000)"  # or PyTorch's exp would overflow there
        draft.line(f"scores = {masked if opened.within else scores}")
        draft.line(f"top = wave.max(scores, peak, dim={dim})")
        draft.line("weights, decay = wave.exp(scores - top), wave.exp(peak - top)")
        draft.line(f"total = wave.sum(weights, total * decay, dim={dim})")
        draft.line(
            f"return top, total, wave.mma({factor(draft, draft.value('weights'))}, {value}, acc * decay)"
        )
    draft.serial.update(depth)
    draft.keep(draft.value(f"{name}[2] / wave.where({name}[1] > 0, {name}[1], 1)", rows, depth))
    draft.pool += [draft.value(f"{name}[1]", rows)] * draft.chance(20)


def running_sum(draft):
    """The iter_arg is used beside the tile, and yet any step gives the same."""
    if draft.loops or (head := _head(draft, "free", is_bounded=False)) is None:
        return
    (opened, call, options), name = head, draft.name()
    (init,) = _inits(draft, opened, 1)
    draft.line(f"@{call}, init_args=[{init}]{options})")
    draft.line(f"def {name}(before):")
    with draft.inside(opened):
        x = draft.named(draft.operand([opened.dim], init.dims))
        sums = draft.value(f"(before + wave.cumsum({x}, dim={opened.dim}{options}))", init.dims, x.dims)
        moves.write(draft, unary(draft, sums))
        draft.line(f"return wave.sum({x}, before, dim={opened.dim})")
    draft.pool.append(init.but(f"{name}[0]"))


def _trips(draft, loop):
    return max(1, -(-draft.sizes[loop.dim] // loop.step)) if loop.step else 1


def _head(draft, kind, is_bounded=True):
    """The loop, the start of its decorator, and its options. None if there is no room for one."""
    most = _MOST_TRIPS // math.prod(_trips(draft, x) for x in draft.loops)
    most = _MOST_LONE_TRIPS if not draft.loops and draft.chance(40) else most
    dims = [dim for dim in without(draft.sizes, draft.looped + draft.rows()) if draft.fits([dim])]
    dims = [dim for dim in dims if kind != "positions" or draft.sizes[dim] <= most]
    if not dims or not most or len(draft.loops) == 3:
        return None
    dim = draft.choose(dims)
    if kind == "count":
        dim = f"C{len(draft.sizes.unlisted)}"
        draft.sizes.unlisted[dim] = min(draft.choose([3, 2, 1, 5, 0, 20]), most)
        opened, call = OpenLoop(dim, 1, is_sliced=True), f"wave.loop({draft.sizes[dim]}"
    elif kind == "positions":
        opened, call = OpenLoop(dim, 1, is_sliced=True), f"wave.loop({dim}"
    else:
        steps = [step for step in _STEPS if draft.sizes[dim] <= step * min(most, _MOST_TRIPS)]
        step = draft.choose(steps) if kind == "step" and steps else None
        opened, call = OpenLoop(dim, step), f"wave.reduction({dim}"
    options = ", reverse=True" * draft.chance(25) + (_bounds(draft, opened) if is_bounded else "")
    return opened, call, options + f", step={opened.step}" * (bool(opened.step) and not opened.is_sliced)


def _bounds(draft, opened):
    dim, options, tests = opened.dim, "", []
    for bound, relation, percent in ("start", ">=", 15), ("stop", "<", 30):
        if draft.chance(percent):
            x = draft.positions(draft.sizes[dim], without(draft.present, [dim]), union([dim], opened.rows))
            x = draft.named(x)
            opened.rows, options = union(opened.rows, x.dims), f"{options}, {bound}={x}"
            tests.append(f"(wave.index({dim}) {relation} {x})")
    if tests and dim in draft.sizes:
        opened.within = draft.value(f"({' & '.join(tests)})", opened.rows, [dim] * (not opened.is_sliced))
    return options


def _inits(draft, opened, count):
    """Several often have the same dimensions, so that they can trade places."""
    inits = []
    allowed = [dim for dim in without(draft.present, [opened.dim]) if draft.fits([dim, opened.dim])]
    for _ in range(count):
        dims = draft.dims(opened.rows, allowed, least=draft.chance(85), most=2)
        dims = dims if draft.fits(dims, [opened.dim]) else opened.rows
        dims = draft.choose(inits).dims if inits and draft.chance(50) else dims
        is_given = draft.chance(45)
        inits.append(
            draft.named(draft.operand(dims, ())) if is_given else draft.filled(dims, draft.integer(0, 1))
        )
    return inits


def _until(draft, opened, inits):
    """The option, and one more init_arg if that counts each row down to its end."""
    rows = tuple(dim for dim in inits[0].dims if all(dim in x.dims for x in inits))
    if draft.chance(50):
        x = draft.positions(_trips(draft, opened), rows)
        opened.until_rows = union(opened.rows, x.dims)
        fuel = draft.value(f"{draft.filled(opened.until_rows, 0, 'i64')} + {x}", opened.until_rows)
        return ", until=lambda *all: all[-1] <= 0", [fuel]
    if set(extra := without(inits[0].dims, rows)) & set(draft.looped):
        return "", []
    opened.until_rows = rows
    draft.serial.update(extra)
    measure = f"wave.max(all[0], dim={spelled(extra)})" if extra else "all[0]"
    return f", until=lambda *all: {measure} > {draft.choose([1.25, 0.25, 2.25])}", []


def _any_yield(draft, arg, args):
    kind = draft.choose(["mix", "recur", "fold", "mix", "rotate", "fold", "junk", "same"])
    within = draft.loops[-1].within
    if kind == "rotate":
        return unary(draft, draft.choose([x for x in args if set(x.dims) == set(arg.dims)]))
    if kind == "same":
        return arg
    if kind == "fold" and draft.looped[-1] in draft.present:
        return _folded(draft, arg.but(f"({arg} * 0.5)") if draft.chance(50) else arg, args)
    if kind == "junk" and within and draft.loops[-1].is_sliced:
        x = junk_outside(draft, within, arg.dims)
    else:
        x = _from_pool(draft, arg)
    if kind == "recur":
        return arg.but(f"{arg} * wave.sigmoid({draft.operand(within=arg.dims)}) + {x}")
    mixed = binary(draft, arg, x)
    return mixed.but(
        f"wave.{draft.choose(['tanh', 'sin'])}({mixed})" if draft.chance(60) else f"{mixed} * 0.5"
    )


def _from_pool(draft, arg):
    def suits(x):
        extra = without(x.dims, arg.dims)
        return set(extra).isdisjoint(draft.free) and not without(draft.rows(extra), union(arg.dims, extra))

    x = draft.pick(lambda x: suits(x) and draft.fits(x.dims, arg.dims)) or draft.operand(within=arg.dims)
    return reduced(draft, "sum", x, extra) if (extra := without(x.dims, arg.dims)) else x


def _folded(draft, arg, _):
    """The iter_arg with this tile folded in, which comes to the same for any step."""
    opened, kind = draft.loops[-1], draft.choose(["tile", "product", "tile", "junk", "inner", "junk", "tile"])
    dim, outer_free = opened.dim, without(draft.free, [opened.dim])

    def suits(x):
        extra = without(x.dims, arg.dims)
        gains = without(draft.rows(extra), union(arg.dims, extra))
        return (
            dim in extra and not gains and set(extra).isdisjoint(outer_free) and draft.fits(x.dims, arg.dims)
        )

    inner = [
        x
        for x in without(draft.sizes, (*draft.looped, *draft.rows(), *arg.dims))
        if draft.fits(arg.dims, [x])
    ]
    if kind == "product":
        return multiplied(draft, (dim,), arg.dims, arg)
    if kind == "inner" and inner and len(draft.loops) < 3:
        other, name, acc = draft.choose(inner), draft.name(), arg.but(draft.name())
        draft.line(f"@wave.reduction({other}, init_args=[{arg}])")
        draft.line(f"def {name}({acc}):")
        with draft.inside(OpenLoop(other, None)):
            x = draft.operand([dim, other], arg.dims)
            draft.line(f"return {reduced(draft, any_function(draft), x, (dim, other), acc)}")
        return arg.but(f"{name}[0]")
    if kind == "junk" and opened.within:
        x = junk_outside(draft, opened.within, arg.dims, [dim])
    else:
        x = draft.pick(suits) or draft.operand([dim], arg.dims)
    return reduced(draft, any_function(draft), x, without(x.dims, arg.dims), arg)
