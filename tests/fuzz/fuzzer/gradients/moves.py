"""Statements that move elements: within a register, and to and from memory."""

from dataclasses import dataclass, field

from ..rearrangements import renamed
from ..values import Value, points, spelled, union, without
from .folds import damping
from .pointwise import binary, junk_outside, unary


@dataclass
class Made:
    """A memory of `wave.zeros`."""

    value: Value
    accesses: list = field(default_factory=list)
    """For each: the loops around it, its kind, and the dimensions that it takes at their own positions."""

    @property
    def is_read(self):
        return bool(self.accesses) and self.accesses[-1][1] == "read"

    def admits(self, draft, kind, own):
        """Notes the access, unless the step of an open loop would then matter."""
        for loop in (loop for loop in draft.loops if loop.step is None):
            inside = [x[1:] for x in self.accesses if any(loop is other for other in x[0])] + [(kind, own)]
            kinds = {kind for kind, _ in inside}
            if (len(kinds) > 1 or "write" in kinds) and not all(loop.dim in own for _, own in inside):
                return False
        self.accesses.append((tuple(draft.loops), kind, own))
        return True


def _renaming(draft, dims):
    pairs = [(a, b) for a in dims for b in without(draft.present, [a]) if draft.sizes[a] == draft.sizes[b]]
    a, b = draft.choose(pairs or [(None, None)])
    return {} if a is None else {a: b, b: a} if b in dims else {a: b}


def _at(positions):
    return f", at={{{', '.join(f'{dim}: {x}' for dim, x in positions.items())}}}" if positions else ""


def _some_positions(draft, dims, least, beside=()):
    """Positions along some of `dims`, and the dimensions that the access then has."""
    moved = draft.some(dims, least, 2)
    reach, at = without(dims, moved + draft.sliced), {}
    for dim in moved:
        at[dim] = draft.positions(draft.sizes[dim], beside=union(reach, beside))
        reach = union(reach, at[dim].dims)
    return at, reach


def gather(draft):
    known = [x for x in draft.inputs if draft.fits(x.dims)]
    if known and (draft.is_full or draft.chance(50)):
        memory = draft.choose(known)
    elif draft.is_full:
        return
    else:
        draft.inputs.append(memory := draft.leaf(draft.dims()))
    if "P" in memory.dims and set(draft.merged).isdisjoint(memory.dims) and draft.chance(60):
        parts = draft.some(draft.merged, 2, 2)
        if draft.fits(dims := union(without(memory.dims, "P"), parts)):
            memory = memory.but(f"wave.split({memory}, P, {spelled(parts)})", dims=dims)
    names = _renaming(draft, memory.dims)
    if names and draft.chance(50) and draft.fits(renamed(memory, names).dims):
        memory = renamed(memory, names)
    _read(draft, memory, *_some_positions(draft, memory.dims, draft.chance(75)))


def _read(draft, memory, at, dims):
    options = _at(at)
    if draft.chance(25):
        mask = draft.condition(beside=dims)
        options, dims = f"{options}, mask={mask}", union(dims, mask.dims)
    if draft.chance(30):
        options += f", fill={draft.operand(within=()) if draft.chance(40) else 1}"
    draft.keep(draft.loaded(memory, options, dims))


def take(draft):
    x = draft.operand()
    moved = draft.some(draft.whole(x), 1, 2)
    dims, at = without(x.dims, moved), {}
    for dim in moved:
        at[dim] = draft.positions(draft.sizes[dim], beside=union(dims, x.dims))
        dims = union(dims, at[dim].dims)
    if moved:
        draft.serial.update(moved)
        draft.keep(draft.value(f"wave.take({x}{_at(at)}, fill={draft.integer(0, 1)})", dims))


def rename(draft):
    x = draft.operand()
    names = _renaming(draft, x.dims)
    if names and names.keys() <= set(draft.whole(x)) and draft.fits(renamed(x, names).dims):
        draft.serial.update(names)
        draft.keep(renamed(x, names))


def restack(draft):
    x = draft.operand()
    if not (dims := draft.some([d for d in without(draft.whole(x), "P") if 0 < draft.sizes[d] <= 5], 1, 1)):
        return
    (dim,), rest = dims, without(x.dims, dims)
    draft.serial.add(dim)
    parts = draft.named(x.but(f"wave.unbind({x}, wave.dim({dim!r}, {draft.sizes[dim]}))"))
    slices = [draft.value(f"{parts}[{i}]", rest) for i in range(draft.sizes[dim])]
    choices = [*slices, draft.operand(within=rest), unary(draft, slices[0])]
    chosen = [slices[-1], *(draft.choose(choices) for _ in slices[1:])]
    draft.keep(
        x.but(f"wave.stack([{', '.join(map(str, chosen))}], {dim})") if draft.chance(75) else slices[-1]
    )


def reshape(draft):
    """Splits or merges P, or else permutes."""
    parts = draft.some(draft.merged, 2, 2)
    old, new = draft.choose([(("P",), parts), (parts, ("P",))])
    is_whole = set(old).isdisjoint(draft.looped + draft.rows()) and set(new).isdisjoint(draft.sliced)
    if parts and is_whole and draft.fits(old) and draft.fits(new):
        x = draft.operand(old, without(draft.present, new))
        call = f"split({x}, P, {spelled(parts)})" if "P" in old else f"merge({x}, {spelled(parts)}, P)"
        draft.keep(draft.value(f"wave.{call}", without(x.dims, old), new))
    else:
        x = draft.operand()
        draft.keep(x.but(f"wave.permute({x}, {spelled(draft.some(x.dims, 9, 9))})"))


def made(draft, having=()):
    """A memory of the kernel's own, which is new unless an earlier one has those dimensions."""
    known = [x for x in draft.memories if set(having) <= set(x.value.dims) and draft.fits(x.value.dims)]
    if known and (len(draft.memories) > 2 or draft.chance(60)):
        return draft.choose(known)
    dims = draft.some(draft.dims(having, least=not having, most=2), 9, 9)
    name, dtype = draft.name(), draft.narrow if draft.chance(15) else draft.wide
    draft.declarations.append(f"    {name} = wave.zeros({spelled(dims)}, wave.{dtype})")
    draft.memories.append(Made(Value(name, dims, dtype, 0)))
    return draft.memories[-1]


def write(draft, x=None):
    """Each element is sent one value at most, so that it is fixed which wins."""
    steps = [dim for dim in draft.sliced if dim in draft.sizes and draft.chance(80)]
    needed = union(draft.free, draft.rows())
    if not draft.fits(x.dims if x else (), needed):
        return
    memory = made(draft, union(x.dims if x else (), needed, steps))
    dims, at = without(memory.value.dims, draft.sliced), {}
    if draft.chance(25) and (moved := draft.some(without(dims, needed), 1, 1)):
        (dim,), stride = moved, draft.choose([1, -1, 2])
        start = draft.integer(-2, 2) + (draft.sizes[dim] - 1) * (stride < 0)
        at[dim] = f"wave.index({dim}) * {stride} + {start}"
        if not draft.is_full and draft.chance(40):
            at[dim] = f"wave.read({draft.tensor([dim], 'i64', values=(-1, draft.sizes[dim]), distinct=True)})"
    if memory.admits(draft, "write", without(dims, at)):
        x, mask = _sent(draft, x, dims, ())
        draft.line(f"wave.write({x}, {memory.value}{_at(at)}{mask})")


def _sent(draft, x, within, having):
    """A value, and perhaps the mask that leaves out some of it."""
    if not draft.chance(30):
        return x or draft.operand(having, within), ""
    live = draft.named(draft.condition(within, within))
    return x or junk_outside(draft, live, within, having), f", mask={live}"


def atomic(draft):
    memory, function = made(draft), draft.choose(["add", "add", "add", "max", "min"])
    at, reach = _some_positions(draft, memory.value.dims, draft.chance(60))
    within = union(
        reach, draft.free, [dim for dim in draft.some(draft.present, 0, 1) if draft.fits(reach, [dim])]
    )
    is_narrow = memory.value.dtype != draft.wide  # each addition would round
    if not is_narrow and memory.admits(draft, function, without(memory.value.dims, at)):
        x, mask = _sent(draft, None, within, draft.free)
        scale = f" * {damping(draft, within)}" * (points(draft.sizes, within) > 64)
        draft.line(f"wave.atomic_{function}({x}{scale}, {memory.value}{_at(at)}{mask})")


def read_back(draft):
    if not (known := [x for x in draft.memories if draft.fits(x.value.dims)]):
        return
    memory = draft.choose(known)
    at, dims = _some_positions(draft, memory.value.dims, 1) if draft.chance(40) else ({}, None)
    dims = without(memory.value.dims, draft.sliced) if dims is None else dims
    if memory.admits(draft, "read", without(memory.value.dims, at)):
        _read(draft, memory.value, at, dims)


def side_effect(draft):
    """An argument that no result depends on. The backward must not add to it again."""
    if draft.loops or not draft.has_room_for_output:
        return
    x = draft.operand()
    memory = draft.tensor(x.dims, draft.wide, is_written=True, values=(-2, 2))
    draft.tolerances[memory.text] = None
    draft.line(f"wave.{draft.choose(['atomic_add', 'write', 'atomic_max'])}({x}, {memory})")


def replaced_state(draft):
    """An argument that is read and then overwritten. The backward must see what it held."""
    if draft.loops or not draft.has_room_for_output:
        return
    x = draft.operand()
    memory = draft.tensor(x.dims, draft.wide, is_written=True, values=(-2, 2))
    draft.tolerances[memory.text] = None
    before = draft.named(draft.loaded(memory))
    draft.line(f"wave.write({before} + 1, {memory})")
    draft.keep(binary(draft, x, before))


def unusual_input(draft):
    """A constant, or a tensor that is given a second time."""
    known = [x for x in draft.inputs if draft.fits(x.dims) and points(draft.sizes, x.dims) <= 4096]
    if not known or draft.is_full:
        return
    memory = draft.choose(known)
    annotation, tensor = draft.parameters[memory.text]
    constant = f"wave.constant({tensor._replace(seed=0)}.plain(), {spelled(memory.dims)})"
    again = draft.loaded(
        memory.but(draft.parameter(annotation, memory.text) if draft.chance(60) else constant)
    )
    draft.keep(binary(draft, again, draft.operand(beside=again.dims)))


def moved_junk(draft):
    """Junk that is rearranged, scanned or stored before a mask leaves it out."""
    if not (dims := draft.some(without(draft.present, draft.looped + draft.rows()), 1, 1)) or not draft.fits(
        dims
    ):
        return
    (dim,), kind = dims, draft.choose(["stored", "taken", "scanned"])
    live = draft.named(draft.value(f"(wave.index({dim}) < {dim} // 2)", dims))
    x = junk_outside(draft, live, draft.present, dims)
    draft.serial.add(dim)
    if kind == "scanned":
        moved = f"wave.scan(lambda p, q: p * q, wave.cos({x}), dim={dim})"
        moved = moved if draft.chance(50) else f"wave.cumsum({x}, dim={dim})"
    elif kind == "taken":
        moved = f"wave.take({x}, at={{{dim}: wave.index({dim}) {draft.choose(['// 2', '- 1'])}}})"
    elif draft.loops:
        return
    else:
        memory = draft.named(x.but(f"wave.zeros({spelled(x.dims)}, wave.{draft.wide})"))
        draft.line(f"wave.write({x}, {memory})")
        moved = f"wave.read({memory})"
    draft.keep(x.but(f"wave.where({live}, {unary(draft, x.but(moved))}, 0)"))
