"""Statements that reduce, multiply matrices, scan and select, alone and as the usual formulas."""

from ..operands import is_reducible
from ..values import points, spelled, union, without
from .pointwise import spoiled, unary

# The combining function, and the values to scan. `u` varies along the dimension, and `c` does not.
_SCANS = [
    ("lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])", "(wave.sigmoid({u}), {x})", "[1]"),
    ("lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])", "(wave.clamp({u}, -1, 1), {x})", "[1]"),
    ("lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])", "(wave.cos({u}), {x})", "[0]"),
    ("lambda p, q: p * q", "wave.clamp({x}, -1, 1)", ""),
    ("wave.maximum", "{x} + wave.sin(wave.index({dim}).to({x}.dtype))", ""),  # how ties share is not fixed
    ("lambda p, q: wave.log(wave.exp(p) + wave.exp(q))", "wave.sin({x})", ""),
    ("lambda p, q: (p[0] | q[0], wave.where(q[0], q[1], p[1] + q[1]))", "({u} > 0, {x})", "[1]"),
    ("lambda p, q: p + q + {c}", "{x}", ""),
]


def reducible_dims(draft, dims, most=1):
    return draft.some([dim for dim in dims if is_reducible(draft, [dim])], 1, most)


def damping(draft, dims):
    """A power of two that keeps a sum over `dims` about as large as its terms."""
    return 0.5 ** (points(draft.sizes, dims).bit_length() // 2)


def reduced(draft, function, x, dims, init=None):
    draft.serial.update(dims)
    if function == "prod":
        x = x.but(f"wave.clamp({x}, -1, 1)" if draft.chance(50) else f"(1 + wave.sin({x}) * 0.125)")
    elif function == "sum" and points(draft.sizes, dims) > 8:
        x = x.but(f"{x} * {damping(draft, dims)}")
    text = f"wave.{function}({x}, {f'{init}, ' if init else ''}dim={spelled(dims)})"
    return draft.value(text, without(union(x.dims, init.dims if init else (), draft.rows(dims)), dims))


def any_function(draft):
    return draft.choose(["sum", "max", "sum", "sum", "min", "max", "prod"])


def reduction(draft):
    x = draft.operand()
    if dims := reducible_dims(draft, x.dims, 2):
        may_be_empty = set(x.dims) & set(draft.looped) or not all(draft.sizes[dim] for dim in dims)
        has_init = may_be_empty or draft.chance(25)
        init = draft.operand(within=without(draft.present, dims), beside=x.dims) if has_init else None
        draft.keep(reduced(draft, any_function(draft), x, dims, init))


def factor(draft, x):
    return x.but(f"{x}.to(wave.{draft.narrow})") if draft.narrow != draft.wide and draft.chance(80) else x


def multiplied(draft, dims, within, acc=None):
    """The product over `dims` of two operands whose other dimensions are `within`."""
    own = [dim for dim in draft.some(within, 2, 2) if draft.fits(dims, [dim])]
    own, operands = own if draft.fits(own) else own[:1], []
    for side in range(2):
        allowed = within if draft.chance(20) else without(within, own[1 - side : 2 - side])
        x = draft.operand(union(dims, own[side : side + 1]), allowed)
        kept = without(union(*(x.dims for x in operands), own, x.dims), dims)
        operands.append(x if draft.fits(kept) else draft.operand(union(dims, own[side : side + 1]), ()))
    a, b = operands
    a, b = (
        factor(draft, a.but(f"({a} * {damping(draft, dims)})") if draft.chance(60) else a),
        factor(draft, b),
    )
    draft.serial.update(dims)
    exact = ", reproducible=True" * (len(dims) == 1 and dims[0] not in draft.looped and draft.chance(5))
    text = f"wave.mma({a}, {b}, {f'{acc}, ' if acc else ''}dim={spelled(dims)}{exact})"
    return draft.value(text, without(union(a.dims, b.dims, acc.dims if acc else (), draft.rows(dims)), dims))


def product(draft):
    newest = draft.pool[-1].dims if draft.pool and draft.chance(70) else ()
    dims = reducible_dims(draft, newest or draft.present, 2 if draft.chance(15) else 1)
    if dims and draft.fits(dims):
        draft.keep(multiplied(draft, dims, without(draft.present, dims)))


def softmax(draft):
    """Scores, perhaps a product's and perhaps masked, and then what attention or a loss does with them."""
    wholes = [dim for dim in without(draft.present, draft.looped + draft.rows()) if draft.sizes[dim]]
    if not (dims := draft.some(wholes[:2] if draft.chance(70) else wholes, 1, 1)) or not draft.fits(dims):
        return
    (dim,), others = dims, without(wholes, dims)
    scores, live = _scores(draft, dim, others)
    if live:
        scores = draft.value(
            f"wave.where({live}, {scores}, {draft.choose(['-math.inf'] * 3 + [-1000])})",
            scores.dims,
            live.dims,
        )
    scores, exp = draft.named(scores), draft.choose(["wave.exp", "wave.exp", "wave.exp2"])
    peak = reduced(draft, "max", scores, dims)
    peak = draft.named(peak.but(f"wave.detach({peak})") if draft.chance(10) else peak)
    weights = draft.named(scores.but(f"{exp}({scores} - {peak})"))
    total = draft.named(peak.but(f"wave.sum({weights}, dim={dim})"))
    kind = draft.choose(["average", "average", "normalised first", "weights", "logsumexp", "all"])
    if kind in ("logsumexp", "all"):
        draft.keep(peak.but(f"{peak} + wave.log({total})"))
    if kind == "weights":
        draft.keep(weights.but(f"{weights} / {total}"))
    elif kind != "logsumexp":
        columns = draft.some([x for x in without(others, scores.dims) if draft.fits(peak.dims, [x])], 1, 1)
        values = draft.operand(
            (dim, *columns) if draft.fits(dims, columns) else dims, others[1:], peak.dims[1:]
        )
        first, last = (
            (f"({weights} / {total})", "") if kind == "normalised first" else (weights.text, f" / {total}")
        )
        text = f"wave.mma({factor(draft, weights.but(first))}, {factor(draft, values)}, dim={dim}){last}"
        if draft.fits(kept := without(union(scores.dims, values.dims), dims)):
            draft.keep(draft.value(text, kept))
    draft.pool += [total, peak][: draft.choose([0, 0, 0, 1, 2])]


def _scores(draft, dim, others):
    """They have `dim`. The second value is their mask, if they get one."""
    rows = tuple(x for x in others[:1] if draft.fits([dim, x]))
    live = draft.named(draft.condition((dim, *rows), (dim, *rows))) if draft.chance(65) else None
    if live and draft.chance(75):  # a row that is masked whole is NaN
        live = draft.named(draft.value(f"{live} | (wave.index({dim}) == 0)", live.dims, [dim]))
    depth = draft.some([x for x in others[1:] if draft.fits([dim, x]) and draft.fits(rows, [x])], 1, 1)
    if not depth or draft.chance(20):
        scores = draft.operand((dim, *rows))
        return spoiled(draft, scores, live) if live and draft.chance(40) else scores, live
    batch = [
        x
        for x in without(others[1:], depth)
        if draft.fits([dim, x], rows, depth) or draft.fits([dim, x], rows)
    ]
    query, key = (draft.operand((*own, *depth), batch[:1]) for own in (rows, [dim]))
    key = spoiled(draft, key, live) if live and draft.chance(30) and draft.fits(key.dims, live.dims) else key
    text = (
        f"(wave.mma({factor(draft, query)}, {factor(draft, key)}, dim={depth[0]}) * {damping(draft, depth)})"
    )
    draft.serial.update(depth)
    scores = draft.value(text, without(union(query.dims, key.dims), depth))
    if draft.chance(30):
        bias = draft.operand(within=scores.dims)
        scores = scores.but(f"({scores} + {bias})")
    return unary(draft, scores) if draft.chance(25) else scores, live


def normalisation(draft):
    x = draft.named(draft.operand())
    if not (dims := draft.some([dim for dim in draft.whole(x) if draft.sizes[dim]], 1, 1)):
        return
    (dim,) = dims
    draft.serial.add(dim)
    if draft.chance(60):
        x = draft.named(x.but(f"{x} - wave.sum({x}, dim={dim}) / {dim}"))
    weight = draft.operand(within=x.dims)
    draft.keep(x.but(f"{x} * wave.rsqrt(wave.sum({x} * {x}, dim={dim}) / {dim} + 0.25) * {weight}"))


def scan(draft):
    x = draft.named(draft.operand())
    bounded = [loop.dim for loop in draft.loops if loop.rows]
    if not (dims := reducible_dims(draft, without(x.dims, (*draft.rows(x.dims), *bounded)))):
        return
    (dim,), order = dims, ", reverse=True" * draft.chance(30)
    draft.serial.add(dim)
    if draft.chance(35):
        draft.keep(x.but(f"wave.cumsum({x}, dim={dim}{order}) * {damping(draft, dims)}"))
        return
    combine, values, result = draft.choose(_SCANS)
    u = draft.operand(dims, x.dims) if "{u}" in values else None
    c = draft.named(draft.operand(within=without(x.dims, dims))) if "{c}" in combine else None
    text = f"wave.scan({combine}, {values}, dim={dim}{order}){result}"
    draft.keep(x.but(text.format(x=x, u=u, c=c, dim=dim)))


def selection(draft):
    x, sizes = draft.named(draft.operand()), draft.sizes
    if not (dims := draft.some([dim for dim in draft.whole(x) if sizes[dim]], 1, 1)):
        return
    (dim,), kept, kind = dims, without(x.dims, dims), draft.choose(["topk", "sort", "topk", "argmax"])
    draft.serial.add(dim)
    counts = [
        count for count in without(draft.present, x.dims + draft.looped) if sizes[count] <= min(sizes[dim], 9)
    ]
    if kind == "sort":
        draft.keep(x.but(f"wave.sort({x}, dim={dim}, descending={draft.chance(50)})[0]"))
    elif kind == "topk" and (into := draft.some([n for n in counts if draft.fits(x.dims, [n])], 1, 1)):
        draft.keep(draft.value(f"wave.topk({x}, dim={dim}, into={into[0]})[0]", kept, into))
    else:
        source = draft.operand(dims, x.dims)
        if dim in draft.whole(source):
            draft.keep(draft.value(f"wave.take({source}, at={{{dim}: wave.argmax({x}, dim={dim})}})", kept))


def window(draft):
    """A convolution or a pooling, with strides, dilation and padding."""
    free = without(draft.present, draft.free)
    if draft.is_full or len(dims := draft.some(free, 3, 3)) < 2 or not draft.fits(dims):
        return
    (out, taps, *channels), source = dims, draft.choose(without(draft.sizes, dims[2:]))
    if not draft.fits([source], channels):
        return
    draft.inputs.append(memory := draft.leaf(draft.some((source, *channels), 2, 2)))
    strides, start = [draft.choose([1, 1, 2, -1, 3]) for _ in range(2)], draft.integer(-2, 2)
    position = f"wave.index({out}) * {strides[0]} + wave.index({taps}) * {strides[1]} + {start}"
    x = draft.loaded(memory, f", at={{{source}: {position}}}", dims)
    if draft.chance(35):
        draft.keep(reduced(draft, draft.choose(["sum", "max"]), x, [taps], draft.filled((), -3)))
        return
    summed = (taps, *channels) if draft.chance(60) else (taps,)
    weights = draft.operand((taps, *channels), without(draft.present, [out]), dims)
    draft.serial.update(summed)
    text = f"wave.mma({factor(draft, x)}, {factor(draft, weights)}, dim={spelled(summed)})"
    text += f" * {damping(draft, summed)}"
    draft.keep(draft.value(text, without(union(dims, weights.dims, draft.rows(summed)), summed)))
