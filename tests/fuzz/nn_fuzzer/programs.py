"""Writes a random program as a script. Each line is run as it is written, so that its shapes are known."""

import random
import re
import warnings
from typing import NamedTuple

import torch

from . import case
from .inputs import Maker
from .steps import STEPS

_DTYPES = [torch.float32] * 5 + [torch.float64] * 2 + [torch.bfloat16, torch.float16]
_FILLS = ["huge", "tiny", "offset", "ties", "zeros", "constant rows", "nan", "inf", "-inf"]


class Variable(NamedTuple):
    name: str
    shape: tuple
    dtype: torch.dtype | None
    is_input: bool

    def __str__(self):
        return self.name

    def __format__(self, _):
        return self.name

    @property
    def is_float(self):
        return self.dtype is not None and self.dtype.is_floating_point


class Program(NamedTuple):
    inputs: dict[str, str]
    lines: dict[str, str]
    """Like `inputs`, an expression for each name."""
    options: dict[str, object]

    def __str__(self):
        names = ", ".join(self.inputs)
        return "\n".join([
            "def inputs(make):",
            *[f"    {name} = {text}" for name, text in self.inputs.items()],
            f"    return [{names}]\n\n",
            f"def forward(see, {names}):",
            *[f"    {name} = see({text})" for name, text in self.lines.items()],
            f"    return [{', '.join(self.lines)}]\n\n",
            f"OPTIONS = {self.options}\n",
        ])  # fmt: skip

    def simpler(self):
        """Programs with one option fewer, or without a line and those that need it."""
        for option in self.options:
            yield self._replace(options={name: x for name, x in self.options.items() if name != option})
        for dropped in reversed(self.lines):
            gone, lines = {dropped}, {}
            for name, text in self.lines.items():
                if name in gone or gone & _names_in(text):
                    gone.add(name)
                else:
                    lines[name] = text
            if lines:
                yield self._replace(lines=lines).without_unused_inputs()

    def without_unused_inputs(self):
        used = _names_in(" ".join(self.lines.values()))
        return self._replace(inputs={name: text for name, text in self.inputs.items() if name in used})


def _names_in(text):
    return set(re.findall(r"\bx\d+", text))


class Draft:
    def __init__(self, seed, device):
        self.random = random.Random(seed)
        self.inputs, self.lines, self.variables = {}, {}, []
        self.scope = case.NAMES | {"make": Maker(device)}
        self.wildness = self.choose([0, 0, 10, 30])
        self.trains = self.chance(65)
        # On a GPU, a bad index would leave the process without a device.
        self.may_stray = device == "cpu"

    def choose(self, choices):
        return self.random.choice(choices)

    def chance(self, percent):
        return self.random.random() * 100 < percent

    def dim(self, x):
        return self.random.randrange(-len(x.shape), len(x.shape)) if self.chance(50) else -1

    def any_dtype(self):
        return self.choose(_DTYPES)

    def assign(self, text, is_input=False):
        name = f"x{len(self.inputs) + len(self.lines)}"
        (self.inputs if is_input else self.lines)[name] = text
        value = self.scope[name] = eval(text, self.scope)
        shape, dtype = (tuple(value.shape), value.dtype) if torch.is_tensor(value) else ((), None)
        self.variables.append(Variable(name, shape, dtype, is_input))
        return self.variables[-1]

    def input(self, kind, *arguments):
        spelled = ", ".join(map(str, (self.random.randrange(1000), *arguments)))
        return self.assign(f"make.{kind}({spelled})", is_input=True)

    def floats(self, shape, like, fill=None, odd=2, grad=65):
        """`odd` is the chance of another dtype than that of `like`, and `grad` of requiring a gradient."""
        dtype = self.any_dtype() if like is None or self.chance(odd) else like.dtype
        fill = fill or (self.choose(_FILLS) if self.chance(self.wildness) else "normal")
        order = self.random.sample(range(len(shape)), len(shape)) if self.chance(25) else None
        if len(shape) == 4 and self.chance(20):
            order = self.choose([[0, 2, 1, 3], [0, 2, 3, 1]])  # tokens before heads, and channels last
        return self.input("floats", tuple(shape), dtype, repr(fill), order, self.trains and self.chance(grad))

    def indices(self, shape, stop, strays=()):
        stray = self.choose([*[None] * 8, *strays, *[stop, -1] * self.may_stray])
        return self.input("integers", shape, stop, torch.int32 if self.chance(8) else torch.int64, stray)

    def module(self, text, like):
        grad = self.trains and self.chance(70)
        return self.input("module", f"lambda: {text}", like.dtype, self.chance(30), grad)

    def start(self):
        sizes = [self.choose([1, 2, 2, 4, 5]) for _ in range(self.choose([0, 1, 1, 2, 2, 2, 3, 3, 3]))]
        sizes.append(self.choose([1, 6, 8, 8, 16, 33]))
        if self.chance(3):
            sizes[self.random.randrange(len(sizes))] = 0
        x = self.floats(sizes, None)
        return self.assign(f"{x} * 1") if self.chance(70) else x

    def add_step(self, x):
        """Gives the next variable to go on from, or None after a line that PyTorch refuses."""
        (step,) = self.random.choices([*STEPS], [*STEPS.values()])
        before = dict(self.inputs), dict(self.lines), len(self.variables)
        try:
            text = step(self, x)
        except (IndexError, ValueError, AssertionError):  # it needs another rank or width
            text = None
        try:
            if text is not None:
                result = self.assign(text)
                return result if result.is_float and result.shape else x
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            if self.chance(15) or "out of" in str(error):
                return None
        self.inputs, self.lines = before[:2]
        del self.variables[before[2] :]
        return x


def generate(seed, device="cpu"):
    draft = Draft(seed, device)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        x, length = draft.start(), draft.choose([2, 3, 4, 6])
        while x is not None and len(draft.lines) < length:
            x = draft.add_step(x)
    options = {}
    if draft.trains:
        options["gradients"] = draft.choose(["plain"] * 5 + [*case.GRADIENTS])
    if draft.chance(30) or not draft.trains:
        options["setting"] = draft.choose(
            [*case.SETTINGS, *["no_grad", "inference"] * (8 * (not draft.trains))]
        )
    if draft.chance(12):
        options["autocast"] = draft.choose(["bfloat16", "float16"])
    if draft.chance(12):
        options["wrapper"] = draft.choose([*case.WRAPPERS])
    if options.get("wrapper", "").startswith("compile") and options.get("gradients") in case.BEYOND_INDUCTOR:
        options["gradients"] = "plain"
    if device != "cpu" and re.search("attention|key_padding_mask", str(draft.lines)):
        # PyTorch's GPU kernels differ among themselves in how far these spread.
        draft.inputs = {name: re.sub("'(nan|-?inf)'", "'normal'", x) for name, x in draft.inputs.items()}
    return Program(draft.inputs, draft.lines, options).without_unused_inputs()
