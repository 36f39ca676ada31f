"""Statements that read and write memory."""

from .operands import condition, converted, loaded, operand, positions, small
from .rearrangements import renamed, renaming
from .values import STORAGE, Value, Wild, capacity, points, rounded, spelled, union, without

_CHANGING_SIZE = 64


def gather(draft):
    changing = draft.changing if not draft.free and draft.chance(50) else []
    known = [x for x in changing or draft.inputs if draft.fits(x.dims)]
    if known and (changing or draft.is_full or draft.chance(40)):
        memory = draft.choose(known)
    elif draft.is_full:
        return
    else:
        memory = draft.tensor(draft.dims(), draft.dtype())
        if draft.chance(15) and points(draft.sizes, memory.dims) <= 4096:
            _, tensor = draft.parameters.pop(memory.text)
            memory = memory.but(f"wave.constant({tensor}.plain(), {spelled(memory.dims)})")
    if "P" in memory.dims and set(draft.merged).isdisjoint(memory.dims) and draft.chance(60):
        parts = draft.some(draft.merged, 2, 2)
        dims = union(without(memory.dims, "P"), parts)
        if draft.fits(dims):
            memory = memory.but(f"wave.split({memory}, P, {spelled(parts)})", dims=dims)
    if (names := renaming(draft, memory.dims)) and draft.chance(50):
        memory = renamed(memory, names)
    moved = draft.some(memory.dims, 0 if draft.chance(25) else 1, 2)
    dims, at = without(memory.dims, moved), {}
    for dim in moved:
        at[dim] = positions(draft, draft.sizes[dim], beside=dims)
        dims = union(dims, at[dim].dims)
    options, mask = _options(draft, at, dims, None)
    options += f", fill={draft.integer(0, 1)}" if draft.chance(40) else ""
    draft.keep(
        loaded(draft, memory.but(memory.text, dims=union(dims, mask), size=max(memory.size, 1)), options)
    )


def write(draft, x=None):
    """To a memory of its own."""
    x = x or operand(draft)
    if not draft.has_room_for_output or not draft.fits(x.dims):
        return
    dims = draft.dims(x.dims, least=0, most=len(x.dims) + draft.chance(20))
    dims, at = list(draft.some(dims, 5, 5)), {}
    reach = tuple(dims)
    if dims and draft.chance(35):
        # Each position is written once, so the order does not matter.
        place = draft.integer(0, len(dims) - 1)
        along, others = dims[place], without(dims, [dims[place]])
        dims[place] = draft.choose(
            [dim for dim in without(draft.sizes, others) if draft.fits(others, [dim])] or [along]
        )
        at[dims[place]] = _distinct_positions(draft, along, draft.sizes[dims[place]])
    dtype = draft.dtype() if not x.error and draft.chance(25) else x.dtype
    stored = converted(draft, x, dtype)
    if stored.is_float and not stored.error and stored.size <= 1 << 24 and draft.chance(5):
        dtype = draft.choose(STORAGE)
    memory = draft.tensor(dims, dtype, is_written=True)
    draft.tolerances[memory.text] = stored.error
    draft.line(f"wave.write({stored}, {memory}{_options(draft, at, reach, reach)[0]})")


def atomic(draft):
    if not draft.has_room_for_output:
        return
    # Without a loop's own dimension, it would count once for each iteration.
    x = operand(draft, having=draft.free)
    dims = draft.dims(least=0, most=2, within=[dim for dim in draft.sizes if draft.fits(x.dims, [dim])])
    dims = dims if draft.fits(x.dims, dims) else dims[:1]
    moved = draft.some(dims, 0, 1)
    at = {dim: positions(draft, draft.sizes[dim], beside=union(x.dims, dims)) for dim in moved}
    space = union(x.dims, without(dims, moved), *(position.dims for position in at.values()))
    options, mask = _options(draft, at, space, None)
    terms = points(draft.sizes, without(union(space, mask, draft.looped, draft.rows()), without(dims, moved)))
    x, function = (
        converted(draft, x, "i32") if x.dtype == "i1" else x,
        draft.choose(["add", "add", "max", "min", *["and", "or", "xor"] * (not x.is_float)]),
    )
    if x.is_float and function == "add":
        x = small(draft, x)
        if x.error or x.size * terms + 4 > capacity(x.dtype):
            x = converted(draft, x, "f64" if x.dtype == "f64" else "f32")
            x = rounded(x.but(x.text, size=x.size * terms + 4, error=x.error * terms), terms + 1)
    memory = draft.tensor(dims, x.dtype, is_written=True)
    draft.tolerances[memory.text] = x.error
    for _ in range(1 + (function != "add" and draft.chance(20))):
        draft.line(f"wave.atomic_{function}({x}, {memory}{options})")


def tickets(draft):
    """An atomic whose result is used. Each element is sent one value at a time, so the order is fixed."""
    x = operand(draft, having=union(draft.free, draft.rows()), exact=True)
    if not draft.has_room_for_output or x.error or x.dtype == "i1":
        return
    x = draft.named(small(draft, converted(draft, x, {"i64": "i32", "f64": "f32"}.get(x.dtype, x.dtype))))
    functions = [
        "max",
        "min",
        "exchange",
        "compare_exchange",
        *["add", "and", "or", "xor"] * (not x.is_float),
    ]
    memory, function = (
        draft.tensor(draft.some(x.dims, 9, 9), x.dtype, is_written=True),
        draft.choose(functions),
    )
    if function == "compare_exchange" and x.is_float:
        function = "exchange"  # a zero's sign and a NaN's bits are not fixed
    draft.tolerances[memory.text] = 0
    expected = f"{x} & 3, " * (function == "compare_exchange")
    text = f"wave.atomic_{function}({expected}{x}, {memory}{_options(draft, {}, x.dims, x.dims)[0]})"
    draft.keep(x.but(text, size=8 if x.is_float else capacity(x.dtype), wild=max(x.wild, memory.wild)))


def update(draft):
    """Reads or writes a memory that the kernel does both to, at its own positions."""
    needed = draft.free
    known = [x for x in draft.changing if set(needed) <= set(x.dims) and draft.fits(x.dims)]
    if known and draft.chance(75):
        memory = draft.choose(known)
        if memory.text in draft.parameters and not draft.is_full and draft.chance(15):
            annotation, _ = draft.parameters[memory.text]
            memory = memory.but(draft.parameter(annotation, memory.text))
    elif not draft.has_room_for_output:
        return
    else:
        dims, dtype = draft.dims(needed), draft.dtype()
        if not draft.loops and draft.chance(40):
            memory = draft.named(Value(f"wave.zeros({spelled(dims)}, wave.{dtype})", dims, dtype, 0))
            draft.made += [memory] * draft.chance(60)
        else:
            memory = draft.tensor(dims, dtype, is_written=True)
            draft.tolerances[memory.text] = 0
        size = _CHANGING_SIZE if memory.is_float else capacity(memory.dtype)
        memory = memory.but(memory.text, size=size, wild=Wild.INFINITE if memory.is_float else Wild.FINITE)
        draft.changing.append(memory)
    # Under bounds, each row of a memory that lacks them would change it in turn, in no fixed order.
    if without(draft.rows(), memory.dims):
        return
    before = draft.named(loaded(draft, memory))
    x = converted(draft, operand(draft, within=memory.dims, exact=True), memory.dtype)
    if draft.chance(60):
        x = draft.named(small(draft, x))
        x = Value(f"({before} + {x})", memory.dims, x.dtype, capacity("f32"), 0, before.wild)
    x = small(draft, x) if x.is_float and x.size > _CHANGING_SIZE else x
    draft.line(f"wave.write({x}, {memory}{_options(draft, {}, memory.dims, memory.dims)[0]})")
    draft.pool.append(before if draft.chance(50) else draft.named(loaded(draft, memory)))


def _distinct_positions(draft, dim, size):
    if not draft.is_full and draft.chance(40):
        return loaded(draft, draft.tensor([dim], "i64", values=(-1, size + 1), distinct=True))
    stride = draft.choose([1, -1, 2])
    return f"wave.index({dim}) * {stride} + {draft.integer(-2, 2) + (size - 1) * (stride < 0)}"


def _options(draft, at, dims, within):
    """`at=` and perhaps `mask=`, and the mask's dimensions."""
    text = f", at={{{', '.join(f'{dim}: {x}' for dim, x in at.items())}}}" if at else ""
    if not draft.chance(25):
        return text, ()
    mask = condition(draft, within, dims)
    return f"{text}, mask={mask}", mask.dims
