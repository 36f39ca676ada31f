"""A kernel of floats in the writing, and the operands that its statements draw."""

from dataclasses import dataclass

from ..draft import Draft, Loop
from ..values import Value, points, union, without, working

_SIZES = [3, 2, 4, 5, 1, 3, 2, 4, 7, 8, 9, 5, 16, 17, 6, 33, 0]
_LARGE_SIZES = [130, 150, 129, 200, 256, 257, 65, 300, 1030]
_MOST_POINTS = 1 << 17  # each value is computed several times over, in f64


@dataclass
class OpenLoop(Loop):
    is_sliced: bool = False
    """Whether it is a `wave.loop`."""
    within: Value | None = None
    """Which positions are within its bounds, if it has any."""


class Sketch(Draft):
    """Values in the pool are of the `wide` dtype. Most tensors hold few distinct numbers, which tie."""

    def __post_init__(self):
        dims, large = "MNKL"[: self.integer(2, 4)], self.choose([0, 0, 2, 0, 2, 1])
        for place, dim in enumerate(dims):
            self.sizes[dim] = self.choose(_LARGE_SIZES[: 9 - place] if place < large else _SIZES)
        if self.chance(25):
            self.sizes["N"] = self.sizes["M"]  # for `rename`
        if self.chance(20) and points(self.sizes, factors := self.some(self.sizes, 2, 2)) <= 1024:
            self.merged, self.sizes["P"] = factors, self.sizes[factors[0]] * self.sizes[factors[1]]
        self.narrow = self.choose(["f64", "f64", "f32", "f64", "f32", "f16", "bf16"])
        self.wide, self.has_specials = working(self.narrow), False
        self.memories, self.declarations, self.leaves = [], [], []

    def fits(self, *groups):
        return points(self.sizes, union(*groups, self.looped, self.rows())) <= _MOST_POINTS

    @property
    def sliced(self):
        return tuple(loop.dim for loop in self.loops if loop.is_sliced)

    @property
    def present(self):
        """The dimensions that a value may have."""
        return without(self.sizes, self.sliced)

    def whole(self, x):
        """Those along which the elements of `x` may be moved."""
        return without(x.dims, self.looped + self.rows(x.dims))

    def name(self):
        return f"v{next(self.names)}"

    def value(self, text, *groups):
        return Value(text, union(*groups), self.wide, 0)

    def filled(self, dims, number, dtype=None):
        return self.value(
            f"wave.Register[{', '.join([*dims, f'wave.{dtype or self.wide}'])}]({number})", dims
        )

    def leaf(self, dims, fractions=40):
        """A new float tensor, which may require grad. `fractions` is their chance, in percent."""
        dtype = self.narrow if self.chance(80) else self.wide
        memory = self.tensor(dims, dtype, values=(-2, 2))
        annotation, tensor = self.parameters[memory.text]
        self.parameters[memory.text] = annotation, tensor._replace(has_fractions=self.chance(fractions))
        self.leaves.append(memory.text)
        return memory

    def scalar(self):
        """One that is given as a tensor."""
        memory, annotation = self.leaf(()), self.choose(["float", f"wave.{self.wide}"])
        self.parameters[memory.text] = annotation, self.parameters[memory.text][1]
        return self.value(f"{memory}.to(wave.{self.wide})")

    def loaded(self, memory, options="", dims=None):
        text = f"wave.read({memory}{options})" + f".to(wave.{self.wide})" * (memory.dtype != self.wide)
        return self.value(text, without(memory.dims, self.sliced) if dims is None else dims)

    def operand(self, having=(), within=None, beside=()):
        """It has the dimensions `having`, none outside `within`, and not too many points with `beside`."""
        allowed = union(having, self.present if within is None else without(within, self.sliced))

        def suits(x):
            return set(having) <= set(x.dims) <= set(allowed) and self.fits(x.dims, beside)

        if (found := self.pick(suits)) is not None:
            return found
        known = [x for x in map(self.loaded, self.inputs) if suits(x)]
        if known and (self.is_full or self.chance(35)):
            return self.choose(known)
        dims = self.dims(having, [dim for dim in allowed if self.fits(having, beside, [dim])])
        dims = dims if self.fits(dims, beside) else tuple(having)
        if self.is_full:
            terms = " + ".join(f"wave.index({dim}) * {self.integer(1, 3)}" for dim in dims) or "1"
            return self.value(f"wave.cast(({terms}) % 5 - 2, wave.{self.wide})", dims)
        if not having and self.chance(8):
            return self.scalar()
        steps = [dim for dim in self.sliced if dim in self.sizes and self.chance(75)]
        self.inputs.append(self.leaf(self.some((*dims, *steps), 9, 9)))
        return self.loaded(self.inputs[-1])

    def condition(self, within=None, beside=()):
        allowed = self.present if within is None else without(within, self.sliced)
        dims = self.some([dim for dim in allowed if self.fits(beside, [dim])], 1, 2)
        dims = dims if self.fits(beside, dims) else dims[:1]
        kind = self.choose(["positions", "value", "positions", "length", "window", "value", "given"])
        relation = self.choose(["<=", "<", ">", ">=", "!=", "=="])
        if not dims or kind == "value" or (self.is_full and kind in ("length", "given")):
            x = self.operand(within=allowed, beside=beside)
            return self.value(f"({x} {relation} {self.integer(0, 1)})", x.dims)
        if kind == "given":
            return self.value(f"wave.read({self.tensor(dims, 'i1')})", dims)
        here, size = f"wave.index({dims[0]})", self.sizes[dims[0]]
        limit = f"wave.index({dims[1]})" if dims[1:] else f"{dims[0]} // 2"
        if kind == "length":
            limit = f"wave.read({self.tensor(dims[1:], 'i64', values=(min(size, 1), size))})"
        if kind == "window":
            return self.value(f"(({here} <= {limit}) & ({here} > {limit} - {1 + size // 3}))", dims)
        return self.value(f"({here} {relation} {limit} + {self.integer(0, 1)})", dims)

    def positions(self, size, within=None, beside=()):
        """Integers that are mostly from 0 to `size`, and sometimes just outside."""
        allowed = self.present if within is None else without(within, self.sliced)
        dims = self.some([dim for dim in allowed if self.fits(beside, [dim])], 1, 2)
        dims = dims if self.fits(beside, dims) else dims[:1]
        kind = self.choose(["affine", "read", "affine", "read", "wrapped", "scalar"]) if dims else "scalar"
        steps = tuple(dim for dim in self.sliced if dim in self.sizes and self.chance(50))
        if kind == "scalar":
            at = self.integer(-1, size + 1)
            given = self.parameter("int", at) if self.chance(50) else str(at)
            return self.value(f"(wave.index({steps[0]}) - {self.integer(0, 2)})" if steps else given)
        if kind == "read" and not self.is_full:
            return self.value(f"wave.read({self.tensor(dims + steps, 'i64', values=(-1, size))})", dims)
        strides = [self.choose([1, 1, 1, 2, -1, 0]) for _ in dims]
        terms = " + ".join(f"wave.index({dim}) * {stride}" for dim, stride in zip(dims, strides))
        text = f"({terms} + {self.integer(-2, 2) + (size - 1) * (-1 in strides)})"
        return self.value(f"({text} % {size + 1})" if kind == "wrapped" else text, dims)
