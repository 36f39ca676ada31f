"""A kernel in the writing: its lines, its arguments, and the values that are in scope."""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from hypothesis import strategies

from .tensors import Tensor
from .values import FLOATS, FRACTIONAL, INTEGERS, Value, Wild, is_float, points, union, without

MOST_POINTS = 1 << 20
MOST_ERROR = 0.02
_MOST_INPUTS = 7
_MOST_TENSORS = 11  # with results and scratch, a launch on a GPU takes 16
_SIZES = [
    *(3, 1, 2, 4, 5, 7, 8, 9, 13, 15, 16, 16, 17, 23, 24, 25),
    *(31, 32, 32, 33, 47, 63, 64, 64, 65, 97, 127, 128, 129, 0),
]
_LONG_SIZES = [257, 255, 256, 385, 521, 1023, 1024, 1025, 4099, 70001, 300007]
_integers = cache(strategies.integers)


@dataclass
class Loop:
    dim: str
    step: int | None
    """With none, the schedule chooses, and the body must be right for any."""
    start_rows: tuple | None = None
    """None if it starts at 0."""
    rows: tuple = ()
    until_rows: tuple = ()


class Sizes(dict):
    """A dimension that only `wave.loop` runs over is not listed, so that no value is drawn with it."""

    def __init__(self):
        self.unlisted = {}

    def __missing__(self, dim):
        return self.unlisted[dim]


@dataclass
class Draft:
    draw: object
    sizes: dict = field(default_factory=Sizes)
    merged: tuple = ()
    """The factors of the dimension P, if there is one."""
    lines: list = field(default_factory=list)
    parameters: dict = field(default_factory=dict)
    """By name, each one's annotation and argument."""
    inputs: list = field(default_factory=list)
    changing: list = field(default_factory=list)
    """The memories that are both read and written."""
    made: list = field(default_factory=list)
    """The memories of `wave.zeros` that are to be returned."""
    tolerances: dict = field(default_factory=dict)
    pool: list = field(default_factory=list)
    used: set = field(default_factory=set)
    loops: list = field(default_factory=list)
    serial: set = field(default_factory=set)
    """Dimensions that are reduced, scanned or looped over."""
    fixed: set = field(default_factory=set)
    """Those with a loop that has step=."""
    names: object = field(default_factory=itertools.count)

    def __post_init__(self):
        for dim in "MNKL"[: self.integer(2, 4)]:
            self.sizes[dim] = self.choose(_LONG_SIZES if self.chance(7) else _SIZES)
        if self.chance(25):
            self.sizes["N"] = self.sizes["M"]  # for `rename`
        if self.chance(25):
            factors = self.some(self.sizes, 2, 2)
            if points(self.sizes, factors) <= 4096:
                self.merged, self.sizes["P"] = factors, self.sizes[factors[0]] * self.sizes[factors[1]]
        self.floats = self.choose([["f32"], ["f16", "f32"], ["bf16", "f32"], FLOATS])
        self.has_specials = self.chance(35)

    def integer(self, least, greatest):
        """From 100 up, Hypothesis mixes in the source's own numbers, and an edit would change each seed."""
        steps = min(greatest - least, 99)
        return least + self.draw(_integers(0, steps)) * (greatest - least) // steps if steps > 0 else least

    def chance(self, percent):
        return self.integer(0, 99) >= 100 - percent

    def choose(self, options):
        options = list(options)
        return options[self.integer(0, len(options) - 1)]

    def some(self, options, least=0, most=3):
        left = list(options)
        count = min(self.integer(least, most), len(left))
        return tuple(left.pop(self.integer(0, len(left) - 1)) for _ in range(count))

    def dtype(self):
        return self.choose([*INTEGERS, "i1"]) if self.chance(35) else self.choose(self.floats)

    def dims(self, having=(), within=None, least=1, most=3):
        dims = tuple(having)
        for dim in self.some(without(self.sizes if within is None else within, having), least, most):
            if len(dims) < max(most, len(having)) and self.fits(dims, [dim]):
                place = self.integer(0, len(dims))
                dims = (*dims[:place], dim, *dims[place:])
        return dims

    def fits(self, *groups):
        return points(self.sizes, union(*groups, self.looped, self.rows())) <= MOST_POINTS

    @property
    def looped(self):
        return tuple(loop.dim for loop in self.loops)

    @property
    def free(self):
        return tuple(loop.dim for loop in self.loops if loop.step is None)

    def rows(self, dims=None):
        """The dimensions of the bounds of the open loops over `dims`, or of all bounds and `until`s."""
        if dims is None:
            return union(*(loop.rows + loop.until_rows for loop in self.loops))
        return union(*(loop.rows for loop in self.loops if loop.dim in dims))

    def line(self, text):
        self.lines.append("    " * (1 + len(self.loops)) + text)

    def named(self, value):
        name = f"v{next(self.names)}"
        self.line(f"{name} = {value}")
        return value.but(name)

    def keep(self, value):
        self.pool.append(self.named(value))

    def pick(self, suits=lambda value: True):
        """Values that nothing uses yet come first, so that little of a kernel is dead. It may be None."""
        found = [x for x in reversed(self.pool) if x.error <= MOST_ERROR and suits(x)]
        unused = [x for x in found if x.text not in self.used]
        if not found or (not unused and self.chance(30)):
            return None
        value = self.choose(found if not unused or self.chance(25) else unused)
        self.used.add(value.text)
        return value

    @contextmanager
    def inside(self, loop):
        outer, self.pool = self.pool, [x for x in self.pool if loop.dim not in x.dims]
        self.loops.append(loop)
        self.serial.add(loop.dim)
        self.fixed |= {loop.dim} if loop.step else set()
        yield
        self.loops.pop()
        self.pool = outer

    @property
    def is_full(self):
        return self.tensor_count >= _MOST_INPUTS

    @property
    def has_room_for_output(self):
        return self.tensor_count < _MOST_TENSORS

    @property
    def tensor_count(self):
        return sum(isinstance(argument, Tensor) for _, argument in self.parameters.values()) + len(self.made)

    def parameter(self, annotation, argument):
        name = f"x{len(self.parameters)}"
        self.parameters[name] = annotation, argument
        return name

    def tensor(self, dims, dtype, is_written=False, values=None, distinct=False, extremes=None):
        """A new Memory argument, as the value that reading it gives."""
        has_fractions = values is None and dtype in FLOATS and not is_written and self.chance(10)
        if values is None:
            is_wide = dtype in INTEGERS and self.chance(30)
            values = (-(2**62), 2**62) if is_wide else (0, 1) if dtype == "i1" else (-4, 4)
        specials = self.integer(0, 3) if self.has_specials and is_float(dtype) else 0
        shape = tuple(self.sizes[dim] for dim in dims)
        layout = self._strides(shape, is_written or distinct), self.choose([0, 0, 0, 0, 1, 3, 16])
        seed = self.integer(0, 255)
        tensor = Tensor(dtype, shape, *layout, values, seed, specials, has_fractions, distinct, extremes)
        parts = [*dims, *([self.choose(["wave.SHARED", "wave.GLOBAL"])] if self.chance(10) else [])]
        name = self.parameter(f"wave.Memory[{', '.join(parts) or '()'}]", tensor)
        size = 2**32 if dtype[0] == "u" and values[0] < 0 else max(map(abs, values))
        wild = Wild.INFINITE if specials else Wild.FINITE
        return Value(name, tuple(dims), dtype, size, FRACTIONAL * has_fractions, wild)

    def _strides(self, shape, is_distinct):
        axes, is_plain = range(len(shape)), not self.chance(45)
        strides, stride = [0] * len(shape), 1
        for axis in reversed(axes) if is_plain else self.some(axes, len(shape), len(shape)):
            kind = "dense" if is_plain else self.choose(["dense"] * 3 + ["padded", "stepped", "expanded"])
            if kind != "expanded" or is_distinct:
                strides[axis] = stride * (2 if kind == "stepped" else 1)
                stride = strides[axis] * max(shape[axis], 1) + (
                    self.choose([1, 8]) if kind == "padded" else 0
                )
        return tuple(strides)
