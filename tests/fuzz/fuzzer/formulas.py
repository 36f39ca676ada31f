"""A strategy for plain formulas on extreme values, which PyTorch can compute too."""

import math
import re

from hypothesis import strategies

from .draft import Draft
from .extremes import KINDS
from .programs import ending
from .values import FLOATS, Value, spelled, union, without

_DTYPES = ["f32"] * 6 + FLOATS * 2 + ["i8", "u8", "i32", "i64"]
_SCALARS = [0.0, 1.0, 0.1, -3.0, 2, 100, 1e-3, 1.7e10, -1e30, 1e-30, 1e-42, 65520.0, math.inf]
_OF_ONE = [
    *("-{}", "{0} * {0}", "ops.log(ops.abs({}))", "ops.sqrt(ops.abs({}))"),
    *(f"ops.{name}({{}})" for name in ("abs", "floor", "ceil", "round", "sqrt", "rsqrt", "log", "log2")),
    *(f"ops.{name}({{}})" for name in ("exp", "exp2", "tanh", "erf", "sigmoid", "sin", "cos")),
    *(f"{{}}.to(wave.{dtype})" for dtype in FLOATS),
]
_WITH_A_SCALAR = ["{0} * {1}", "{0} * {1}", "{0} / {1}", "{0} + {1}", "ops.where({0} < {1}, {0}, -{0})"]
_OF_TWO = [
    *(f"{{}} {operator} {{}}" for operator in ("+", "-", "-", "*", "*", "/", "//", "%")),
    *("ops.maximum({}, {})", "ops.minimum({}, {})", "{0} * {0} - {1} * {1}", "{0} * {1} + {0}"),
    *(f"ops.where({{0}} {relation} {{1}}, {{0}}, -{{1}})" for relation in ("<", ">=", "==")),
]
_ALONG = [
    *("ops.cumsum({x}, dim={dim})", "{x} - ops.max({x}, dim={dim})", "{x} / ops.sum({x}, dim={dim})"),
    "ops.exp({x} - ops.max({x}, dim={dim}))",
]
_REDUCTIONS = ["sum", "sum", "max", "min", "argmax"]
_MOST_STATEMENTS = 7


@strategies.composite
def scripts(draw):
    draft = Draft(draw)
    draft.sizes = {dim: size or 1 for dim, size in draft.sizes.items() if dim != "P"}
    for _ in range(draft.integer(1, _MOST_STATEMENTS)):
        draft.choose([_of_one, _of_one, _with_a_scalar, _of_two, _of_two, _along, _reduction, _product])(
            draft
        )
    results = [x for x in draft.pool if x.text not in draft.used or draft.chance(15)][-3:]
    ordered = (f"ops.permute({x}, {spelled([dim for dim in draft.sizes if dim in x.dims])})" for x in results)
    draft.line(f"return [{', '.join(ordered)}]")
    names = ", ".join(draft.parameters)
    lines = [
        "from math import inf",
        "",
        "from fuzzer.case import FormulaCase, Tensor",
        "",
        "import wave_dsl as wave",
        "",
        f"{', '.join(draft.sizes)} = wave.symbols({' '.join(draft.sizes)!r})",
        "",
        "",
        f"def formula(ops, {names}):",
        *draft.lines,
    ]
    dims = {x.text: x.dims for x in draft.inputs}
    facts = ["formula=formula", f"dims={dims}"]
    return "\n".join(lines + ending(draft, [f"    return formula(wave, {names})"], "FormulaCase", facts))


def outline(script):
    """The formula, and the dtypes of its tensors."""
    return script.partition("@wave.kernel")[0].partition("def ")[2], *re.findall(r"Tensor\('(\w+)'", script)


def _operand(draft, having=(), beside=()):
    def suits(x):
        return set(having) <= set(x.dims) and draft.fits(x.dims, beside)

    if found := draft.pick(suits):
        return found
    known = [x for x in draft.inputs if suits(x)]
    if known and (draft.is_full or draft.chance(35)):
        memory = draft.choose(known)
        if not draft.is_full:  # an equal tensor, which the compiler cannot know to be that
            memory = memory.but(draft.parameter(*draft.parameters[memory.text]))
    else:
        dims = draft.dims(having, [dim for dim in draft.sizes if draft.fits(having, beside, [dim])])
        dims = dims if draft.fits(dims, beside) else having or beside
        memory = draft.tensor(dims, draft.choose(_DTYPES), extremes=draft.choose(KINDS))
    draft.inputs.append(memory)
    return memory.but(f"ops.read({memory})")


def _keep(draft, text, dims):
    draft.keep(Value(text, dims, "", 0))


def _of_one(draft):
    x = _operand(draft)
    _keep(draft, draft.choose(_OF_ONE).format(x), x.dims)


def _with_a_scalar(draft):
    x, scalar = _operand(draft), draft.choose(_SCALARS)
    if draft.chance(50):
        scalar = draft.parameter(type(scalar).__name__, scalar)
    _keep(draft, draft.choose(_WITH_A_SCALAR).format(x, scalar), x.dims)


def _of_two(draft):
    a = _operand(draft)
    b = _operand(draft, beside=a.dims)
    _keep(draft, draft.choose(_OF_TWO).format(a, b), union(a.dims, b.dims))


def _serial(draft, dims):
    dim = draft.choose(dims)
    draft.serial.add(dim)
    return dim


def _along(draft):
    x = _operand(draft)
    _keep(draft, draft.choose(_ALONG).format(x=x, dim=_serial(draft, x.dims)), x.dims)


def _reduction(draft):
    """A value keeps some dimension, since PyTorch and Wave promote one without any as a scalar."""
    x = _operand(draft)
    if len(x.dims) == 1:
        return _keep(draft, f"-{x}", x.dims)
    dim = _serial(draft, x.dims)
    return _keep(draft, f"ops.{draft.choose(_REDUCTIONS)}({x}, dim={dim})", without(x.dims, [dim]))


def _product(draft):
    a, dtype = _operand(draft), draft.choose(FLOATS)
    dim = _serial(draft, a.dims)
    b = _operand(draft, [dim], a.dims)
    a, b = (x.but(f"{x}.to(wave.{dtype})") for x in (a, b))
    if kept := without(union(a.dims, b.dims), [dim]):
        return _keep(draft, f"ops.mma({a}, {b}, dim={dim})", kept)
    return _keep(draft, f"{a} * {b}", a.dims)
